"""The quick set's samples."""

import itertools

from thinning import sample

CASES = [
    {"target": target, "name": name, "precision": precision}
    for target, name, precision in itertools.product("abcdef", range(14), "xyz")
]


def test_successive_seeds_reach_every_case():
    chosen = {n for seed in range(len(CASES)) for n in sample(CASES, 1, 500 + seed)}
    assert len(chosen) == len(CASES)


def test_a_sample_repeats_and_has_every_value():
    chosen = sample(CASES, None, 7)
    assert chosen == sample(CASES, None, 7) != sample(CASES, None, 8)
    assert len(chosen) == 14
    assert [len({CASES[n][key] for n in chosen}) for key in CASES[0]] == [6, 14, 3]
