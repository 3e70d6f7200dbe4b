"""What the server takes on. Each is well above what real clients send."""

from __future__ import annotations

from dataclasses import dataclass

MOST_IDS = 2**17  # In one input that is given as token ids.
# In one request whose reply has an entry for each token or mask.
MOST_LISTED_TOKENS, MOST_LISTED_CHARACTERS = 2**15, 2**20
MOST_LISTINGS = 4  # Of such requests, how many run at once. Others wait.
# In one text that is read in windows; and in all of a request's, counting each repeat.
LONGEST_WINDOWED, MOST_WINDOWED = 2**20, 2**24
MOST_SESSIONS = 8  # Requests that are generating, with a cache for each text. Others wait.
BODY_SECONDS = 60  # For a request's body to arrive.


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 16 << 20
    inputs: int = 2048
    requests: int = 512  # In progress at once.

    @property
    def queued_inputs(self) -> int:
        return 8 * self.inputs

    @property
    def values(self) -> int:
        """In a body's JSON."""
        return max(256 * self.inputs, 2 * MOST_IDS)

    @property
    def held_bytes(self) -> int:
        return 8 * self.body_bytes
