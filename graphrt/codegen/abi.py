"""The contract between object code and whoever runs it.

A job is one batch of sequences, described by an array of i64: this header, an address for each
slot of the plan, then each sequence's named lengths in alphabetical order. The code has two entry
points and imports nothing:

    prepare(job)                   fills in the sizes, and the addresses of the arena's slots
    work(job, scratch, heard)      runs steps until none is left; any number of threads may call

`scratch` is the thread's own. The job's owner passes OWNER as `heard`, and returns when all steps
are done. A helper passes the last serial that it knows of and, when no step is left, lingers
briefly until the bell shows a later one.
"""

ALIGNMENT = CACHE_LINE = 64
ENTRY_POINTS = ("prepare", "work")
OWNER = -1
NO_LINGERING = -2  # Any bell is later than this.
LINGER_SPINS = 16384  # A few hundred microseconds: the gap between queries in a loop.

# Counters that start at zero, each on its own cache line.
CLAIMED, FINISHED = 0, 8
# Set by the caller. PARTS is how many pieces each step is cut into; YIELD is sched_yield's address.
SEQUENCES, PARTS, ARENA, YIELD, BELL, SERIAL = range(16, 22)
# Set by `prepare`.
ARENA_BYTES, SCRATCH_BYTES = 22, 23
# How many lookups were out of range; then the first one's site, sequence, index and limit.
FAULTS = 24
# If TRACE is not zero, it is the address of TRACE_WORDS words for each ticket, and CLOCK is that of
# C's timespec_get. A ticket records when it began, when it ended, and its thread's scratch address.
TRACE, CLOCK, TRACE_WORDS = 29, 30, 5
# The sequences' parts of a state may lie apart, so that each can grow in place. Then APART is the
# address of their addresses, as [slot, sequence], with zeros for all other slots.
APART = 31
SLOTS = 32
