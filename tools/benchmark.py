#!/usr/bin/env python
"""Time one row of docs/benchmarks.md on one GPU.

A row has one or more *sides*: megatron-rl ("ours"), a peer such as TRL, or a variant of our settings.
`benchmarks/rows.py` lists them.
"""

import dataclasses
import fcntl
import gc
import json
import pkgutil
import tempfile
from pathlib import Path
from typing import IO, Annotated, NamedTuple

import torch
import typer
from benchmarks import results, verl_job
from benchmarks.drafts import draft_overrides
from benchmarks.processes import Job, holding_the_rest, run_jobs
from benchmarks.rows import ROWS, Row, shrink
from benchmarks.workload import Figures, Setting, without_profile
from rich.console import Console
from rich.table import Table

from model_bridges.runtime.optional import hide_unusable_packages


class OtherPeer(NamedTuple):
    """A peer that takes the place of a row's default one."""

    name: str
    """Its key in `results.PEERS`."""
    function: str
    """`module:name` within `benchmarks`."""
    packages: Path | None = None
    environment: Path | None = None


def main(
    row: Annotated[str, typer.Argument(help=f"One of {', '.join(ROWS)}.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="section.key=value, for our side.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write the figures to this JSON file.")] = None,
    append_to: Annotated[Path | None, typer.Option(help="Add the figures to this results file, as a line.")] = None,
    vllm: Annotated[Path | None, typer.Option(help="A JSON file of vLLM engine arguments for both sides.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed steps, after one that does not count.")] = 3,
    peer: Annotated[bool, typer.Option(help="Also time the peer. Step rows need `pip install trl`.")] = True,
    megatron: Annotated[bool, typer.Option(help="A dense pass row's peer is Megatron, not transformers.")] = False,
    swift: Annotated[Path | None, typer.Option(help="A step row's peer is the ms-swift in this folder.")] = None,
    verl: Annotated[Path | None, typer.Option(help="A step row's peer is the verl in this venv.")] = None,
    unsloth: Annotated[Path | None, typer.Option(help="The peer of lora-4b is the Unsloth in this folder.")] = None,
    peer_set: Annotated[list[str] | None, typer.Option(help="KEY=VALUE for verl or Unsloth. Repeatable.")] = None,
    ours: Annotated[bool, typer.Option(help="Time our side. Without it, only the peer is timed.")] = True,
    drafts: Annotated[
        float | None, typer.Option(min=1, max=4, help="The run drafts, and so many tokens per step are accepted.")
    ] = None,
    profile: Annotated[bool, typer.Option(help="Add our kernels' times to the JSON.")] = False,
    batch: Annotated[int | None, typer.Option(min=1, help="Sequences in a micro-batch, instead of the row's.")] = None,
    tiny: Annotated[bool, typer.Option(help="Shrink the model and the work, to try the benchmark itself.")] = False,
    commit: Annotated[str | None, typer.Option(help="The commit to record, where there is no git folder.")] = None,
    lock: Annotated[Path | None, typer.Option(help="Rows that name one file start together, and take turns.")] = None,
) -> None:
    """Time a row, and print each side's figures."""
    if row not in ROWS:
        raise typer.BadParameter(f"{row} is not one of {', '.join(ROWS)}")
    definition = ROWS[row]
    other_peer = _other_peer(row, megatron=megatron, swift=swift, verl=verl, unsloth=unsloth)
    if peer_set and not (verl or unsloth):
        raise typer.BadParameter("--peer-set is for --verl and --unsloth")
    if not ours and not (peer and "peers" in definition.sides):
        raise typer.BadParameter("--no-ours leaves nothing to time, since there is no peer")
    if definition.kind == "kernel" and not torch.cuda.is_available():
        raise typer.BadParameter(f"{row} compares GPU kernels, and there is no GPU here")
    if drafts and definition.kind not in ("steps", "fit"):
        raise typer.BadParameter("--drafts is for the step rows and the fit rows")
    name = results.name_of(row, overrides or (), drafts=drafts, batch=batch)
    if drafts:
        overrides = [*draft_overrides(drafts), *(overrides or ())]
    workload = definition.workload
    if batch:
        workload = dataclasses.replace(workload, batch=batch)
    if tiny:
        workload = shrink(workload)

    with tempfile.TemporaryDirectory() as folder, (lock or Path(folder, "lock")).open("a") as lock_file:
        # A row holds the lock shared while it starts up, and exclusively while it is timed.
        fcntl.flock(lock_file, fcntl.LOCK_SH)
        vllm_options = json.loads(vllm.read_text()) if vllm else {}
        setting = Setting(
            workload,
            Path(folder),
            repeats=repeats,
            vllm=vllm_options,
            overrides=overrides or [],
            profile=profile,
            peer_overrides=tuple(peer_set or ()),
        )
        if not workload.has_real_weights:
            _write_model(setting, definition, with_whole_model=bool(verl or unsloth))
        jobs = _jobs(definition, setting, other_peer)
        if not peer:
            jobs = {"ours": jobs["ours"]}
        if not ours:
            del jobs["ours"]
        sides = _measure(definition, jobs, lock_file)

    _add_ratios(sides)
    description = results.describe_command(row, commit) | {
        "name": name,
        "repeats": repeats,
        "workload": dataclasses.asdict(workload),
        "overrides": overrides,
        "peer_overrides": peer_set,
        "vllm": vllm_options,
    }
    if "peers" in jobs:
        description["peer"] = other_peer.name if other_peer else definition.sides["peers"].peer
        description["peer_versions"] = results.peer_versions(jobs["peers"].setting)
    _print_table(f"{row} on {description['card']} at {description['commit']}", sides)
    if out:
        out.write_text(json.dumps(description | sides, indent=1) + "\n")
    if append_to:
        results.append(append_to, description, sides)


def _other_peer(
    name: str, *, megatron: bool, swift: Path | None, verl: Path | None, unsloth: Path | None
) -> OtherPeer | None:
    """Return the peer that these options ask for, or None for the row's default. Refuse one that cannot do the row."""
    row = ROWS[name]
    if sum(map(bool, (megatron, swift, verl, unsloth))) > 1:
        raise typer.BadParameter("give only one of --megatron, --swift, --verl and --unsloth")
    compares_full_steps = row.kind == "steps" and "peers" in row.sides and not row.workload.lora_rank
    if (swift or verl) and not compares_full_steps:
        raise typer.BadParameter("--swift and --verl are for the step rows without LoRA")
    if megatron:
        if row.kind != "passes" or name == "pass-moe":
            raise typer.BadParameter("--megatron is for the dense pass rows")
        return OtherPeer("Megatron", "megatron_peer:forward_backward")
    if swift:
        return OtherPeer("ms-swift", "swift_peer:steps", packages=swift)
    if verl:
        if not verl_job.python_of(verl).exists():
            raise typer.BadParameter(f"--verl {verl} is not a virtual environment: it has no bin/python")
        return OtherPeer("verl", "verl_peer:steps", environment=verl)
    if unsloth:
        if not (row.workload.lora_rank and (unsloth / "unsloth").is_dir()):
            raise typer.BadParameter("--unsloth is for lora-4b, and names a folder that Unsloth was installed into")
        return OtherPeer("Unsloth", "unsloth_peer:steps", packages=unsloth.absolute())
    return None


def _write_model(setting: Setting, row: Row, *, with_whole_model: bool) -> None:
    """Write the model's config to the setting's folder, with the tokenizer and the weights if the row reads them.

    `with_whole_model` adds the folder `whole`, for a peer that loads a checkpoint with its processor.
    """
    hide_unusable_packages()
    from benchmarks import models

    from model_bridges.hf.random_weights import RandomTensors

    models.write_config(setting.folder, setting.workload.size, real_encoder=setting.workload.image_side > 0)
    if row.opens_run:
        models.write_tokenizer(setting.folder, setting.workload.size)
    if row.reads_weights:
        RandomTensors(setting.folder).write()
    if with_whole_model:
        from benchmarks import peers

        # verl needs a token for the newline.
        peers.write_whole_model(setting, setting.folder / "whole", more_tokens=["\n"])
        gc.collect()
    torch.cuda.empty_cache()


def _jobs(row: Row, setting: Setting, other_peer: OtherPeer | None) -> dict[str, Job]:
    """Return the job of each of the row's sides, by the side's name."""
    jobs = {
        name: Job(side.function, dataclasses.replace(setting, overrides=[*side.overrides, *setting.overrides]))
        for name, side in row.sides.items()
    }
    if other_peer:
        its_setting = dataclasses.replace(setting, packages=other_peer.packages, environment=other_peer.environment)
        jobs["peers"] = Job(other_peer.function, its_setting)
    return jobs


def _measure(row: Row, jobs: dict[str, Job], lock_file: IO[str]) -> dict[str, Figures]:
    """Run the jobs, and return their figures by name."""
    if row.kind not in ("start", "fit"):
        return run_jobs(jobs, lock_file)
    # The start is part of what these rows measure, so they have the GPU alone from the beginning.
    fcntl.flock(lock_file, fcntl.LOCK_EX)
    function, setting = jobs["ours"]
    if row.kind == "start":
        # This starts a user's command, which must not inherit the environment of a job's process.
        return {"ours": pkgutil.resolve_name(f"benchmarks.{function}")(setting)}
    with holding_the_rest(setting.workload) as on_its_card:
        return run_jobs({"ours": Job(function, dataclasses.replace(setting, workload=on_its_card))}, lock_file)


def _add_ratios(sides: dict[str, Figures]) -> None:
    """Add to our figures how much faster we are than the peer, a training run's sampling, or plain decoding."""
    if "ours" not in sides:
        return
    ours = sides["ours"]
    if "peers" in sides:
        ours["speed_over_peer"] = sides["peers"]["seconds"] / ours["seconds"]
    if "training" in sides:
        ours["speed_over_training"] = ours["sampled_per_second"] / sides["training"]["sampled_per_second"]
    for name, plain_value in sides.get("plain", {}).items():
        if name.startswith("ms "):
            ours[name.replace("ms a token", "gain")] = plain_value / ours[name]


def _print_table(title: str, sides: dict[str, Figures]) -> None:
    """Print a table with a column for each side, and a line for each figure that any side has."""
    table = Table("", *sides, title=title)
    names = dict.fromkeys(name for figures in sides.values() for name in without_profile(figures))
    for name in names:
        values = [figures.get(name, "") for figures in sides.values()]
        cells = [f"{value:,.3f}" if isinstance(value, float) else str(value) for value in values]
        table.add_row(name, *cells)
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
