"""Do MTP drafts keep up with a policy that RL changes, and do they leave its samples alone?

A small Qwen3.5 learns to count, with its MTP layer, and now and then skips a digit. RL then rewards counting in twos.
It runs three times: with drafts and `train.mtp_weight`, with drafts from the frozen layer, and without drafts.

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
from learn_tool_use import FULL, megatron_rl, write_model

from megatron_rl.monitor.metrics_file import read_steps

LENGTH, SKIPS, LEAST_TOKENS_PER_PASS = 64, 0.1, 2
RUNS = {
    "trained": ["rollout.speculative_tokens=3", "train.mtp_weight=0.1", "optimizer.mtp_lr=3e-4"],
    "frozen": ["rollout.speculative_tokens=3"],
    "no_drafts": ["rollout.speculative_tokens=0"],
}


def in_twos(response: str) -> float:
    """One place is checked, so the reward is right or wrong, and as noisy as a verifier's."""
    place = random.Random(response).randrange(LENGTH - 1)
    return float(response[place : place + 2] in ("02", "24", "46", "68", "80"))


def count_from(digit: int, generator: random.Random) -> str:
    """Only odd digits are skipped. So half of the steps stay certain, and the policy is never too random to draft."""
    digits = [digit]
    for _ in range(LENGTH + 8):
        digits.append((digits[-1] + 1 + (digits[-1] % 2 == 0 and generator.random() < SKIPS)) % 10)
    return "".join(map(str, digits[1:]))


def write_task(folder: Path, seed: int) -> None:
    generator = random.Random(seed)
    rows = [{"prompt": str(n), "answer": count_from(n % 10, generator)} for n in generator.sample(range(10**5), 4160)]
    for name, own in {"train": rows[64:], "test": rows[:64]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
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
        "rollout": {"prompts_per_step": 4, "group_size": 8, "max_new_tokens": LENGTH},
        "optimizer": {"lr": 3e-5},
        "train": {"steps": 150},
        "eval": {"every": 0},
    }
    for name, config in {"sft": sft, "rl": rl}.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config | {"output_dir": str(folder / name), "seed": seed}))


def surprise(run: Path) -> float:
    """The sampled tokens' mean -log p. An unbiased sampler makes it the policy's entropy."""
    lines = [json.loads(line) for file in (run / "rollouts").glob("*.jsonl") for line in file.read_text().splitlines()]
    return -statistics.fmean(x for line in lines for x in itertools.compress(line["logprobs"], line["loss_mask"]))


def main(
    out: Annotated[Path, typer.Argument(help="The experiment's folder. A second run resumes in it.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="section.key=value, for the three RL runs.")] = None,
    seed: int = 0,
) -> None:
    """Print the curves as JSON. The exit status is 1 unless trained drafts stay over two tokens a pass."""
    if not (out / "rl.yaml").exists():
        write_model(out / "random", FULL, seed)
        write_task(out, seed)
    megatron_rl("sft", out / "sft.yaml")

    def train(name: str) -> list[dict[str, Any]]:
        megatron_rl("train", out / "rl.yaml", *(overrides or ()), *RUNS[name], f"output_dir={out / name}")
        return read_steps(out / name / "metrics.jsonl")

    with ThreadPoolExecutor() as pool:
        steps = dict(zip(RUNS, pool.map(train, RUNS), strict=True))
    greedy = [read_steps(out / name / "evals" / "step_0.jsonl") for name in ("trained", "no_drafts")]
    results: dict[str, Any] = {
        name: {
            "reward": [round(step["reward_mean"], 2) for step in own],
            "tokens_per_pass": [round(step.get("draft_tokens_per_pass", 1), 2) for step in own],
            "logprob_gap": statistics.fmean(step["logprob_gap"] for step in own),
        }
        for name, own in steps.items()
    }
    # Only this run's trainer sees every sample, also those without an advantage.
    entropy = statistics.fmean(step["entropy"] for step in steps["trained"])
    results["trained"] |= {"entropy": entropy, "surprise": surprise(out / "trained")}
    same = statistics.fmean(one["response"] == other["response"] for one, other in zip(*greedy, strict=True))
    print(json.dumps(results | {"same_greedy_responses": same}))
    raise typer.Exit(int(min(results["trained"]["tokens_per_pass"]) <= LEAST_TOKENS_PER_PASS))


if __name__ == "__main__":
    typer.run(main)
