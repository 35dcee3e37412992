"""Check that GRPO teaches a model in which direction a digit moves, and that it needs the order of the frames for that.

`builtin:tiny_vision` watches MP4 files in which a handwritten digit moves left, right, up or down, and answers with one
token. The digit starts anywhere and wraps around the edges, so no single frame tells the direction. A second run gets
the same frames in a random order. That leaves the axis but not the direction, so half of its answers can be right.

    python tools/learn_motion.py runs/motion [section.key=value ...]
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import av
import numpy as np
import typer
import yaml
from numpy.typing import NDArray

from megatron_rl.data.digits import bundled_glyphs
from megatron_rl.monitor.metrics_file import read_steps

DIRECTIONS = ((0, -1), (0, 1), (-1, 0), (1, 0))
"""Left, right, up and down, as steps in rows and columns. The answer is the index."""
SIDE = 8
FRAMES = 4
FPS = 2
ROWS = {"train": 1400, "eval": 396}
REQUIRED_ACCURACY = 0.9
SHUFFLED_ACCURACY = 0.6
"""The most that the axis alone can give, with a margin."""


def write_video(path: Path, frames: list[NDArray[np.uint8]]) -> None:
    """Write grey `[height, width]` frames as H.264."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"crf": "10"})
        stream.width = SIDE
        stream.height = SIDE
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="gray")))
        container.mux(stream.encode())


def write_experiment(folder: Path, *, shuffled: bool, seed: int) -> None:
    """Write the videos, the rows and the config of one run. No handwriting is in both splits."""
    folder.mkdir(parents=True, exist_ok=True)
    glyphs = iter(bundled_glyphs())
    starts = np.random.default_rng([seed, 0])
    orders = np.random.default_rng([seed, 1])
    for split, count in ROWS.items():
        lines = []
        for index in range(count):
            digit = np.array(next(glyphs).load())
            answer = index % len(DIRECTIONS)
            start = starts.integers(SIDE, size=2)
            times = orders.permutation(FRAMES) if shuffled else range(FRAMES)
            shifts = [start + time * np.array(DIRECTIONS[answer]) for time in times]
            file = f"{split}_{index}.mp4"
            write_video(folder / file, [np.roll(digit, shift, axis=(0, 1)) for shift in shifts])
            lines.append(json.dumps({"prompt": "<video>?", "videos": [file], "answer": str(answer)}) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(lines))
    config = {
        "model": {"path": "builtin:tiny_vision", "dtype": "float32", "train_vision": True},
        "data": {split: str(folder / f"{split}.jsonl") for split in ROWS} | {"video_fps": FPS},
        "rewards": ["digits"],
        "rollout": {"engine": "transformers", "prompts_per_step": 64, "group_size": 8, "max_new_tokens": 1},
        "algorithm": {"preset": "grpo", "entropy_coef": 0.2},
        "optimizer": {"lr": 1e-3, "warmup_steps": 5, "schedule": "linear"},
        "train": {"steps": 250},
        "eval": {"every": 25},
        "checkpoint": {"every": 0},
        "logging": {"rollouts_every": 50},
        "output_dir": str(folder / "run"),
        "seed": seed,
    }
    (folder / "motion.yaml").write_text(yaml.safe_dump(config))


def main(
    out: Annotated[Path, typer.Argument(help="The experiment's folder.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="section.key=value, for both runs.")] = None,
    seed: int = 0,
) -> None:
    """Print both curves as JSON. The exit status is 1 unless the videos give 90%, and the shuffled ones under 60%."""
    curves = {}
    for name in ("ordered", "shuffled"):
        config = out / name / "motion.yaml"
        if not config.exists():
            write_experiment(out / name, shuffled=name == "shuffled", seed=seed)
        subprocess.run([sys.executable, "-m", "megatron_rl", "train", str(config), *(overrides or ())], check=True)
        curves[name] = {row["step"]: row["accuracy"] for row in read_steps(out / name / "run" / "eval.jsonl")}
    print(json.dumps({"accuracy": curves}))
    last_step = max(curves["ordered"])
    if curves["ordered"][last_step] < REQUIRED_ACCURACY or max(curves["shuffled"].values()) > SHUFFLED_ACCURACY:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
