"""Send metrics to wandb and TensorBoard. Each library is imported only when it is switched on."""

from __future__ import annotations

import logging
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_rl.utils.masking import mask_error

if TYPE_CHECKING:
    from megatron_rl.config.schema import LoggingConfig
    from megatron_rl.records import Group

SHOWN_GROUPS = 4
"""How many of a step's groups go into wandb's table of samples. The first ones do, so they must have their texts."""
_SHOWN_EPISODES_PER_GROUP = 4
_STEPS_BETWEEN_SAMPLES = 20
_WANDB_TIMEOUT_SECONDS = 30

logger = logging.getLogger(__name__)


class Wandb:
    """Logs to wandb. Its first failure gives a warning and switches it off, so that an outage cannot end a run."""

    def __init__(self, config: LoggingConfig, folder: Path, settings: dict[str, Any]) -> None:
        self._run: Any = None
        self._failed = False
        with self._catching_errors():
            import wandb

            # The id is kept in the run's folder, so that a resume continues the same wandb run.
            id_file = folder / "wandb_run_id"
            if not id_file.exists():
                id_file.write_text(uuid.uuid4().hex)
            self._run = wandb.init(
                project=config.wandb_project,
                entity=config.wandb_entity,
                name=config.wandb_name or folder.resolve().name,
                group=config.wandb_group,
                tags=config.wandb_tags or None,
                id=id_file.read_text().strip(),
                resume="allow",
                dir=folder,
                config=settings,
                settings=wandb.Settings(
                    console="off",  # Capturing stderr would garble the progress bar.
                    quiet=True,
                    x_disable_meta=True,  # It includes the command line, whose overrides may hold a secret.
                    init_timeout=_WANDB_TIMEOUT_SECONDS,
                    login_timeout=_WANDB_TIMEOUT_SECONDS,
                    finish_timeout=_WANDB_TIMEOUT_SECONDS,
                    finish_timeout_raises=True,
                ),
            )
            # wandb's own step cannot go back, and so would drop the steps that a resumed run repeats.
            self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        """Log a step's metrics, and now and then a table of its samples."""
        if self._failed:
            return
        with self._catching_errors():
            import wandb

            row: dict[str, Any] = {"step": step, **metrics}
            if groups and (step == 1 or step % _STEPS_BETWEEN_SAMPLES == 0):
                row["samples"] = wandb.Table(
                    columns=["group", "prompt", "response", "reward"], data=_sample_rows(groups)
                )
            self._run.log(row)

    def close(self, *, crashed: bool) -> None:
        if self._run is not None:
            with self._catching_errors():
                self._run.finish(exit_code=1 if crashed else 0)
            with self._catching_errors():
                import wandb

                # Left to the interpreter's exit, a failure of this would end a good run with a traceback.
                wandb.teardown()

    @contextmanager
    def _catching_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                cause = mask_error(repr(error))
                logger.warning("wandb failed, so the run goes on without it; metrics.jsonl has every step: %s", cause)
            self._failed = True


def _sample_rows(groups: Sequence[Group]) -> list[list[str | float]]:
    """Return the table of samples. A row has an agent's last reply in an episode, with the reward of all its turns."""
    rows: list[list[str | float]] = []
    for group in groups[:SHOWN_GROUPS]:
        for episode in group.attempts[:_SHOWN_EPISODES_PER_GROUP]:
            for part in episode.by_agent.values():
                last_sequence = part.steps[-1]
                rows.append([group.name, last_sequence.prompt, last_sequence.response, part.reward])
    return rows


class TensorBoard:
    """Writes scalars to TensorBoard's event files."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(folder))
        # This event makes TensorBoard hide what earlier files have for `first_step` and later, which a resume repeats.
        self._add_event(first_step, session_log={"status": "START"})

    def log(self, step: int, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        scalars = [{"tag": tag, "simple_value": value} for tag, value in metrics.items()]
        self._add_event(step, summary={"value": scalars})

    def close(self, *, crashed: bool) -> None:
        self._writer.close()

    def _add_event(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()
