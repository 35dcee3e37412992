"""Check that the MTP layer's draft tokens keep up with a policy that RL changes, and do not bias its samples.

A small Qwen3.5 learns to count, with its MTP layer, and now and then skips a digit. RL then rewards counting in twos.
RL runs four times. Three runs use speculative decoding, with an MTP layer that is trained in every step, in the steps
that `train.mtp_weight=auto` picks, or never. The fourth run has no draft tokens.

    python tools/learn_drafts.py runs/drafts [section.key=value ...]
"""

import itertools
import json
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml
from learn_tool_use import FULL_SIZES, run_command, write_jsonl, write_model

from megatron_rl.monitor.metrics_file import read_steps

RESPONSE_TOKENS = 64
SKIP_PROBABILITY = 0.1
TRAIN_ROWS = 4096
TEST_ROWS = 64
MIN_ACCEPTANCE_RATE = 1 / 3
"""At this rate, a decode step with three draft tokens yields two tokens.

The tokens per decode step cannot be the measure, because the engine also times steps with fewer draft tokens.
"""
RUNS = {
    "trained": ["rollout.speculative_tokens=3", "train.mtp_weight=0.1", "optimizer.mtp_lr=3e-4"],
    "auto": ["rollout.speculative_tokens=3"],
    "frozen": ["rollout.speculative_tokens=3", "train.mtp_weight=0"],
    "no_drafts": ["rollout.speculative_tokens=0"],
}


def in_twos(response: str) -> float:
    """Return 1 if the response counts in twos at one random position. So it is binary, and as noisy as a verifier."""
    position = random.Random(response).randrange(RESPONSE_TOKENS - 1)
    return 1.0 if response[position : position + 2] in ("02", "24", "46", "68", "80") else 0.0


def count_from(digit: int, generator: random.Random) -> str:
    """Return the digits that follow `digit`, with a few skipped.

    Only odd digits are skipped. So half of the steps stay certain, and the policy is never too random to draft for.
    """
    digits = []
    for _ in range(RESPONSE_TOKENS + 8):
        skips = digit % 2 == 0 and generator.random() < SKIP_PROBABILITY
        step = 2 if skips else 1
        digit = (digit + step) % 10
        digits.append(digit)
    return "".join(map(str, digits))


def write_task(folder: Path, seed: int) -> None:
    """Write the data, and the configs of SFT and RL."""
    generator = random.Random(seed)
    numbers = generator.sample(range(10**5), TEST_ROWS + TRAIN_ROWS)
    rows = [{"prompt": str(number), "answer": count_from(number % 10, generator)} for number in numbers]
    write_jsonl(folder / "train.jsonl", rows[TEST_ROWS:])
    write_jsonl(folder / "test.jsonl", rows[:TEST_ROWS])
    data = {"train": str(folder / "train.jsonl")}
    sft = {
        "model": {"path": str(folder / "random")},
        "data": data,
        "sft": {"batch_size": 32},
        "optimizer": {"lr": 1e-3, "warmup_steps": 10, "schedule": "linear"},
        "train": {"steps": 120, "mtp_weight": 0.1},
    }
    rl = {
        "model": {"path": str(folder / "sft" / "hf")},
        "data": data | {"eval": str(folder / "test.jsonl"), "max_prompt_tokens": 16},
        "rewards": [f"{__file__}:in_twos"],
        "rollout": {"prompts_per_step": 4, "group_size": 8, "max_new_tokens": RESPONSE_TOKENS},
        "optimizer": {"lr": 3e-5},
        "train": {"steps": 150},
        "eval": {"every": 0},
    }
    for name, config in {"sft": sft, "rl": rl}.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config | {"output_dir": str(folder / name), "seed": seed}))


def surprise(run: Path) -> float:
    """Return the sampled tokens' mean -log p. With an unbiased sampler, it equals the policy's entropy."""
    logprobs: list[float] = []
    for file in (run / "rollouts").glob("*.jsonl"):
        for line in file.read_text().splitlines():
            rollout = json.loads(line)
            logprobs += itertools.compress(rollout["logprobs"], rollout["loss_mask"])
    return -statistics.fmean(logprobs)


def summarise(steps: list[dict[str, Any]]) -> dict[str, Any]:
    """Return one run's curves and its mean log-prob gap."""
    return {
        "reward": [round(step["reward_mean"], 2) for step in steps],
        "tokens_per_pass": [round(step.get("draft_tokens_per_pass", 1), 2) for step in steps],
        "acceptance_rate": [round(step.get("draft_acceptance_rate") or 0, 2) for step in steps],
        "steps_that_trained_mtp": sum(step.get("mtp_loss") is not None for step in steps),
        "logprob_gap": statistics.fmean(step["logprob_gap"] for step in steps),
    }


def same_greedy_fraction(run: Path, other_run: Path) -> float:
    """Return the fraction of held-out prompts that two runs answer identically before they train."""
    rows = read_steps(run / "evals" / "step_0.jsonl")
    other_rows = read_steps(other_run / "evals" / "step_0.jsonl")
    return statistics.fmean(row["response"] == other["response"] for row, other in zip(rows, other_rows, strict=True))


def main(
    out: Annotated[Path, typer.Argument(help="The experiment's folder. A second run resumes in it.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="section.key=value, for the four RL runs.")] = None,
    seed: int = 0,
) -> None:
    """Print the curves as JSON. The exit status is 1 if the trained layer's acceptance rate is too low in any step."""
    if not (out / "rl.yaml").exists():
        write_model(out / "random", FULL_SIZES, seed)
        write_task(out, seed)
    run_command("sft", out / "sft.yaml")

    def train(name: str) -> list[dict[str, Any]]:
        run_command("train", out / "rl.yaml", *(overrides or ()), *RUNS[name], f"output_dir={out / name}")
        return read_steps(out / name / "metrics.jsonl")

    with ThreadPoolExecutor() as pool:
        steps = dict(zip(RUNS, pool.map(train, RUNS), strict=True))
    results = {name: summarise(run_steps) for name, run_steps in steps.items()}
    # Only this run's trainer sees every sample, including those without an advantage.
    entropy = statistics.fmean(step["entropy"] for step in steps["trained"])
    results["trained"] |= {"entropy": entropy, "surprise": surprise(out / "trained")}
    same = same_greedy_fraction(out / "trained", out / "no_drafts")
    print(json.dumps({**results, "same_greedy_responses": same}))
    if min(results["trained"]["acceptance_rate"]) <= MIN_ACCEPTANCE_RATE:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
