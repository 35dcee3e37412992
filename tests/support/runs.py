"""Short runs of the `train` command."""

from support.models import replay_rows
from support.ranks import ROOT, cli, read_lines, write_lines

QUICKSTART = ROOT / "configs" / "quickstart.yaml"


def replay_config(folder, model, rows=None):
    """With a large epsilon Adam's step follows the gradient's size, and does not blow its rounding errors up."""
    write_lines(folder / "replay.jsonl", replay_rows() if rows is None else rows)
    (folder / "replay.yaml").write_text(
        f"model: {{path: {model}, dtype: float32}}\n"
        f"rollout: {{engine: replay, replay_path: {folder / 'replay.jsonl'}}}\n"
        "optimizer: {lr: 1e-3, eps: 1e-3}\n"
        "train: {steps: 2}\n"
        f"output_dir: {folder / 'run'}\n"
    )
    return folder / "replay.yaml"


def quickstart(run, *settings, **options):
    small = "train.steps=2", "rollout.prompts_per_step=3", "rollout.group_size=4", "data.eval=null"
    return cli("train", QUICKSTART, f"output_dir={run}", *small, *settings, **options)


def metrics(run):
    return read_lines(run / "metrics.jsonl")
