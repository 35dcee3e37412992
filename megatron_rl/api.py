"""The Python API runs what the commands run, in the caller's process. docs/python.md describes it."""

import asyncio
import atexit
import contextlib
import gc
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_rl.config import Config
from megatron_rl.config.loading import load_config, validate
from megatron_rl.config.section import Section
from megatron_rl.engines import children
from megatron_rl.monitor.console import setup_logging
from megatron_rl.monitor.metrics_file import read_steps
from megatron_rl.run.process import rank, starting
from megatron_rl.utils import plugins, preemption, progress
from model_bridges.errors import UserError

if TYPE_CHECKING:
    from megatron_rl.run.defaults import Command
    from megatron_rl.run.run import Run

type ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config
"""A YAML file's path, or its content. A function may stand wherever `file.py:name` may."""
type Override = str | Mapping[str, Any]
"""`"optimizer.lr=2e-6"`, or `{"algorithm.loss": function}`."""
type Metrics = dict[str, Any]

_PLACES_OF_FUNCTIONS = ("loss", "advantage", "rewards", "tools", "env", "prompt")


@dataclass(frozen=True)
class Result:
    """A finished run. It is the same on every rank, and covers the steps from before a resume too."""

    metrics: list[Metrics]
    """The lines of metrics.jsonl, each with its `step`."""
    evaluations: list[Metrics]
    """The lines of eval.jsonl."""
    model: Path
    """The folder with the last step's model, in Hugging Face's format."""
    best_model: Path | None
    """The folder with the best step's model, if `checkpoint.keep_best` is set."""


def train(config: ConfigLike, *overrides: Override, on_step: Callable[[Metrics], object] | None = None) -> Result:
    """Train with RL, or resume. `on_step` gets each finished step's metrics, on every rank."""
    with _running(config, overrides) as settings:
        with starting(settings.rollout):
            from megatron_rl.loops import rl
        _run_to_the_end(rl.train(settings, on_step))
        return _result(settings)


def sft(config: ConfigLike, *overrides: Override, on_step: Callable[[Metrics], object] | None = None) -> Result:
    """Fine-tune on conversations, or resume. `on_step` gets each finished step's metrics, on every rank."""
    return _train_supervised("sft", config, overrides, on_step)


def dpo(config: ConfigLike, *overrides: Override, on_step: Callable[[Metrics], object] | None = None) -> Result:
    """Train on preference pairs, or resume. `on_step` gets each finished step's metrics, on every rank."""
    return _train_supervised("dpo", config, overrides, on_step)


def train_reward_model(
    config: ConfigLike, *overrides: Override, on_step: Callable[[Metrics], object] | None = None
) -> Result:
    """Train a reward model on preference pairs, or resume. `on_step` is as for `dpo`."""
    return _train_supervised("reward-model", config, overrides, on_step)


def evaluate(config: ConfigLike, *overrides: Override) -> dict[str, float]:
    """Return the scores of `model.path` on `data.eval`, as the `eval` command prints them."""
    with _running(config, overrides) as settings:
        with starting(settings.rollout):
            from megatron_rl.loops.evaluation import evaluate_model
        return _run_to_the_end(evaluate_model(settings))


def generate(
    config: ConfigLike,
    *overrides: Override,
    out: str | os.PathLike[str],
    samples: int | None = None,
    keep: str = "all",
    pass_rate: tuple[float, float] | str | None = None,
) -> dict[str, int]:
    """Sample the rows of `data.train` into the file `out`, or resume. Return the counts that the command prints."""
    with _running(config, overrides) as settings:
        with starting(settings.rollout):
            from megatron_rl.loops.generate import generate_data
        return _run_to_the_end(generate_data(settings, Path(out), samples=samples, keep=keep, pass_rate=pass_rate))


@contextlib.asynccontextmanager
async def open_run(config: ConfigLike, *overrides: Override) -> AsyncIterator["Run"]:
    """Start or resume a run for a loop of your own. Leaving it saves and exports the last finished step."""
    with _running(config, overrides) as settings:
        with starting(settings.rollout):
            from megatron_rl.run import opening
        async with opening.open_run(settings, is_own_loop=True) as run:
            yield run


