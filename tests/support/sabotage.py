"""Real runs of the tiny model, some healthy and the others broken on purpose, for the tests of the diagnosis.

The default suite reads their records in tests/recorded_runs. To write those again, which takes some minutes:

    PYTHONPATH=tests python -m support.sabotage SEED [NAME ...]
"""

import json
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from support.ranks import ROOT, cli, read_lines, write_lines

RECORDS = ROOT / "tests" / "recorded_runs"
SMALL = (
    "rollout.prompts_per_step=16 rollout.group_size=8 rollout.max_new_tokens=2 sft.batch_size=32 "
    "train.steps=48 eval.every=12 optimizer.lr=3e-3 algorithm.entropy_coef=0.05"
)
"""What each run changes in the quickstart's config, before its own settings."""
RECORDED_METRICS = (
    *("reward_mean", "reward_max", "reward/acc", "zero_advantage_frac", "truncated_frac", "unscored_frac"),
    *("entropy", "grad_norm", "loss", "lr", "skipped_updates", "accuracy", "accuracy_low", "accuracy_high", "prompts"),
)


@dataclass(frozen=True)
class Case:
    cause: str | None
    """The title that the diagnosis must give first. A healthy run has none."""
    settings: str = ""
    resumed_with: str = ""
    command: str = "train"


def reward(function):
    return f"rewards=['support.sabotage_rewards:{function}']"


NO_BONUS = "algorithm.entropy_coef=0"
CASES = {
    "healthy": Case(None, "train.steps=80"),
    "healthy_with_kl": Case(None, "train.steps=80 algorithm.kl_coef=0.01"),
    "healthy_sft": Case(None, command="sft"),
    "rate_too_high": Case("The learning rate is too high", f"optimizer.lr=0.1 {NO_BONUS}"),
    "rate_too_high_with_bonus": Case("The learning rate is too high", "optimizer.lr=0.1"),
    "rate_raised_on_resume": Case("The learning rate is too high", resumed_with="optimizer.lr=0.1 train.steps=64"),
    "rate_too_high_in_sft": Case("The learning rate is too high", "optimizer.lr=3", command="sft"),
    "rate_too_low": Case("The learning rate is probably too low", "optimizer.lr=1e-6"),
    "hacked_reward": Case("The reward is hacked", reward("sevens")),
    "hacked_without_bonus": Case("The reward is hacked", f"{reward('sevens')} {NO_BONUS}"),
    "random_reward": Case("The reward is not rising", reward("coin")),
    "unreadable_answers": Case(
        "Most groups teach nothing",
        f"{reward('boxed')} {NO_BONUS} rollout.max_new_tokens=48 rollout.prompts_per_step=4",
    ),
    "limit_too_short": Case(
        "Most responses are cut off", f"{reward('similar_if_finished')} {NO_BONUS} rollout.max_new_tokens=1"
    ),
    "failing_judge": Case("Many responses have no score", reward("failing_judge")),
    "entropy_bonus_too_high": Case("The entropy bonus is too strong", "algorithm.entropy_coef=10"),
    "kl_too_high": Case("The KL loss is too strong", "algorithm.kl_coef=20"),
    "four_rows": Case(
        "The gain does not carry over to held-out data",
        "data.train={folder}.jsonl rollout.prompts_per_step=4 rollout.group_size=32",
    ),
}


def train(name, seed, folder):
    """Make a case's run, and return what its last command printed."""
    case = CASES[name]
    generator = random.Random(seed)
    rows = [
        {"prompt": str(generator.randrange(1000, 10_000)), "answer": str(generator.randrange(10))} for _ in range(4)
    ]
    write_lines(Path(f"{folder}.jsonl"), rows)
    settings = [setting.format(folder=folder) for setting in f"{SMALL} {case.settings}".split()]
    command = (case.command, ROOT / "configs" / "quickstart.yaml", *settings, f"seed={seed}", f"output_dir={folder}")
    finished = cli(*command)
    if case.resumed_with:
        finished.succeeded()
        finished = cli(*command, *case.resumed_with.split())
    assert finished.status == 0 or "taught the model nothing" in finished.output, finished.output
    return finished.output


def record(folder):
    """Return what the diagnosis reads of a run's folder, with numbers of four digits and without any text."""

    def columns(file):
        rows = read_lines(folder / file)
        names = [name for name in ("step", *RECORDED_METRICS) if any(name in row for row in rows)]
        return {name: [rounded(row.get(name)) for row in rows] for name in names}

    def rounded(value):
        return float(f"{value:.4g}") if isinstance(value, float) else value

    metrics = columns("metrics.jsonl")
    latest = folder / "rollouts" / f"step_{metrics['step'][-1]}.jsonl"
    groups = {}
    for line in read_lines(latest) if latest.exists() else []:
        groups.setdefault(line["group"], []).append([rounded(line["reward"]), int(line.get("truncated", False))])
    algorithm = yaml.safe_load((folder / "config.yaml").read_text())["algorithm"]
    return {
        "algorithm": {name: algorithm[name] for name in ("entropy_coef", "kl_coef")},
        "metrics": metrics,
        "evaluations": columns("eval.jsonl"),
        "latest_groups": list(groups.values()),
    }


if __name__ == "__main__":
    seed, *names = sys.argv[1:]
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as parent:
            train(name, int(seed), Path(parent) / "run")
            text = json.dumps(record(Path(parent) / "run"), separators=(",", ":"))
        (RECORDS / f"{name}.seed_{seed}.json").write_text(f"{text}\n")
