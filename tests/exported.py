"""An exported library, called as a C program would call it."""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p

import numpy as np


class Failure(Exception):
    """Its arguments are the status and the message."""


class Exported:
    def __init__(self, folder, threads=2, name="graphrt_model"):
        self._library, self._name = ctypes.CDLL(str(folder / f"lib{name}.so")), name
        self.width, self.max_length = (self.get(x, c_size_t) for x in ("width", "max_length"))
        self.handle = c_void_p()
        self.call("load", bytes(folder), c_int(threads), ctypes.byref(self.handle))

    def get(self, function, kind, *arguments):
        function = self._library[f"{self._name}_{function}"]
        function.restype = kind
        return function(*[x.ctypes if isinstance(x, np.ndarray) else x for x in arguments])

    def call(self, function, *arguments):
        if status := self.get(function, c_int, *arguments):
            raise Failure(status, self.get("last_error", c_char_p).decode())

    def free(self):
        self.get("free", None, self.handle)

    def run(self, items):
        """Texts, or pairs of them."""
        pairs = any(isinstance(item, tuple) for item in items)
        texts = [text.encode() for item in items for text in (item if pairs else [item])]
        arrays = (c_char_p * len(texts))(*texts), np.array([*map(len, texts)], np.uint64)
        return self._results("run_pairs" if pairs else "run_batch", arrays, len(items))

    def run_ids(self, ids, segments=None):
        flat = [x and np.array(np.concatenate(x), np.int32) for x in (ids, segments)]
        return self._results("run_ids", [*flat, np.array([*map(len, ids)], np.uint64)], len(ids))

    def tokenize(self, text):
        data = text.encode() if isinstance(text, str) else text
        ids, count = np.empty(self.max_length, np.int32), c_size_t()
        self.call("tokenize", data, c_size_t(len(data)), ids, ctypes.byref(count))
        return ids[: count.value].tolist()

    def _results(self, function, arrays, count):
        results = np.empty((count, self.width), np.float32)
        self.call(function, self.handle, *arrays, c_size_t(count), results)
        return results
