"""A run's folder with everything that a report shows, written without training."""

import math
import random

import yaml
from PIL import Image, ImageDraw

from megatron_rl.monitor.curves import curves_of
from megatron_rl.monitor.diagnosis import Evidence, diagnose, summarize
from support.ranks import write_lines

CALL = "<tool_call>\n<function=code_interpreter>\nprint({a} * {b})\n</function>\n</tool_call>"


def metrics(steps, **changes):
    """Of a run that learns. A change is a function of the share of the run that has passed."""
    noise, rows = random.Random(0), []
    for step in range(1, steps + 1):
        done = step / steps
        row = {
            "reward_mean": 0.7 - 0.45 * math.exp(-3 * done),
            "response_tokens_mean": 600 + 500 * done,
            "truncated_frac": 0.04,
            "zero_advantage_frac": 0.2 + 0.1 * done,
            "entropy": 0.6 - 0.2 * done,
            "logprob_gap": 0.012,
            "grad_norm": 0.3,
            "loss": 0.01,
            "lr": 1e-6,
            "time_rollout": 14 + 9 * done,
            "time_train": 6 + 2 * done,
            "time_sync": 0.8,
        } | {name: change(done) for name, change in changes.items()}
        rows.append({"step": step, "mfu": None} | {name: value * noise.gauss(1, 0.07) for name, value in row.items()})
    return rows


def step_problems(step_metrics, groups):
    """Return the text of each problem of a run with one step, by its topic."""
    findings = diagnose(Evidence(curves_of([{"step": 1, **step_metrics}]), summarize(groups)))
    return {finding.topic: finding.text for finding in findings if finding.is_problem}


def evaluation(step, accuracy):
    return {"step": step, "accuracy": accuracy, "accuracy_low": accuracy - 0.03, "accuracy_high": accuracy + 0.03}


def line(group="g", reward=1.0, prompt="Q", response="A", **more):
    return {"group": group, "reward": reward, "prompt": prompt, "response": response, "loss_mask": [0, 1, 1]} | more


def write_run(folder, rows, rollouts=None, evaluations=(), **config):
    (folder / "rollouts" / "images").mkdir(parents=True, exist_ok=True)
    write_lines(folder / "metrics.jsonl", rows)
    write_lines(folder / "eval.jsonl", evaluations)
    config = {"model": {"path": "Qwen/Qwen3.5-4B"}, "data": {"train": "sums.parquet"}} | config
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    for step, lines in (rollouts or {}).items():
        write_lines(folder / "rollouts" / f"step_{step}.jsonl", lines)
    return folder


def write_full_run(folder):
    """Each step has a group with tool turns, one with an image, and one that is truncated."""

    def with_tools(step, right):
        question, answer = f"What is {step} times 37?", step * 37 + (not right)
        messages = [
            {"role": "system", "content": "You may run Python."},
            {"role": "user", "content": question},
            {"role": "assistant", "content": "I should compute it.\n</think>\n" + CALL.format(a=step, b=37)},
            {"role": "tool", "content": str(step * 37)},
            {"role": "assistant", "content": f"It is \\boxed{{{answer}}}."},
        ]
        parts = {"math": float(right)}
        return line("tools", float(right), question, messages[-1]["content"], conversation=messages, reward_parts=parts)

    def groups(step):
        picture = [{"file": "images/dots.png"}]
        return [
            *(with_tools(step, right) for right in (False, True, True)),
            *(line("image", float(n == 3), "How many dots?", f"I count {n}.", images=picture) for n in (3, 2, 3, 4)),
            *(line("long", 0.0, "Prove it.", "Suppose not. " * 30, truncated=True) for _ in range(4)),
        ]

    evaluations = [evaluation(step, 0.62 - 0.3 * math.exp(-step / 50)) for step in range(0, 121, 20)]
    write_run(folder, metrics(120), {step: groups(step) for step in (1, 40, 80, 120)}, evaluations)
    image = Image.new("RGB", (240, 80), "white")
    for n in range(3):
        ImageDraw.Draw(image).ellipse((20 + 70 * n, 15, 70 + 70 * n, 65), "crimson")
    image.save(folder / "rollouts" / "images" / "dots.png")
    return folder
