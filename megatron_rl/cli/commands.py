"""The commands of `megatron-rl`, with their arguments and help texts. docs/commands.md is the reference.

Each command imports what it needs only when it runs, so that `--help` and config errors do not wait for torch.
"""

import asyncio
import errno
import io
import json
import logging
import os
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Argument, Option

from megatron_rl import __version__
from megatron_rl.monitor.console import setup_logging
from megatron_rl.run.process import rank, starting
from megatron_rl.utils import preemption, progress, restarts
from model_bridges.errors import NOT_ALLOWED, RankLostError, RunError, UserError
from model_bridges.runtime.optional import hide_unusable_packages

if TYPE_CHECKING:
    from megatron_rl.config import Config
    from megatron_rl.run.defaults import Command

ConfigFile = Annotated[Path, Argument(metavar="CONFIG", help="The YAML config file. docs/config.md lists its keys.")]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[section.key=value]...", help="Config keys to override, such as optimizer.lr=1e-5."),
]
Model = Annotated[str, Argument(metavar="HF_MODEL", help="A Hugging Face model, as a folder or a hub id.")]
NewFolder = Annotated[Path, Argument(metavar="OUT", help="The folder to write to. It must be new or empty.")]
ForDpo = Annotated[bool, Option("--dpo", help="Do this for the dpo command instead of train.")]
ForRewardModel = Annotated[bool, Option("--reward-model", help="Do this for reward-model instead of train.")]

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WAIT_FOR_RANK_0_SECONDS = 10

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
logger = logging.getLogger("megatron_rl")


@app.callback(invoke_without_command=True)
def _program(version: Annotated[bool, Option("--version", help="Print the version and exit.")] = False) -> None:
    """Train Qwen3.5 with reinforcement learning, on Megatron-Core and vLLM.

    To use several GPUs, start a command with `torchrun ... -m megatron_rl COMMAND`.
    """
    if version:
        print(__version__)
        raise typer.Exit


@app.command("train")
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model with reinforcement learning. If output_dir holds a checkpoint, the run resumes from it."""
    preemption.defer_signals()
    settings = _load_config(config, overrides)
    with progress.watching():
        with starting(settings.rollout):
            from megatron_rl.loops import rl
        asyncio.run(rl.train(settings))
    _exit_if_interrupted()


@app.command("sft")
def fine_tune(config: ConfigFile, overrides: Overrides = None) -> None:
    """Fine-tune a model on example conversations. If output_dir holds a checkpoint, the run resumes from it."""
    _train_supervised("sft", config, overrides)


@app.command("dpo")
def train_on_pairs(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model on pairs of a chosen and a rejected reply. If output_dir holds a checkpoint, the run resumes."""
    _train_supervised("dpo", config, overrides)