@contextlib.contextmanager
def _running(config: ConfigLike, overrides: Sequence[Override]) -> Iterator[Config]:
    """Yield the config of one run, and afterwards leave the process ready for another."""
    if plugins.GIVEN in os.environ:
        raise UserError("A run is under way in this process, and they go one at a time. Let it end first.")
    if not logging.getLogger("megatron_rl").handlers:
        setup_logging(rank())
    atexit.unregister(_leave)
    atexit.register(_leave)
    try:
        with plugins.function_plugins() as register, progress.watching(may_idle=True):
            yield _settings(config, overrides, register)
    finally:
        interrupt = preemption.take_interrupt()
        children.dismiss_spares()
        # A run takes its objects out of the collector's sight, and its model with them.
        gc.unfreeze()
        gc.collect()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()
    if interrupt:
        _pass_on(interrupt)


def _pass_on(interrupt: int) -> None:
    """Give the caller the signal that was held back while the run saved."""
    if interrupt == signal.SIGINT:
        raise KeyboardInterrupt
    signal.raise_signal(interrupt)
    # The program's own handler has returned, but the run is unfinished and has no result.
    raise SystemExit(128 + interrupt)


def _settings(config: ConfigLike, overrides: Sequence[Override], register: Callable[..., str]) -> Config:
    """Build the config. `register` registers a function, and returns the name that stands for it."""

    def as_written(value: Any, place: tuple[str, ...] = ()) -> Any:
        """Return `value` as a YAML file would hold it, with a name in place of each function."""
        if isinstance(value, Mapping):
            return {key: as_written(item, (*place, *str(key).split("."))) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [as_written(item, place) for item in value]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        if isinstance(value, str | int | float | Section | None):
            return value
        if not callable(value):
            raise UserError(
                f"{'.'.join(place)}: config.yaml cannot record a {type(value).__name__}. Give plain values."
            )
        kind = (place[:-1] if place[-1:] == ("name",) else place)[-1:]
        if "options" in place or not kind or kind[0] not in _PLACES_OF_FUNCTIONS:
            raise UserError(f"{'.'.join(place)} cannot be a function. Those go where `file.py:name` may.")
        spec = register(value, to_worker=kind == ("rewards",) and not plugins.is_async(value))
        return {"name": spec} if place[-1] == "env" else spec

    changes = [override if isinstance(override, str) else as_written(override) for override in overrides]
    if isinstance(config, Config):
        config = config.model_dump(exclude_unset=True)
    if isinstance(config, Mapping):
        return validate(Config, as_written(config), changes, "The config")
    if not isinstance(config, str | os.PathLike):
        raise UserError(f"The config must be a path or a dict, not {config!r:.60}.")
    return load_config(Path(config), changes)


def _run_to_the_end[T](work: Coroutine[Any, Any, T]) -> T:
    """Run `work` in a new event loop, even inside a notebook's running one, which waits.

    Another thread would be simpler, but time limits and Ctrl-C reach only the main one.
    """
    outer = asyncio._get_running_loop()
    task = outer and asyncio.current_task()
    with contextlib.ExitStack() as stack:
        if outer and task:
            asyncio._leave_task(outer, task)
            stack.callback(asyncio._enter_task, outer, task)
        asyncio._set_running_loop(None)
        stack.callback(asyncio._set_running_loop, outer)
        return asyncio.run(work, loop_factory=asyncio.new_event_loop)


def _train_supervised(
    command: "Command", config: ConfigLike, overrides: Sequence[Override], on_step: Callable[[Metrics], object] | None
) -> Result:
    with _running(config, overrides) as settings:
        with starting():
            from megatron_rl.loops import supervised
        _run_to_the_end(supervised.train(settings, command, on_step))
        return _result(settings)


def _result(config: Config) -> Result:
    """Return the run's result on every rank. This is collective."""
    from model_bridges.runtime import distributed

    folder = config.output_dir.absolute()
    result = None
    if rank() == 0:
        best = folder / "hf_best" if config.checkpoint.keep_best and (folder / "hf_best").is_dir() else None
        result = Result(read_steps(folder / "metrics.jsonl"), read_steps(folder / "eval.jsonl"), folder / "hf", best)
    return next(filter(None, distributed.gather(result)))


def _leave() -> None:
    """Disconnect the ranks when the process exits. They stay connected between runs."""
    distributed = sys.modules.get("model_bridges.runtime.distributed")
    if distributed:
        distributed.leave()
