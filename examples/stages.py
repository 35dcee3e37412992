"""Take a model through `generate`, `sft`, `dpo` and `eval --models`. Running it again resumes it.

The model answers each training problem several times. `sft` trains on its right answers, and `dpo` goes on from there
with pairs of a right and a wrong one. Then all three models are compared on the held-out problems.

    python examples/stages.py [--tiny] [--rows N] [section.key=value ...]
"""

import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from megatron_rl.config.loading import load_config
from megatron_rl.data import load_tasks

RECIPE = Path("configs/stages_smollm2.yaml")
TINY = [
    "model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
    "model.dtype=float32",
    "rollout.prompts_per_step=4",
    "rollout.max_new_tokens=6",
    # In so few tokens this model solves no problem. So an answer counts as right if it has a number.
    "data.system_prompt=Start your reply with the number.",
    "rewards=['configs/number_first.py:number_first']",
    "sft.batch_size=2",
    "preference.batch_size=2",
    "eval.max_prompts=8",
]
TINY_ROWS = 4


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def split_samples(samples: Path) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the rows for `sft` and those for `dpo`. No sample is in more than one pair."""
    lines = map(json.loads, samples.read_bytes().splitlines())
    correct = []
    pairs = []
    # The samples of one problem are adjacent.
    for prompt, group in itertools.groupby(lines, key=lambda line: line["messages"][:-1]):
        its_lines = list(group)
        right = [line["messages"][-1] for line in its_lines if (line["reward"] or 0) > 0]
        wrong = [line["messages"][-1] for line in its_lines if line["reward"] == 0]
        # Take finished replies first, so that a pair differs in more than its length.
        wrong.sort(key=lambda reply: reply.get("truncated", False))
        correct += [{"messages": [*prompt, reply]} for reply in right]
        for chosen, rejected in zip(right, wrong, strict=False):
            pairs.append({"prompt": prompt, "chosen": [chosen], "rejected": [rejected]})
    return correct, pairs


def main(
    overrides: Annotated[list[str] | None, typer.Argument(help="section.key=value, for every stage.")] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Sample only the first so many problems.")] = None,
    tiny: Annotated[bool, typer.Option(help="Use a smaller model, few problems and short replies, for a CPU.")] = False,
) -> None:
    settings = [*(TINY if tiny else ()), *(overrides or ())]
    config = load_config(RECIPE, settings)
    out = config.output_dir

    def run(command: str, *arguments: str) -> None:
        """Run one command, with a folder of its own."""
        words = [command, str(RECIPE), *settings, f"output_dir={out / command}", *arguments]
        status = subprocess.run([sys.executable, "-m", "megatron_rl", *words], check=False).returncode
        if status:
            raise typer.Exit(status)

    if rows or tiny:
        out.mkdir(parents=True, exist_ok=True)
        tasks = load_tasks(config.data.train or "", config.data, "train")[: rows or TINY_ROWS]
        write_rows(out / "problems.jsonl", [dict(task.columns) for task in tasks])
        settings.append(f"data.train={out / 'problems.jsonl'}")
    run("generate", "--out", str(out / "samples.jsonl"))

    correct, pairs = split_samples(out / "samples.jsonl")
    if not pairs:
        sys.exit(f"No problem in {out / 'samples.jsonl'} has both a right and a wrong answer. Sample more of them.")
    write_rows(out / "correct.jsonl", correct)
    write_rows(out / "pairs.jsonl", pairs)
    run("sft", f"data.train={out / 'correct.jsonl'}", "data.eval=null")
    run("dpo", f"data.train={out / 'pairs.jsonl'}", "data.eval=null", f"model.path={out / 'sft' / 'hf'}")
    run("eval", "--models", f"{config.model.path},{out / 'sft' / 'hf'},{out / 'dpo' / 'hf'}")


if __name__ == "__main__":
    typer.run(main)