@app.command("reward-model")
def train_reward_model(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a reward model on the pairs that dpo reads. If output_dir holds a checkpoint, the run resumes."""
    _train_supervised("reward-model", config, overrides)


@app.command("eval")
def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    models: Annotated[
        str | None,
        Option(metavar="A,B,...", help="Compare models with the first: folders, hub ids, runs, or NAME@URL of an API."),
    ] = None,
) -> None:
    """Evaluate model.path on data.eval. Print its accuracy, mean@k and pass@k, with a 95% confidence interval."""
    settings = _load_config(config, overrides)
    with progress.watching():
        with starting(settings.rollout):
            from megatron_rl.loops import comparison, evaluation
        if models is None:
            result = asyncio.run(evaluation.evaluate_model(settings))
        else:
            result = asyncio.run(comparison.compare_models(settings, models)).summary()
    if rank() == 0:
        print(json.dumps(result))


@app.command("generate")
def generate(
    config: ConfigFile,
    out: Annotated[Path, Option(metavar="FILE", help="The JSONL file to write, or to resume.")],
    overrides: Overrides = None,
    samples: Annotated[
        int | None, Option(metavar="N", help="The number of samples per row. The default is rollout.group_size.")
    ] = None,
    keep: Annotated[str, Option(metavar="all|correct|best", help="Which of a row's samples are written.")] = "all",
    pass_rate: Annotated[
        str | None, Option(metavar="LOW:HIGH", help="Write only rows whose share of correct samples is in this range.")
    ] = None,
) -> None:
    """Sample the rows of data.train into a file that sft reads. If the file is unfinished, the job resumes it."""
    settings = _load_config(config, overrides)
    with progress.watching():
        with starting(settings.rollout):
            from megatron_rl.loops.generate import generate_data
        counts = asyncio.run(generate_data(settings, out, samples=samples, keep=keep, pass_rate=pass_rate))
    if rank() == 0:
        print(json.dumps(counts))


@app.command("chat")
def chat(
    model: Annotated[str, Argument(metavar="MODEL_OR_RUN", help="A model's folder or hub id, a run, or a checkpoint.")],
    overrides: Overrides = None,
    data_set: Annotated[
        str | None, Option("--set", metavar="NAME", help="Use the system prompt and tools of this set of data.mix.")
    ] = None,
) -> None:
    """Talk to a model in the terminal. A run brings its system prompt, its chat template and its tools."""
    with progress.watching(), starting():
        from megatron_rl.cli import chat as chat_command
    chat_command.chat(model, overrides or (), data_set=data_set)


@app.command("import")
def import_model(model: Model, out: NewFolder) -> None:
    """Convert a Hugging Face model into a Megatron distributed checkpoint. Training does not need this step."""
    hide_unusable_packages()
    from megatron_rl.checkpoint import folders, reader

    folders.require_unused(out)
    source = reader.open_model(model)
    # The writer is slow to import, so the arguments are checked first.
    from megatron_rl.checkpoint import writer

    with progress.watching(), progress.phase("Converting the model"):
        writer.import_model(source, out)
    logger.info("Wrote %s.", out)


@app.command("export")
def export_model(
    checkpoint: Annotated[Path, Argument(help="A checkpoint, or a run's folder to export its newest checkpoint.")],
    out: NewFolder,
    adapter: Annotated[bool, Option("--adapter", help="Write only the LoRA adapters, in PEFT's format.")] = False,
    best: Annotated[bool, Option("--best", help="Export a run's best checkpoint, by checkpoint.keep_best.")] = False,
) -> None:
    """Convert a checkpoint into a Hugging Face model. This runs in one CPU process, whatever the run's layout was."""
    hide_unusable_packages()
    from megatron_rl.checkpoint import merger
    from megatron_rl.run import retention

    with progress.watching():
        if best:
            checkpoint = retention.best_checkpoint(checkpoint)
        merger.export_command(checkpoint, out, adapter=adapter)
    logger.info("Wrote %s.", out)


@app.command("verify")
def verify(model: Model, overrides: Overrides = None) -> None:
    """Check that the trainer computes the same log-probs and gradients as transformers.

    Override parallel.*, train.* and model.dtype to check the settings that you will train with.
    """
    with progress.watching():
        with starting():
            from megatron_rl.cli.verification import command
        command.verify(model, overrides or ())


@app.command("plan")
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    gpus: Annotated[int, Option(min=1, help="The number of GPUs, on all nodes together.")] = 1,
    gpu_memory: Annotated[float, Option(min=1, metavar="GIB", help="The memory of each GPU, in GiB.")] = 80,
    host_memory: Annotated[
        float | None,
        Option(min=1, metavar="GIB", help="The free memory of each node, in GiB. By default, any."),
    ] = None,
    sft: Annotated[bool, Option("--sft", help="Plan the sft command instead of train.")] = False,
    dpo: ForDpo = False,
    reward_model: ForRewardModel = False,
) -> None:
    """Estimate a run's GPU memory, longest response and step time, and suggest settings that fit.

    No weights are loaded.
    """
    settings = _load_config(config, overrides)
    hide_unusable_packages()
    from megatron_rl.cli.plan import describe_plan

    command = _training_command(sft=sft, dpo=dpo, reward_model=reward_model)
    print(describe_plan(settings, gpus=gpus, gpu_gib=gpu_memory, host_gib=host_memory, command=command))


@app.command("inspect")
def inspect(
    config: ConfigFile,
    overrides: Overrides = None,
    rows: Annotated[int, Option(min=0, help="The number of rows to show from each data set.")] = 3,
    score: Annotated[
        int, Option(min=0, metavar="ROWS", help="The number of rows of each data set whose answers are scored.")
    ] = 1000,
    sft: Annotated[bool, Option("--sft", help="Read the rows as conversations, as the sft command does.")] = False,
    dpo: Annotated[bool, Option("--dpo", help="Read the rows as preference pairs, as the dpo command does.")] = False,
    reward_model: ForRewardModel = False,
) -> None:
    """Show data rows as the model will see them, and check that their reference answers earn the reward.

    No weights are loaded.
    """
    settings = _load_config(config, overrides)
    hide_unusable_packages()
    from megatron_rl.cli import inspection

    command = _training_command(sft=sft, dpo=dpo, reward_model=reward_model)
    inspection.inspect(settings, rows=rows, scored_rows=score, command=command)


