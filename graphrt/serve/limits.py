"""What the server takes on. Each is well above what real clients send."""

from __future__ import annotations

from dataclasses import dataclass

MOST_IDS = 2**17  # In one input that is given as token ids.
LONGEST_PROMPT = 2**14  # Characters that a request may put before each of its texts.

# In one request, on the routes whose memory grows with each token.
MOST_STATES, MOST_STATE_NUMBERS = 2**15, 2**24  # /embed_all: tokens, and tokens times their width.
MOST_FILLED_TOKENS, MOST_FILLINGS = 2**15, 2**17  # /fill-mask: tokens, and masks times top_k.
MOST_MASKS = 128  # In one text. Each has a score for the whole vocabulary.
MOST_LISTED_CHARACTERS, MOST_LISTED_TOKENS = 2**20, 2**18  # /tokenize.
MOST_WINDOWED_CHARACTERS, MOST_WINDOWED_TOKENS = 2**21, 2**19  # /tag and /answer, with repeats.
MOST_GENERATION_TOKENS = 2**20  # The prompts, and all that may be written after them.

MOST_SESSIONS = 8  # Requests that are generating, with a KV cache for each text. Others wait.
UNSENT_BYTES = 128 << 20  # Of all replies. Past it, large requests are refused.
VALUE_BYTES = 32  # What a parsed JSON value or a token id is counted as.

HEAD_BYTES, MOST_HEADERS = 64 << 10, 128  # Of a request's line and headers.
MOST_PIPELINED, PIPELINED_BYTES = 64, 1 << 20  # Requests sent ahead of a connection's replies.
PACE_BYTES = 64 << 10  # A client must send or read this much within each `client_seconds`.
IDLE_SECONDS = 75  # Longer than the minute for which clients and load balancers reuse a connection.


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 16 << 20
    inputs: int = 2048
    requests: int = 512  # In progress at once.
    client_seconds: float = 30
    shutdown_seconds: float = 20

    @property
    def queued_inputs(self) -> int:
        return 8 * self.inputs

    @property
    def values(self) -> int:
        """In a body's JSON."""
        return max(256 * self.inputs, 2 * MOST_IDS)

    @property
    def held_bytes(self) -> int:
        """Of all bodies, with their parsed values."""
        return 8 * self.body_bytes

    @property
    def connections(self) -> int:
        return max(2048, 2 * self.requests)
