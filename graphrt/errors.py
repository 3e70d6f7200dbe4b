"""Everything that a user can cause. Each message says what was wrong and what to do."""


class Error(Exception):
    """The base of all graphrt errors."""


class GraphError(Error):
    """A graph was built wrongly, or a saved one cannot be read."""


class InputError(Error):
    """A text, array or option cannot be used."""


class ModelError(Error):
    """A model cannot be found or read, or cannot do what was asked."""


class TruncationWarning(UserWarning):
    """Some texts were longer than the model's limit, and were cut."""
