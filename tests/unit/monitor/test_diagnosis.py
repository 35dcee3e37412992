"""The diagnosis names the cause of recorded real runs, and no input makes it contradict itself."""

import html
import json
import logging
import math
import random
import re

import pytest
from support.advice import assert_consistent, assert_console_is_consistent, directions
from support.reports import evaluation, line, metrics, write_run
from support.sabotage import CASES, RECORDS

from megatron_rl.config import Config
from megatron_rl.monitor import Monitor
from megatron_rl.monitor.curves import curves_of, with_evaluations
from megatron_rl.monitor.diagnosis import Evidence, diagnose, summarize
from megatron_rl.monitor.diagnosis.groups import NO_ADVANTAGE
from megatron_rl.monitor.diagnosis.live import LiveDiagnosis
from megatron_rl.monitor.diagnosis.rules import RULES
from megatron_rl.monitor.report.page import write_report


@pytest.fixture
def console(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("megatron_rl"), "propagate", True)
    caplog.set_level(logging.INFO, logger="megatron_rl")
    return caplog


def rows_of(columns):
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def findings_in_report(folder):
    page = write_report(folder).read_text()
    found = re.findall(r'<span class="level">(.*?)</span>\s*<p><strong>(.*?)\.</strong>(.*?)</p>', page, re.DOTALL)
    return [tuple(map(html.unescape, each)) for each in found]


def findings_of(rows, evaluations=()):
    return diagnose(Evidence(with_evaluations(curves_of(rows), curves_of(evaluations)), summarize([])))


@pytest.mark.parametrize("path", sorted(RECORDS.glob("*.json")), ids=lambda path: path.stem)
def test_the_report_of_a_recorded_run_names_its_cause_first(tmp_path, path):
    record = json.loads(path.read_text())
    rows = rows_of(record["metrics"])
    lines = [
        line(number, reward, truncated=bool(truncated))
        for number, group in enumerate(record["latest_groups"])
        for reward, truncated in group
    ]
    write_run(tmp_path, rows, {rows[-1]["step"]: lines}, rows_of(record["evaluations"]), algorithm=record["algorithm"])
    findings = findings_in_report(tmp_path)

    cause = CASES[path.name.split(".")[0]].cause
    if cause is None:
        assert findings[0][:2] == ("good", "Nothing looks wrong")
    else:
        assert findings[0][:2] == ("likeliest cause", cause)
        assert "good" not in [level for level, _, _ in findings]
    assert_consistent(" ".join(text for _, _, text in findings))


@pytest.mark.parametrize(("last_accuracy", "level"), [(0.82, "note"), (0.40, "likeliest cause")])
def test_groups_that_are_all_right_are_no_problem_once_held_out_accuracy_has_risen(tmp_path, last_accuracy, level):
    """These are the steps of the tutorial, which are too few to show that the reward rises."""
    columns = {
        "step": range(1, 13),
        "reward_mean": [0.34, 0.34, 0.53, 0.69, 0.47, 0.62, 0.94, 0.66, 0.66, 0.59, 0.66, 0.97],
        "zero_advantage_frac": [0.0, 0.25, 0.0, 0.0, 0.25, 0.0, 0.5, 0.5, 0.25, 0.25, 0.5, 0.75],
    }
    evaluations = [evaluation(0, 0.38), evaluation(12, last_accuracy)]
    groups = [[1, 1], [1, 1], [1, 1], [1, 0]]
    lines = [line(number, reward) for number, group in enumerate(groups) for reward in group]
    write_run(tmp_path, rows_of(columns), {12: lines}, evaluations)
    (found,) = (found for found, _, text in findings_in_report(tmp_path) if "have no advantage" in text)
    assert found == level


@pytest.mark.parametrize(("rate_afterwards", "problems"), [(1e-6, []), (0.0, ["The learning rate is 0"])])
def test_a_critics_warm_up_is_not_held_against_the_policy(rate_afterwards, problems):
    def titles(steps):
        rows = [
            {"step": step, "reward_mean": 0.2 + 0.01 * (step % 3), "critic_loss": 0.1}
            | {"lr": rate_afterwards if step > 40 else 0.0}
            for step in range(1, steps + 1)
        ]
        evidence = Evidence(curves_of(rows), summarize([]), {"critic": {"warmup_steps": 40}})
        return [finding.title for finding in diagnose(evidence) if finding.is_problem]

    assert titles(2) == titles(40) == []
    assert titles(45) == problems


def test_a_steps_time_includes_the_critic():
    rows = [{"step": 1, "time_rollout": 1.0, "time_train": 1.0, "time_critic": 2.0}]
    (finding,) = (each for each in findings_of(rows) if each.topic == "step_time")
    assert "takes 4 s" in finding.text
    assert finding.title.endswith("the critic")


def test_every_case_is_recorded():
    assert {path.name.split(".")[0] for path in RECORDS.glob("*.json")} == set(CASES)


def test_the_console_of_a_resumed_run_judges_the_steps_before_it_too(tmp_path, console):
    record = json.loads((RECORDS / "rate_raised_on_resume.seed_0.json").read_text())
    rows = rows_of(record["metrics"])
    config = Config(model={"path": "m"}, data={"train": "t"}, output_dir=tmp_path)
    for first, last in ((0, 48), (48, len(rows))):
        console.clear()
        with Monitor(config, last, first) as monitor:
            for row in rows[first:last]:
                monitor.log_step(row.pop("step"), row, [])
    assert "Likeliest cause: The learning rate is too high" in console.text
    assert directions(console.text)["learning rate"] == {"less"}


