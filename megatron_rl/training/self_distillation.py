"""In self-distillation, the teacher is the policy itself under a richer prompt. Each of those two is a `Scorer`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from megatron_rl.algorithms.samples import Sample
from megatron_rl.config import TrainConfig
from megatron_rl.records import Trajectory
from megatron_rl.training import packing
from megatron_rl.training.frozen import Scorer, Scores, score_with
from megatron_rl.training.packing import PackedBatch
from megatron_rl.training.teachers import pack_for_teacher
from megatron_rl.training.trainer import Trainer
from model_bridges.model.layout import Layout
from model_bridges.runtime import distributed


class SelfTeacher:
    """Scores with the policy's current weights or, if `frozen`, with those that the run started from.

    The trainer holds the latter as its KL reference. With LoRA, that shares the policy's frozen weights.
    """

    def __init__(self, trainer: Trainer, *, frozen: bool) -> None:
        self._trainer = trainer
        self._is_frozen = frozen

    def score(self, batches: Sequence[PackedBatch], top_k: int = 0) -> list[Scores]:
        trainer = self._trainer
        if self._is_frozen:
            return trainer.reference_scores(batches, top_k)
        return score_with(trainer.model, batches, trainer.config.temperature, top_k)


class PromptedTeacher:
    """Has `teacher` score each sample's trained tokens after its `teacher_prompt`, in place of the policy's prompt."""

    def __init__(self, teacher: Scorer, layout: Layout, config: TrainConfig) -> None:
        self._teacher = teacher
        self._layout = layout
        self._config = config

    def score(self, batches: Sequence[PackedBatch], top_k: int = 0) -> list[Scores]:
        """Return each micro-batch's scores on the last pipeline stage. This is collective."""
        prompted = [[Sample.of(_as_teacher_reads(sample.trajectory)) for sample in batch.samples] for batch in batches]
        # Each micro-batch stays one, however much it grows, since all ranks must have the same number.
        repacked = [pack_for_teacher(samples, self._layout, self._config) for samples in prompted]
        results = []
        for index, scores in enumerate(self._teacher.score(repacked, top_k)):
            # Packing sorts the samples by their tokens, so the new prompts have changed their order.
            rows = distributed.upload(packing.prediction_rows(prompted[index], among=repacked[index].samples))
            results.append(Scores(*(values[rows] for values in scores)))
        return results


def _as_teacher_reads(trajectory: Trajectory) -> Trajectory:
    """Return the sequence with the teacher's prompt. All that follows the prompt stays, including tool results."""
    prompt = trajectory.teacher_prompt
    if prompt is None:
        return trajectory
    shift = len(prompt.token_ids) - prompt.replaces
    later_images = trajectory.images[len(prompt.image_starts) :]
    starts = [*prompt.image_starts, *(image.start + shift for image in later_images)]
    return Trajectory(
        token_ids=np.concatenate([prompt.token_ids, trajectory.token_ids[prompt.replaces :]]),
        loss_mask=np.concatenate([np.zeros(len(prompt.token_ids), bool), trajectory.loss_mask[prompt.replaces :]]),
        images=tuple(replace(image, start=start) for image, start in zip(trajectory.images, starts, strict=True)),
    )
