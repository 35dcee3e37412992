#!/usr/bin/env python
"""Time one row of docs/benchmarks.md on one GPU.

A row has one or more *sides*: megatron-rl ("ours"), a peer such as TRL, or a variant of our settings. Each side runs in
a separate process. They start up together, and are then timed one after another.
"""

import contextlib
import dataclasses
import fcntl
import gc
import json
import math
import multiprocessing
import os
import pkgutil
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Annotated, NamedTuple

import torch
import typer
from benchmarks import starting, verl_job
from benchmarks.drafts import draft_overrides
from benchmarks.workload import GIB, Figures, Setting, Workload
from rich.console import Console
from rich.table import Table

from megatron_rl.monitor.console import setup_logging
from megatron_rl.utils import compile_cache
from model_bridges.runtime.optional import hide_unusable_packages


class Row(NamedTuple):
    """One benchmark."""

    workload: Workload
    function: str
    """The name of the function in `benchmarks` that measures a side."""


class Side(NamedTuple):
    """What one process measures."""

    function: str
    """`module:name` within `benchmarks`."""
    setting: Setting


def _fit_row(size: str, recipe: str, *, card_gib: int, prompts: int, new_tokens: int) -> Row:
    """Return a row that runs a recipe on a card of its size. `prompts` and `new_tokens` are the recipe's."""
    workload = Workload(
        size,
        prompts=prompts,
        group=8,
        prompt_tokens=512,
        new_tokens=new_tokens,
        median_tokens=new_tokens // 32,
        recipe=recipe,
        card_gib=card_gib,
    )
    return Row(workload, "fit")


ROWS = {
    "pass-2b": Row(Workload("2B", prompts=8, group=1, prompt_tokens=1, new_tokens=4095, batch=2), "forward_backward"),
    "pass-9b": Row(Workload("9B", prompts=4, group=1, prompt_tokens=1, new_tokens=4095, batch=1), "forward_backward"),
    "pass-moe": Row(
        Workload("35B-A3B, four layers", prompts=8, group=1, prompt_tokens=1, new_tokens=4095, batch=2),
        "forward_backward",
    ),
    "pass-long": Row(
        Workload("4B", prompts=1, group=1, prompt_tokens=1, new_tokens=24575, batch=1), "forward_backward"
    ),
    "sample-131k": Row(Workload("4B", prompts=1, group=1, prompt_tokens=1, new_tokens=131071), "planned_update"),
    "update-2b": Row(Workload("2B", prompts=8, group=8, prompt_tokens=100, new_tokens=1024), "recipe_update"),
    "step": Row(Workload("2B", prompts=32, group=8, prompt_tokens=256, new_tokens=512, batch=16), "steps"),
    "long-prompt": Row(Workload("2B", prompts=8, group=8, prompt_tokens=4096, new_tokens=512, batch=4), "steps"),
    "long-tail": Row(
        Workload("2B", prompts=32, group=8, prompt_tokens=256, new_tokens=2048, median_tokens=256, batch=4), "steps"
    ),
    "reasoning": Row(
        Workload("4B", prompts=16, group=8, prompt_tokens=100, new_tokens=16384, median_tokens=3000, batch=1), "steps"
    ),
    "decode-2b": Row(
        Workload("2B", prompts=1, group=1, prompt_tokens=256, new_tokens=512, batches=(1, 8, 64, 256)), "decode"
    ),
    "draft-4b": Row(
        Workload("4B", prompts=1, group=1, prompt_tokens=1024, new_tokens=512, batches=(2, 24, 55, 120)), "decode"
    ),
    "draft-9b": Row(
        Workload("9B", prompts=1, group=1, prompt_tokens=256, new_tokens=512, batches=(1, 8, 32)), "decode"
    ),
    "fp8-9b": Row(Workload("9B", prompts=1, group=1, prompt_tokens=256, new_tokens=512, batches=(1, 8, 32)), "decode"),
    "ahead": Row(
        Workload("2B", prompts=32, group=8, prompt_tokens=256, new_tokens=2048, median_tokens=256), "asynchronous_steps"
    ),
    "offload-4b": Row(Workload("4B", prompts=1, group=2, prompt_tokens=8192, new_tokens=16384), "offloaded_update"),
    "lora-9b": Row(Workload("9B", prompts=8, group=8, prompt_tokens=256, new_tokens=512), "lora_steps"),
    "lora-4b": Row(Workload("4B", prompts=8, group=8, prompt_tokens=256, new_tokens=512, lora_rank=16), "steps"),
    "dpo": Row(Workload("2B", prompts=16, group=2, prompt_tokens=4096, new_tokens=256, batch=2), "dpo"),
    "generate": Row(Workload("2B", prompts=250, group=2, prompt_tokens=32, new_tokens=32, rows=100_000), "generate"),
    "generate-step": Row(Workload("2B", prompts=32, group=8, prompt_tokens=256, new_tokens=512, rows=320), "generate"),
    "fit-4b-lora": _fit_row("4B", "one_gpu_4b_lora.yaml", card_gib=24, prompts=4, new_tokens=16384),
    "fit-9b-lora": _fit_row("9B", "one_gpu_9b_lora.yaml", card_gib=24, prompts=4, new_tokens=4096),
    "fit-4b": _fit_row("4B", "one_gpu_4b.yaml", card_gib=79, prompts=32, new_tokens=16384),
    "fit-27b-lora": _fit_row("27B", "one_gpu_27b_lora.yaml", card_gib=79, prompts=4, new_tokens=16384),
    "fit-35b-lora": _fit_row("35B-A3B", "one_gpu_35b_a3b_lora.yaml", card_gib=139, prompts=8, new_tokens=8192),
    "image": Row(
        Workload("2B", prompts=16, group=8, prompt_tokens=1056, new_tokens=128, image_side=32), "shared_image"
    ),
    "start": Row(Workload("2B", prompts=8, group=8, prompt_tokens=100, new_tokens=8192), "first_token"),
    "checkpoint": Row(Workload("2B", prompts=1, group=1, prompt_tokens=1, new_tokens=1), "save_resume_export"),
    "tenfold": Row(Workload("2B", prompts=6, group=8, prompt_tokens=256, new_tokens=512), "tenfold"),
    "convolution": Row(Workload("2B", prompts=2, group=1, prompt_tokens=1, new_tokens=4095), "convolutions"),
    "attention": Row(Workload("4B", prompts=1, group=1, prompt_tokens=1, new_tokens=24575), "attentions"),
}
WITH_PEER = ("forward_backward", "steps")
"""The functions that `benchmarks.peers` has too."""
RECORDED_PACKAGES = ("torch", "triton", "vllm", "megatron-core", "transformers")
"""The packages whose versions go into the JSON file."""