def test_a_level_reward_is_no_problem_while_held_out_accuracy_rises():
    rows = metrics(100, reward_mean=lambda done: 0.5)
    assert findings_of(rows, [evaluation(0, 0.3), evaluation(100, 0.31)])[0].is_problem
    assert not findings_of(rows, [evaluation(0, 0.3), evaluation(100, 0.6)])[0].is_problem


@pytest.mark.parametrize(
    ("best_reward", "title"), [(0.7, "The reward is hacked"), (2, "The reward rises, but accuracy does not")]
)
def test_a_rising_reward_is_no_good_news_while_held_out_accuracy_is_zero(best_reward, title):
    evaluations = [evaluation(0, 0) | {"reward_mean": 0.25}, evaluation(100, 0) | {"reward_mean": 0.7}]
    findings = findings_of(metrics(100, reward_max=lambda done: best_reward), evaluations)
    assert (findings[0].level, findings[0].title) == ("likeliest cause", title)
    assert "good" not in [finding.level for finding in findings]


RANGES = {
    **dict.fromkeys(["reward_mean", "reward_max", "reward/acc", "truncated_frac", "zero_advantage_frac"], 1),
    **dict.fromkeys(["unscored_frac", "crashed_frac", "tool_error_frac", "skipped_updates", "teacher_kl"], 1),
    **{"entropy": 4, "logprob_gap": 0.12, "grad_norm": 5, "loss": 3, "lr": 1e-3, "time_train": 9, "time_rollout": 9},
}
"""The highest usual value of each metric."""
RARE = {"unscored_frac", "crashed_frac", "tool_error_frac", "skipped_updates", "teacher_kl", "logprob_gap"}
ODD_VALUES = [None, 0, -1, 1e99, -1e99, 1e-300, math.nan, math.inf, "text", True]


def random_rows(generator, steps, ranges):
    """Each metric is missing, or moves between three random levels, with noise and perhaps a few absurd values."""
    rows = [{"step": step} for step in steps]
    for name, highest in ranges.items():
        if generator.random() < (0.85 if name in RARE else 0.15):
            continue
        start, middle, end = (highest * generator.choice([0, 0.01, 1, generator.random()]) for _ in range(3))
        if generator.random() < 0.3:
            middle = end = start
        turn = generator.uniform(0.05, 0.95)
        noise = generator.choice([0, 0.02, 0.2])
        odd_share = generator.choice([0, 0, 0, 0.03])
        for index, row in enumerate(rows):
            done = index / len(rows)
            if done < turn:
                level = start + (middle - start) * done / turn
            else:
                level = middle + (end - middle) * (done - turn) / (1 - turn)
            is_odd = generator.random() < odd_share
            row[name] = generator.choice(ODD_VALUES) if is_odd else level * generator.gauss(1, noise)
    return rows


def random_run(generator):
    """Return a function that gives the evidence of one random run, up to a step."""
    last_step = generator.choice([0, 1, 5, 12, 24, 24, 48, 48])
    rows = random_rows(generator, range(1, last_step + 1), RANGES)
    evaluations = random_rows(generator, range(0, last_step + 1, 12), {"accuracy": 1, "reward_mean": 1, "loss": 3})
    weights = {name: generator.choice([0, 0, 0.01, 5, "text"]) for name in ("entropy_coef", "kl_coef")}
    config = generator.choice([{"algorithm": weights}, {"algorithm": weights}, {"algorithm": None}, {}])

    def evidence(step=last_step):
        curves = with_evaluations(curves_of(rows[:step]), curves_of(evaluations[: step // 12 + 1]))
        groups = summarize([])._replace(
            no_advantage_cause=generator.choice(list(NO_ADVANTAGE)), truncated_are_ranked=generator.random() < 0.5
        )
        return Evidence(curves, groups, config)

    return evidence, last_step


def test_no_input_gives_contradictory_advice():
    fired = set()
    num_resolved = 0
    for seed in range(3000):
        evidence = random_run(random.Random(seed))[0]()
        findings = diagnose(evidence)
        assert_consistent(" ".join(finding.text for finding in findings), seed)

        levels = [finding.level for finding in findings]
        assert levels == sorted(levels, key=["likeliest cause", "problem", "symptom", "good", "note"].index), seed
        assert "likeliest cause" not in levels[1:], seed
        if findings and findings[0].is_problem:
            assert findings[0].advice, seed
        titles = {finding.title for finding in findings}
        doubts = {"The reward is hacked", "The reward rises, but accuracy does not", "The reward has fallen"}
        assert not ("The reward rises" in titles and titles & doubts), seed
        assert not {"The learning rate is too high", "The learning rate is 0"} <= titles, seed

        unranked = {rule: list(rule(evidence)) for rule in RULES}
        fired |= {rule for rule, found in unranked.items() if found}
        all_text = " ".join(finding.text for found in unranked.values() for finding in found)
        num_resolved += any(len(ways) > 1 for ways in directions(all_text).values())

    # The inputs are worth something only if they reach every rule, and often make the rules disagree.
    assert fired == set(RULES)
    assert num_resolved >= 30


def test_the_console_reverses_its_advice_only_by_withdrawing_it(console):
    num_reversals = 0
    for seed in range(400):
        evidence, last_step = random_run(random.Random(seed))
        live = LiveDiagnosis()
        console.clear()
        for step in range(1, last_step + 1, 4):
            live.warn(step, diagnose(evidence(step)))
        live.conclude(last_step, diagnose(evidence()))
        assert_console_is_consistent(console.messages, seed)
        num_reversals += "This replaces the advice" in console.text
    assert num_reversals > 0