@app.command("serve")
def serve(
    config: ConfigFile,
    overrides: Overrides = None,
    host: Annotated[str, Option(help="The address to listen on. Use 0.0.0.0 for other machines.")] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, help="The first server's port; the others count up. 0 picks free ports.")
    ] = 0,
    teacher: Annotated[
        bool, Option("--teacher", help="Serve teacher.path, for a run with teacher.engine=remote.")
    ] = False,
) -> None:
    """Run rollout servers on this machine's GPUs, for a run with the same config and rollout.engine=remote."""
    settings = _load_config(config, overrides)
    with progress.watching(may_idle=True):
        with starting(settings.rollout, serves=True):
            from megatron_rl.cli import serve as serve_command
        serve_command.serve(settings, host=host, port=port, teacher=teacher)


@app.command("submit")
def submit(
    config: ConfigFile,
    overrides: Overrides = None,
    nodes: Annotated[int, Option(min=1, help="The number of nodes to ask for.")] = 1,
    gpus_per_node: Annotated[
        int, Option(min=0, help="The GPUs per node. Each runs one rank, and 0 runs one rank on the CPU.")
    ] = 8,
    rollout_nodes: Annotated[int, Option(min=0, help="How many of the nodes run rollout servers.")] = 0,
    sft: Annotated[bool, Option("--sft", help="Run the sft command instead of train.")] = False,
    dpo: ForDpo = False,
    reward_model: ForRewardModel = False,
    sbatch: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="An option for sbatch, such as partition=gpu. Repeatable.")
    ] = None,
    container: Annotated[str | None, Option(metavar="IMAGE", help="Run in this container image, with Pyxis.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the job's script, without submitting it or downloading anything.")
    ] = False,
    time_limit: Annotated[str | None, Option("--time", metavar="D-HH:MM:SS", help="The job's time limit.")] = None,
    cpus: Annotated[int | None, Option(min=1, help="The number of CPUs per rank.")] = None,
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="The host memory per node, such as 900G. The default is all of it.")
    ] = None,
    gpu_memory: Annotated[
        float | None, Option(min=1, metavar="GIB", help="Refuse the job if it would not fit in GPUs of this size.")
    ] = None,
    run_doctor: Annotated[bool, Option("--doctor", help="Run the doctor command instead of train.")] = False,
) -> None:
    """Check a run's config, download its model and data, and submit it as a Slurm job."""
    hide_unusable_packages()
    from megatron_rl.cli import slurm

    overrides = overrides or []
    # The job's script adds this override itself, but the checks need it too.
    implied = ["rollout.engine=remote"] if rollout_nodes else []
    settings = _load_config(config, [*overrides, *implied])

    command = _training_command(sft=sft, dpo=dpo, reward_model=reward_model)
    limits = {"time": time_limit, "cpus-per-task": cpus, "mem": memory}
    limit_options = [f"{name}={value}" for name, value in limits.items() if value]
    job = slurm.Job(
        output_dir=settings.output_dir,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        command="doctor" if run_doctor else command,
        container=container,
        options=[*limit_options, *(sbatch or ())],
        rollout_nodes=rollout_nodes,
    )
    script = job.render([str(config), *overrides])
    job.check(settings, gpu_gib=gpu_memory, download=not dry_run)
    print(script if dry_run else job.submit(script))