def main(
    row: Annotated[str, typer.Argument(help=f"One of {', '.join(ROWS)}.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="section.key=value, for our side.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write the figures to this JSON file.")] = None,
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
        float | None, typer.Option(min=1, max=4, help="A step row drafts, and so many tokens per step are accepted.")
    ] = None,
    profile: Annotated[bool, typer.Option(help="Add our kernels' times to the JSON.")] = False,
    batch: Annotated[int | None, typer.Option(min=1, help="Sequences in a micro-batch, instead of the row's.")] = None,
    tiny: Annotated[bool, typer.Option(help="Shrink the model and the work, to try the benchmark itself.")] = False,
    commit: Annotated[str | None, typer.Option(help="The commit to record, where there is no git folder.")] = None,
    lock: Annotated[Path | None, typer.Option(help="Rows that name one file start together, and take turns.")] = None,
) -> None:
    if row not in ROWS:
        raise typer.BadParameter(f"{row} is not one of {', '.join(ROWS)}")
    workload, function = ROWS[row]
    if sum(map(bool, (megatron, swift, verl, unsloth))) > 1:
        raise typer.BadParameter("give only one of --megatron, --swift, --verl and --unsloth")
    if (swift or verl) and (function != "steps" or workload.lora_rank):
        raise typer.BadParameter("--swift and --verl are for the step rows without LoRA")
    if verl and not verl_job.python_of(verl).exists():
        raise typer.BadParameter(f"--verl {verl} is not a virtual environment: it has no bin/python")
    if unsloth and not (workload.lora_rank and (unsloth / "unsloth").is_dir()):
        raise typer.BadParameter("--unsloth is for lora-4b, and names a folder that Unsloth was installed into")
    if peer_set and not (verl or unsloth):
        raise typer.BadParameter("--peer-set is for --verl and --unsloth")
    if not ours and not (peer and function in (*WITH_PEER, "dpo")):
        raise typer.BadParameter("--no-ours leaves nothing to time, since there is no peer")
    if megatron and (function != "forward_backward" or row == "pass-moe"):
        raise typer.BadParameter("--megatron is for the dense pass rows")
    if drafts and function != "steps":
        raise typer.BadParameter("--drafts is for the step rows")
    if drafts:
        overrides = [*draft_overrides(drafts), *(overrides or ())]
    if batch:
        workload = dataclasses.replace(workload, batch=batch)
    if tiny:
        workload = _shrink(workload)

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
        _write_model(setting, function, with_mtp=bool(drafts), with_whole_model=bool(verl or unsloth))
        if function == "first_token":
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            results = {"ours": starting.first_token(setting)}
        elif function == "fit":
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            with _holding_the_rest(workload) as on_its_card:
                side = Side("small_card:recipe_steps", dataclasses.replace(setting, workload=on_its_card))
                results = _run_sides({"ours": side}, lock_file)
        else:
            sides = _sides(row, function, setting)
            if megatron:
                sides["peers"] = Side("megatron_peer:forward_backward", setting)
            if swift:
                sides["peers"] = Side("swift_peer:steps", dataclasses.replace(setting, packages=swift))
            if verl:
                sides["peers"] = Side("verl_peer:steps", dataclasses.replace(setting, environment=verl))
            if unsloth:
                sides["peers"] = Side("unsloth_peer:steps", dataclasses.replace(setting, packages=unsloth.absolute()))
            if not peer:
                sides = {"ours": sides["ours"]}
            if not ours:
                del sides["ours"]
            results = _run_sides(sides, lock_file)

    _add_ratios(results)
    commit = commit or subprocess.getoutput("git describe --always --dirty")
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    header = {
        "row": row,
        "command": shlex.join(["python", "tools/benchmark.py", *sys.argv[1:]]),
        "card": card,
        "commit": commit,
        "versions": {name: metadata.version(name) for name in RECORDED_PACKAGES},
        "workload": dataclasses.asdict(workload),
    }
    _print_table(f"{row} on {card} at {commit}", results)
    if out:
        report = header | {"overrides": overrides, "peer_overrides": peer_set, "vllm": vllm_options} | results
        out.write_text(json.dumps(report, indent=1) + "\n")


def _shrink(workload: Workload) -> Workload:
    """Return a workload of the same kind that is small enough for a CPU."""
    workload = dataclasses.replace(
        workload,
        size="tiny MoE" if workload.size == "35B-A3B" else "tiny",
        prompts=2,
        prompt_tokens=math.ceil(workload.prompt_tokens / 128),
        new_tokens=max(2, math.ceil(workload.new_tokens / 128)),
        median_tokens=workload.median_tokens and math.ceil(workload.median_tokens / 128),
        image_side=workload.image_side // 16,
        rows=min(workload.rows, 20),
    )
    if workload.batches:
        return dataclasses.replace(workload, new_tokens=32, batches=(1, 2))
    return workload


def _write_model(setting: Setting, function: str, *, with_mtp: bool, with_whole_model: bool) -> None:
    """Write the model's config to the setting's folder, with the tokenizer and the weights if `function` reads them.

    `with_whole_model` adds the folder `whole`, for a peer that loads a checkpoint with its processor.
    """
    hide_unusable_packages()
    from benchmarks import models

    from model_bridges.hf.random_weights import RandomTensors

    reads_weights = function.endswith(("steps", "first_token", "dpo", "generate"))
    models.write_config(setting.folder, setting.workload.size, real_encoder=setting.workload.image_side > 0)
    if reads_weights or function == "fit":
        models.write_tokenizer(setting.folder, setting.workload.size)
    if reads_weights:
        RandomTensors(setting.folder, mtp=with_mtp).write()
    if with_whole_model:
        from benchmarks import peers

        # verl needs a token for the newline.
        peers.write_whole_model(setting, setting.folder / "whole", more_tokens=["\n"])
        gc.collect()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def _holding_the_rest(workload: Workload) -> Iterator[Workload]:
    """Hold all GPU memory but the workload's `card_gib`. Yield the workload with the amount that is really left."""
    if not torch.cuda.is_available():
        yield workload
        return
    free, _ = torch.cuda.mem_get_info()
    spare = free - int(workload.card_gib * GIB)
    # On a card of just that size, this process's CUDA context takes a little of it.
    if spare < -GIB:
        sys.exit(f"This row needs {workload.card_gib} GiB of GPU memory, and only {free / GIB:.1f} are free.")
    held = torch.empty(max(0, spare), dtype=torch.uint8, device="cuda")
    free, _ = torch.cuda.mem_get_info()
    yield dataclasses.replace(workload, card_gib=free / GIB)
    del held


def _sides(row: str, function: str, setting: Setting) -> dict[str, Side]:
    """Return a row's default sides, by name."""
    if function == "decode":
        from benchmarks.decoding import VARIANTS

        return {
            name: Side("decoding:decode", dataclasses.replace(setting, overrides=[*overrides, *setting.overrides]))
            for name, overrides in VARIANTS[row].items()
        }
    if function in ("convolutions", "attentions"):
        if not torch.cuda.is_available():
            raise typer.BadParameter(f"{row} compares GPU kernels, and there is no GPU here")
        # These rows are named after their modules.
        return {"ours": Side(f"{row}:{function}", setting)}
    if row == "checkpoint":
        return {"ours": Side(f"checkpoints:{function}", setting)}
    if function == "dpo":
        return {"ours": Side("preferences:our_steps", setting), "peers": Side("preferences:trl_steps", setting)}
    if function == "generate":
        # The training run goes first, so that its memory is free again when ours is read.
        return {"training": Side("generating:training", setting), "ours": Side("generating:generate", setting)}
    sides = {"ours": Side(f"ours:{function}", setting)}
    if function in WITH_PEER:
        sides["peers"] = Side(f"peers:{function}", setting)
    return sides


def _run_sides(sides: dict[str, Side], lock_file: IO[str]) -> dict[str, Figures]:
    """Start a process for each side, wait until all are ready, and let them measure one at a time."""
    context = multiprocessing.get_context("spawn")
    connections = {}
    processes = {}
    for name, side in sides.items():
        connections[name], child_end = context.Pipe()
        processes[name] = context.Process(target=_side_main, args=(side.function, side.setting, child_end))
        processes[name].start()
        child_end.close()
    results = {}
    try:
        for connection in connections.values():
            connection.recv()  # "ready"
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        for name, connection in connections.items():
            connection.send("go")
            results[name] = connection.recv()
            print(name, _without_profile(results[name]), file=sys.stderr)
            processes[name].join()
    except EOFError:
        sys.exit("One side failed; its error is above.")
    finally:
        for process in processes.values():
            process.kill()
    return results


def _side_main(function: str, setting: Setting, connection: Connection) -> None:
    """Run one side in this process, send its figures to the parent, and exit without any clean-up."""

    def wait_for_gpu() -> None:
        torch.cuda.empty_cache()
        gc.freeze()
        connection.send("ready")
        connection.recv()  # "go"

    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", TRITON_CACHE_AUTOTUNING="1")
    # With FlashInfer's sampler, the peer would wait minutes for nvcc to build a kernel that no row uses.
    os.environ.update(VLLM_USE_FLASHINFER_SAMPLER="0")
    if setting.packages:
        sys.path.insert(0, str(setting.packages))
    setup_logging(rank=0)
    hide_unusable_packages()
    compile_cache.use()
    measure = pkgutil.resolve_name(f"benchmarks.{function}")
    connection.send(measure(setting, wait_for_gpu))
    os._exit(0)


def _add_ratios(results: dict[str, Figures]) -> None:
    """Add to our figures how much faster we are than the peer, a training run's sampling, or plain decoding."""
    if "ours" not in results:
        return
    ours = results["ours"]
    if "peers" in results:
        ours["speed_over_peer"] = results["peers"]["seconds"] / ours["seconds"]
    if "training" in results:
        ours["speed_over_training"] = ours["sampled_per_second"] / results["training"]["sampled_per_second"]
    for name, plain_value in results.get("plain", {}).items():
        if name.startswith("ms "):
            ours[name.replace("ms a token", "gain")] = plain_value / ours[name]


def _without_profile(figures: Figures) -> Figures:
    """Leave out the kernels' times, which go only to the JSON file."""
    return {name: value for name, value in figures.items() if name != "kernels_ms"}


def _print_table(title: str, results: dict[str, Figures]) -> None:
    """Print a table with a column for each side, and a line for each figure that any side has."""
    table = Table("", *results, title=title)
    names = dict.fromkeys(name for figures in results.values() for name in _without_profile(figures))
    for name in names:
        values = [figures.get(name, "") for figures in results.values()]
        cells = [f"{value:,.3f}" if isinstance(value, float) else str(value) for value in values]
        table.add_row(name, *cells)
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
