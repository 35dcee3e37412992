"""This module ends a run. However its loop was left, what can be saved is saved, and a finished run is exported."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

from megatron_rl.run import stranded
from megatron_rl.run.run import Run
from megatron_rl.run.watchdog import Watchdog
from megatron_rl.utils import preemption, restarts
from model_bridges.errors import RankLostError, RunError, UserError
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def saving_at_the_end(run: Run, watchdog: Watchdog) -> Iterator[None]:
    """Wrap a run's loop. This is collective: all ranks enter and leave together."""
    with preemption.deferring_interrupts():
        restarts.note("started")
        try:
            with watchdog.expecting_progress(), stranded.ending_when_out_of_memory(run, watchdog):
                yield
        except preemption.Stopped:
            _stop(run)
            return
        except (UserError, RunError) as error:
            _stop_after_error(run, error)
            return
        except Exception as error:
            # torch raises RuntimeError when a collective has broken, and then the other ranks cannot join a save.
            if distributed.size() == 1 or not isinstance(error, RuntimeError):
                error.add_note(_rescue(run).strip())
            raise
        except (asyncio.CancelledError, KeyboardInterrupt) as error:
            # A notebook lives on, and may resume the run at once. No thread may be writing to its folder then.
            if distributed.size() == 1 and isinstance(error, asyncio.CancelledError):
                logger.info("The run was cancelled.%s", _rescue(run))
            elif distributed.size() == 1:
                run.checkpoints.saver.wait()
            raise
        left_open = run.has_open_step
        run.save_what_is_finished()
        is_unfinished = run.is_stopping and run.finished_steps < run.source.steps
        if is_unfinished or distributed.any_rank(preemption.stop_is_urgent()):
            _stop(run)
            return
    if not run.finished_steps:  # A user's loop may only sample or evaluate.
        return
    run.folder.export(run.finished_steps)
    model = run.folder.path / "hf"
    if left_open:
        raise UserError(
            f"The loop was left after `run.step()` and before `run.finish_step()`. Step {run.finished_steps} is saved "
            f"as far as it had come, and its model is in {model}. Call `await run.finish_step()` before you leave "
            "the loop."
        )
    logger.info("Trained to step %d. The model is in %s.", run.finished_steps, model)


def _stop(run: Run) -> None:
    """Save and stop, as all ranks have agreed to. This is collective."""
    run.save_what_is_finished()
    # Every rank leaves with the same status, whichever got the signal.
    interrupts = [number for number in distributed.gather(preemption.interrupt()) if number]
    if interrupts:
        preemption.note_interrupt(interrupts[0])
    if run.finished_steps:
        checkpoint = run.folder.checkpoint(run.finished_steps)
        logger.info(
            "Stopped after step %d, as a signal asked. It is saved in %s. The same command resumes the run.",
            run.finished_steps,
            checkpoint,
        )
    else:
        logger.info("Stopped before the first step was finished, as a signal asked. There is nothing to save.")
    if distributed.rank() == 0:
        preemption.ask_for_requeue()


def _stop_after_error(run: Run, error: UserError | RunError) -> None:
    """Save what can be saved, and raise the error, unless a signal that also asks for a stop may have caused it."""
    message = f"{error}{_rescue(run)}"
    if isinstance(error, RankLostError) or not preemption.may_have_ended_children():
        raise type(error)(message) from None
    # If the signal was not the cause, the resumed run meets the error again and stops for it.
    logger.warning("This failed after a signal had asked the run to stop: %s", message)
    if distributed.rank() == 0:
        preemption.ask_for_requeue()


def _rescue(run: Run) -> str:
    """After a failure, save what is finished if the other ranks can join in. Return lines that say how to go on."""
    checkpoints = run.checkpoints
    lines = []
    try:
        if checkpoints.saver.all_ranks_can_save():
            run.save_what_is_finished()
    except (UserError, RunError, RuntimeError, OSError) as error:
        if checkpoints.has_unsaved_step:
            lines.append(f"Step {run.finished_steps} could not be saved: {error}")
    lines.append(checkpoints.how_to_resume())
    return "".join(f"\n{line}" for line in lines if line)
