"""Each compiled case takes a second, so the quick set runs a sample of some tests' cases.

GRAPHRT_TEST_ALL=1 runs them all. The sample follows GRAPHRT_TEST_SEED, which is the day's number
unless it is set, and successive seeds reach every case.
"""

import itertools
import os
import random
import time
import zlib
from collections import Counter, defaultdict

EXHAUSTIVE = bool(os.environ.get("GRAPHRT_TEST_ALL"))
# Through the environment, so that all the workers of a run collect the same tests.
SEED = int(os.environ.setdefault("GRAPHRT_TEST_SEED", str(int(time.time() // 86400))))


def quick_set(items):
    """Those that are not `slow`; but of a test that is `sampled` or has a target, only a sample."""
    kept, sampled = set(), defaultdict(list)
    for item in itertools.filterfalse(_is_slow, items):
        marker = item.get_closest_marker("sampled")
        if hasattr(item, "callspec") and (marker or "target" in item.callspec.params):
            count = marker.args[0] if marker and marker.args else None
            sampled[f"{item.path.name} {item.originalname}", count].append(item)
        else:
            kept.add(item)
    for (name, count), cases in sampled.items():
        kept.update(cases[n] for n in sample([x.callspec.params for x in cases], count, SEED, name))
    return kept


def _is_slow(item):
    """So is any download but the two small models that `hub(quick=True)` is for."""
    hub = item.get_closest_marker("hub")
    return item.get_closest_marker("slow") or (hub and not hub.kwargs.get("quick"))


def sample(cases, count, seed, salt=""):
    """The indices of `count` cases, each a dict of parameters, that repeat as few values as can be.

    Without a count, there are enough for every value of each parameter but `target`.
    """
    values = [[(name, repr(value)) for name, value in case.items()] for case in cases]
    if count is None:
        sizes = Counter(name for name, _ in set().union(*values) if name != "target")
        count = max(sizes.values(), default=1)
    # Each case comes first in its turn, and so is sure to be chosen. The others are shuffled.
    first = (seed + zlib.crc32(salt.encode())) % len(cases)
    others = [n for n in range(len(cases)) if n != first]
    random.Random(f"{salt} {seed}").shuffle(others)
    order, chosen, seen = [first, *others], [], Counter()
    while order and len(chosen) < count:
        chosen.append(best := min(order, key=lambda n: sum(seen[x] for x in values[n])))
        order.remove(best)
        seen.update(values[best])
    return chosen
