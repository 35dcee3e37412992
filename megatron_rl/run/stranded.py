"""This module ends a run in which one rank has run out of memory, where the work cannot be repeated.

The other ranks are then stranded in a collective that the failed rank will never join, and their main threads cannot
be interrupted. So the watchdog tells them, and each saves the last finished step from a thread.
"""

import contextlib
import functools
import logging
import os
import threading
import traceback
from collections.abc import Iterator

import torch

from megatron_rl.run.run import Run
from megatron_rl.run.watchdog import Watchdog
from megatron_rl.utils import restarts
from model_bridges.errors import RunError, UserError
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def ending_when_out_of_memory(run: Run, watchdog: Watchdog) -> Iterator[None]:
    """Wrap a run's loop on all ranks. If one runs out of memory, all save and exit; a single rank gets a `RunError`."""
    watchdog.on_failure = functools.partial(_start_saving, run)
    try:
        yield
    except torch.OutOfMemoryError as error:
        message = _explain(run, error)
        # The frames hold the pass's activations, and the save may need a little memory.
        traceback.clear_frames(error.__traceback__)
        if distributed.size() == 1:
            raise RunError(message) from None
        watchdog.announce_failure(message)
        # The saving thread ends the process. If that is stuck, the watchdog does.
        threading.Event().wait()


def _explain(run: Run, error: torch.OutOfMemoryError) -> str:
    train = run.trainer.config.train
    remedies = ["train.recompute=true"] if train.recompute is not True else []
    remedies.append(f"train.max_tokens_per_microbatch={max(1, run.trainer.limits.micro_batch_tokens // 2)}")
    if not run.trainer.config.optimizer.is_offloaded:
        remedies.append("optimizer.offload=true")
    if run.config.can_offload_weights and run.source.engines and not train.are_weights_offloaded:
        remedies.append("train.offload_weights=true")
    torch_says = str(error).partition("\n")[0]
    return (
        f"Rank {distributed.rank()} ran out of GPU memory, where the work cannot be repeated safely. Check that no "
        f"other program uses the GPU, or add any of {', '.join(remedies)}. None of them changes the gradient.\n"
        f"torch says: {torch_says}"
    )


def _start_saving(run: Run, message: str) -> None:
    distributed.start_thread(functools.partial(_save_and_exit, run, message), run.checkpoints.saver.channel)


def _save_and_exit(run: Run, message: str) -> None:
    """Save what is finished, say how to go on, and end the process. This is collective, on the saver's channel."""
    try:
        problem = _save(run)
        lines = [message, problem, run.checkpoints.how_to_resume()]
        if distributed.rank() == 0 or problem:
            logger.error("%s", "\n".join(filter(None, lines)))
        # The same command would fail again, so the launch scripts must not restart it.
        restarts.note("gave up")
        # The launcher ends all ranks as soon as one exits, so none may be early.
        run.checkpoints.saver.all_ranks_can_save()
    finally:
        os._exit(1)


def _save(run: Run) -> str:
    """Save the last finished step if it needs that. Return why it could not be saved, or "". This is collective."""
    checkpoints = run.checkpoints
    try:
        if not checkpoints.saver.all_ranks_can_save():
            reason = "not all ranks answered."
        elif len(set(distributed.gather(run.finished_steps))) > 1 or distributed.any_rank(run.has_open_step):
            reason = "the next step has already changed the weights."
        else:
            # No rank can begin an update without the failed one, so the optimizer's state stays as it is. The default
            # stream may be waiting for a collective, so the copies to the host take another.
            with torch.cuda.stream(torch.cuda.Stream() if torch.cuda.is_available() else None):
                checkpoints.save_and_wait()
            return ""
    except (UserError, RunError, RuntimeError, OSError) as error:
        reason = str(error)
    return f"Step {run.finished_steps} could not be saved: {reason}" if checkpoints.has_unsaved_step else ""
