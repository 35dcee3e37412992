"""Each pair that the matrix leaves out as refused is refused, by name and before a model loads."""

import pytest

from matrix import commands, factors, pairwise

pytestmark = pytest.mark.slow


def refusals(table, rules, refused):
    """For each refused pair, yield the plainest case that has no other fault, or else the pair in the plainest case."""
    for pair, word in refused:
        others = [rule for rule in rules if rule != pair]
        case = pairwise.Space(table, others).complete(pair) or pairwise.Space(table, []).complete(pair)
        case = {factor: case[factor] for factor in table}
        yield pytest.param(case, word, id=factors.name_of(case))


@pytest.mark.parametrize(
    ("case", "word"),
    [
        *refusals(factors.RL, factors.RL_RULES, factors.REFUSED_IN_RL),
        *refusals(factors.SUPERVISED, factors.SUPERVISED_RULES, factors.REFUSED_WITHOUT_RL),
    ],
)
def test_a_pair_is_refused(case, word, inputs, fork_server, tmp_path):
    recording = [f"rollout.replay_path={tmp_path}"] if case.get("engine") == "replay" else []
    finished = commands.start(case, inputs.of(case, tmp_path), tmp_path / "run", *recording)
    finished.refused(word)
    assert "Loading the weights" not in finished.output
    assert not list(tmp_path.glob("run/logs/engine*"))
