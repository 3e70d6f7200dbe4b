"""Each compiled case takes a second, so by default cross products are thinned."""

import itertools
import os

from graphrt.simd.targets import host_targets

EXHAUSTIVE = bool(os.environ.get("GRAPHRT_TEST_ALL"))


def combinations(many, few):
    """Each of `many` with one of `few`, in turn; with GRAPHRT_TEST_ALL set, with all of them."""
    return list(itertools.product(many, few) if EXHAUSTIVE else zip(many, itertools.cycle(few)))


def on_targets(cases):
    """Every instruction set of this CPU and every case, as (target, case)."""
    targets = [target.name for target in host_targets()]
    if len(targets) >= len(cases):
        return combinations(targets, cases)
    return [pair[::-1] for pair in combinations(cases, targets)]
