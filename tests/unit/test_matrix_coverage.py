"""The cases of tests/matrix cover what they claim to. This uses none of the code that chose them."""

import itertools

import pytest
from matrix import factors, pairwise

MATRICES = {
    "rl": (factors.RL, factors.rl_cases, factors.REFUSED_IN_RL, factors.WITHOUT_AN_ENGINE),
    "supervised": (
        factors.SUPERVISED,
        factors.supervised_cases,
        factors.REFUSED_WITHOUT_RL,
        factors.WITHOUT_A_REFERENCE,
    ),
}


@pytest.mark.parametrize("name", MATRICES)
def test_every_pair_is_run_or_refused_or_has_no_effect(name):
    table, make_cases, refused, without_effect = MATRICES[name]
    left_out = [rule for rule, _ in refused] + without_effect
    for first, second in itertools.combinations(table, 2):
        # A case in bfloat16 has a coarser check, and so does not count for the other factors' pairs.
        cases = [case for case in make_cases() if "dtype" in (first, second) or case["dtype"] == "float32"]
        pairs = itertools.product(table[first], table[second])
        allowed = {(a, b) for a, b in pairs if {first: a, second: b} not in left_out}
        assert {(case[first], case[second]) for case in cases} == allowed, (first, second)


@pytest.mark.parametrize("name", MATRICES)
def test_half_of_the_cases_resume_and_none_has_over_four_ranks(name):
    cases = MATRICES[name][1]()
    assert 2 * sum(case["resume"] != "off" for case in cases) == len(cases)
    assert max(map(factors.ranks_of, cases)) == 4


def test_the_cases_follow_from_the_seed():
    table = dict.fromkeys("abcd", "xyz")
    space = pairwise.Space(table, [{"a": "x", "b": "y"}])
    first, again, other = (
        space.cover(pairwise.all_pairs(table), seed=seed, starts=[[{}]], cost=lambda _case: 1) for seed in (0, 0, 1)
    )
    assert first == again != other
