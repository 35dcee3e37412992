"""This module lets a run stop at the end of a step, with a checkpoint, when a scheduler asks.

The signals are blocked and polled, not handled. Child processes inherit the block, and so the engines survive a signal
that Slurm sends to every process of the job.
"""

import os
import signal
from pathlib import Path

REQUEUE = "MEGATRON_RL_REQUEUE"
"""launch/train.sbatch sets this to a file's path, and requeues the job if the file is there afterwards."""


def defer_signals() -> None:
    """Block the stop signals, before any thread starts. Outside our Slurm script, SIGTERM still ends a run at once."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _warnings())


def ignore_signals() -> None:
    """Ignore the stop signals in a server, which the trainer needs until it has saved."""
    for number in _warnings():
        signal.signal(number, signal.SIG_IGN)


def _warnings() -> set[signal.Signals]:
    return {signal.SIGUSR1, *([signal.SIGTERM] if REQUEUE in os.environ else [])}


def is_asked() -> bool:
    return bool(signal.sigpending() & {signal.SIGUSR1, signal.SIGTERM})


def ask_for_requeue() -> None:
    """Ask for a requeue, even when preempted: Slurm takes a job that ends within its grace time for finished."""
    if REQUEUE in os.environ:
        Path(os.environ[REQUEUE]).touch()


class Stopped(Exception):
    """A stop was asked for while sampling stood still, so all ranks give the step up."""