@app.command("doctor")
def doctor(
    timeout: Annotated[
        float, Option(min=1, metavar="SECONDS", help="The time limit of each check of the installation.")
    ] = 420,
    config: Annotated[
        Path | None, Argument(metavar="[CONFIG]", help="Check the cluster for this config, not the installation.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Check this installation, and say how to fix what is broken.

    With a config, check the job's GPUs and network instead, and train a small model for two steps under its layout.
    """
    if config is None:
        from megatron_rl.cli.doctor import command

        command.doctor(timeout)
        return
    settings = _load_config(config, overrides)
    with progress.watching():
        with starting():
            from megatron_rl.cli.doctor import trial
        trial.check_job(settings)


@app.command("report")
def report(
    runs: Annotated[
        list[Path], Argument(metavar="RUN_DIR...", help="A run's output_dir, or a folder of runs. They may be running.")
    ],
    step: Annotated[list[int] | None, Option(help="Show the samples of this step. Repeatable.")] = None,
    show_options: Annotated[
        bool, Option("--show-options", help="Show the texts in the config's options, which may hold secrets.")
    ] = False,
    separate: Annotated[bool, Option("--separate", help="Draw each seed as a line, instead of their mean.")] = False,
    watch: Annotated[bool, Option("--watch", help="Keep the page up to date, until Ctrl-C.")] = False,
) -> None:
    """Write RUN_DIR/report.html, an offline page with a run's curves, samples and a diagnosis.

    With several runs, write comparison.html into the first folder. It shows their curves and how their configs differ.
    """
    from megatron_rl.monitor.report.command import Report

    request = Report(folders=runs, steps=step or (), show_options=show_options, separate=separate)
    logger.info("Wrote %s.", request.watch() if watch else request.write())


@app.command("from-verl", context_settings={"ignore_unknown_options": True})
def from_verl(
    flags: Annotated[
        list[str], Argument(metavar="KEY=VALUE...", help="The job's flags, or a file such as its script that has them.")
    ],
) -> None:
    """Translate a verl or rLLM job into a config, and print it. Its comments say what became of each flag."""
    from megatron_rl.cli.from_verl import command

    print(command.translate(flags))


@app.command("recipes")
def recipes(
    folder: Annotated[
        Path | None, Argument(metavar="[FOLDER]", help="Copy the files into this folder, to edit or run them.")
    ] = None,
) -> None:
    """List the configs, examples and launch scripts that come with the package, or copy them into a folder."""
    from megatron_rl.utils import shipped

    if folder:
        shipped.copy_to(folder)
    root = folder or Path()
    for name in shipped.files():
        print(root / name)


def main(commands: typer.Typer = app) -> None:
    """Run the command in `sys.argv`. An expected error is logged without a traceback, and sets the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Data and samples may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    setup_logging(rank())
    try:
        _run(commands)
    except (UserError, RunError) as error:
        _exit_with_error(error)
    finally:
        # Importing the module here would load torch for commands that never needed it.
        distributed = sys.modules.get("model_bridges.runtime.distributed")
        if distributed:
            distributed.leave()


def _run(commands: typer.Typer) -> None:
    """Run the command, and turn a denied access or a full disk into an error that names the remedy."""
    try:
        commands(prog_name="megatron-rl" if commands is app else None)
    except OSError as error:
        if error.errno in NOT_ALLOWED and error.filename:
            raise UserError(f"Cannot use {error.filename}: {error.strerror}. Get access, or work on a copy.") from None
        if error.errno in _NO_SPACE:
            raise RunError(f"Cannot write: {error}. Make room; a run then resumes from its last checkpoint.") from None
        raise


def _exit_with_error(error: UserError | RunError) -> NoReturn:
    """Log `error` and end the process, with status 2 for a user's mistake and 1 for a run that failed."""
    status = 2 if isinstance(error, UserError) else 1
    # Only a lost rank is worth a restart. Any other error would happen again.
    if not isinstance(error, RankLostError):
        restarts.note("gave up")
    # torchrun ends the other ranks when the first one exits. They should exit with the same status.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(status))
    if rank() != 0:
        # Most errors happen on every rank. Give rank 0 time to log it once, after which torchrun ends this rank.
        time.sleep(_WAIT_FOR_RANK_0_SECONDS)
    logger.error("%s", error)
    sys.stdout.flush()
    os._exit(status)


def _exit_if_interrupted() -> None:
    """Exit as a shell expects of an interrupted program, so that `train && export` does not continue."""
    signal_number = preemption.take_interrupt()
    if signal_number:
        restarts.note("gave up")
        # torchrun ends the other ranks when the first one exits. They should exit with the same status.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise typer.Exit(128 + signal_number)


def _train_supervised(command: "Command", config: Path, overrides: list[str] | None) -> None:
    preemption.defer_signals()
    settings = _load_config(config, overrides)
    with progress.watching():
        with starting():
            from megatron_rl.loops import supervised
        asyncio.run(supervised.train(settings, command))
    _exit_if_interrupted()


def _training_command(*, sft: bool, dpo: bool, reward_model: bool) -> "Command":
    """Return the command that the flags --sft, --dpo and --reward-model name."""
    flags: dict[Command, bool] = {"sft": sft, "dpo": dpo, "reward-model": reward_model}
    named = [command for command, is_given in flags.items() if is_given]
    if len(named) > 1:
        raise UserError("Give only one of --sft, --dpo and --reward-model.")
    return named[0] if named else "train"


def _load_config(path: Path, overrides: list[str] | None) -> "Config":
    from megatron_rl.config.loading import load_config

    return load_config(path, overrides or ())
