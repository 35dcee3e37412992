"""Trajectories stay on the rank that sampled them, and the other ranks get only their metadata.

The metadata has rewards, lengths and versions. That is enough for advantages, filters, metrics and balancing, and
takes a few hundred bytes however long a trajectory is.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace

import numpy as np

from megatron_rl.records import CRASH_NOTE, LIMIT_NOTE, Group, Trajectory, TrajectoryMeta, TrajectorySizes
from model_bridges.runtime import distributed

_NO_IDS = np.zeros(0, np.int32)
_NO_MASK = np.zeros(0, np.bool_)
_NO_LOGPROBS = np.zeros(0, np.float32)
_NO_PIXELS = np.zeros((0, 0, 3), np.uint8)


def all_gather_metadata[K](local: Mapping[K, list[Trajectory]]) -> dict[K, list[Trajectory]]:
    """Return all ranks' entries: this rank's in full, and only the metadata of the others'. This is collective."""
    if distributed.size() == 1:
        return dict(local)
    # The owner's copy names the owner too, so that every rank can tell where a trajectory is.
    for trajectories in local.values():
        for trajectory in trajectories:
            trajectory.owner_rank = distributed.rank()
    local_metadata = {key: [metadata_of(each) for each in trajectories] for key, trajectories in local.items()}
    gathered: dict[K, list[Trajectory]] = {}
    for of_rank in distributed.gather(local_metadata):
        gathered |= {key: list(trajectories) for key, trajectories in of_rank.items()}
    return gathered | dict(local)


def metadata_of(trajectory: Trajectory) -> TrajectoryMeta:
    """Return what the other ranks need to know of a trajectory."""
    # Metrics count crashes and limits, and need neither the text of a crash nor the other notes.
    notes = {}
    if CRASH_NOTE in trajectory.notes:
        notes[CRASH_NOTE] = ""
    if LIMIT_NOTE in trajectory.notes:
        notes[LIMIT_NOTE] = trajectory.notes[LIMIT_NOTE]
    without_contents = replace(
        trajectory,
        prompt="",
        response="",
        conversation=[],
        reply=None,
        token_ids=_NO_IDS,
        loss_mask=_NO_MASK,
        logprobs=None if trajectory.logprobs is None else _NO_LOGPROBS,
        versions=None,
        routes=None,
        teacher_prompt=None,
        candidates=trajectory.candidates.emptied() if trajectory.candidates else None,
        images=tuple(replace(image, pixels=_NO_PIXELS) for image in trajectory.images),
        notes=notes,
    )
    sizes = TrajectorySizes(
        tokens=trajectory.tokens,
        sampled_tokens=trajectory.sampled_tokens,
        prompt_tokens=trajectory.prompt_tokens,
        version_counts=trajectory.version_counts,
    )
    values = {field.name: getattr(without_contents, field.name) for field in fields(Trajectory)}
    return TrajectoryMeta(**values, sizes=sizes)


def all_gather_trajectories(groups: Sequence[Group], *, with_routes: bool = True) -> list[Group]:
    """Return the groups with their full trajectories, on every rank. This is collective."""

    def without_owner(trajectory: Trajectory) -> Trajectory:
        if trajectory.owner_rank is None:
            return trajectory
        return replace(trajectory, owner_rank=None, routes=trajectory.routes if with_routes else None)

    gathered = map_on_owners(groups, lambda index: [without_owner(each) for each in groups[index].trajectories])
    return [replace(group, trajectories=full) for group, full in zip(groups, gathered, strict=True)]


def map_on_owners[T](groups: Sequence[Group], work: Callable[[int], T]) -> list[T]:
    """Call `work(index)` on the rank that has each group in full, and return all results. This is collective."""
    if all(group.owner_rank is None for group in groups):
        return [work(index) for index in range(len(groups))]
    local = {}
    with distributed.raise_on_all_ranks():
        for index, group in enumerate(groups):
            if (group.owner_rank or 0) == distributed.rank():
                local[index] = work(index)
    results = distributed.gather_large(local)
    return [results[index] for index in range(len(groups))]
