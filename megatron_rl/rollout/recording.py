"""This module writes trajectories as JSON lines, for people to read and for a replay."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megatron_rl.algorithms.samples import Sample
from megatron_rl.records import DEFAULT_AGENT, Group, Trajectory
from megatron_rl.rollout.candidate_fields import write_candidates
from megatron_rl.rollout.image_files import write_images
from megatron_rl.utils.text import shorten
from model_bridges.runtime import distributed

ANSWER_CHARS = 2000
"""The most of a row's answer that is written. An answer may be megabytes of tests."""

type Line = dict[str, Any]


def write_rollouts(
    path: Path, step: int, groups: Sequence[Group], samples: Sequence[Sample] = (), with_tokens: bool = True
) -> None:
    """Write one line per trajectory, atomically. This is collective.

    `samples` are the trajectories that were trained on, with their advantages. Without tokens a file is small, and
    cannot be replayed. Each rank writes the groups that it owns to a file of its own, and rank 0 joins those.
    """
    advantages = {id(sample.trajectory): float(np.mean(sample.advantage)) for sample in samples}
    owners = [group.owner_rank or 0 for group in groups]
    part_files = {rank: path.with_suffix(f".{rank}.partial") for rank in {0, *owners}}

    group_bytes = []
    if distributed.rank() in part_files:
        path.parent.mkdir(exist_ok=True)
        with part_files[distributed.rank()].open("wb") as file:
            for group, owner in zip(groups, owners, strict=True):
                if owner == distributed.rank():
                    lines = encode_group(group, step, advantages, image_folder=path.parent, with_tokens=with_tokens)
                    group_bytes.append(file.write(lines))

    if len(part_files) == 1:
        if distributed.rank() == 0:
            part_files[0].replace(path)
        return
    bytes_by_rank = distributed.gather(group_bytes)
    if distributed.rank() == 0:
        _join(path, part_files, owners, bytes_by_rank)


def encode_group(
    group: Group, step: int, advantages: Mapping[int, float], *, image_folder: Path, with_tokens: bool
) -> bytes:
    """Return a group's lines, and write its images. `advantages` is keyed by a trajectory's `id`."""
    lines = _lines(group, step, advantages, image_folder=image_folder, with_tokens=with_tokens)
    text = "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)
    return text.encode(errors="replace")


def _join(path: Path, part_files: Mapping[int, Path], owners: Sequence[int], group_bytes: Sequence[list[int]]) -> None:
    """Join the ranks' files into `path`, in the order of the groups.

    `owners` has each group's rank, and `group_bytes` the size of each group in each rank's file.
    """
    joined = path.with_suffix(".partial")
    with contextlib.ExitStack() as stack, joined.open("wb") as file:
        readers = {rank: stack.enter_context(part.open("rb")) for rank, part in part_files.items()}
        for rank in owners:
            file.write(readers[rank].read(group_bytes[rank].pop(0)))
    for part in part_files.values():
        part.unlink()
    joined.replace(path)


def _lines(
    group: Group, step: int, advantages: Mapping[int, float], *, image_folder: Path, with_tokens: bool
) -> Iterator[Line]:
    """Yield a line for each of the group's trajectories."""
    about_row = {"row": group.origin, "set": group.data_set, "answer": shorten(group.answer or "", ANSWER_CHARS)}
    for episode in group.attempts:
        previous = None
        has_named_agents = episode.has_named_agents
        for trajectory in episode.steps:
            line: Line = {"step": step, "group": group.name}
            line |= {key: text for key, text in about_row.items() if text}
            line["reward"] = trajectory.reward if episode.scored else None
            if has_named_agents:
                line["agent"] = trajectory.agent
            if not trajectory.trained:
                line["trained"] = False
            line |= _texts(trajectory, previous)
            if advantages:
                line["advantage"] = advantages.get(id(trajectory))
            if with_tokens:
                line |= _tokens(trajectory, previous, step)
                if trajectory.trained_turns and (len(episode.steps) > 1 or len(trajectory.trained_turns) > 1):
                    line["trained_turns"] = [turn._asdict() for turn in trajectory.trained_turns]
            else:
                line["tokens"] = trajectory.sampled_tokens
            if trajectory.images:
                line["images"] = write_images(image_folder, trajectory.images)
            yield line
            previous = trajectory


def _texts(trajectory: Trajectory, previous: Trajectory | None) -> Line:
    """Return the fields that a person reads. Messages that the episode's `previous` line has are left out."""
    line: Line = {
        "reward_parts": trajectory.reward_parts,
        "truncated": trajectory.truncated,
        "prompt": trajectory.prompt,
        "response": trajectory.response,
    }
    if trajectory.share < 1:
        line["share"] = trajectory.share
    if trajectory.turns != 1:
        line["turns"] = trajectory.turns
    if trajectory.tool_calls:
        line["tool_call_count"] = trajectory.tool_calls
        line["tool_error_count"] = trajectory.tool_errors
    if trajectory.notes:
        line["notes"] = trajectory.notes
    if trajectory.reply and not trajectory.reply.finished:
        line["unfinished_reasoning"] = True
    if _was_printed(trajectory):
        line["printed"] = True
    if _is_conversation(trajectory):
        line["episode_step"] = trajectory.episode_step
        line["observed_tokens"] = trajectory.observed_tokens
        # Each agent's lines hold all of its messages, so that the lines of other agents can be removed.
        is_same_agent = previous and (previous.agent, previous.trained) == (trajectory.agent, trajectory.trained)
        written = previous.conversation if previous and is_same_agent and _is_conversation(previous) else []
        earlier = len(written) if trajectory.conversation[: len(written)] == written else 0
        if earlier:
            line["earlier_messages"] = earlier
        line["conversation"] = trajectory.conversation[earlier:]
    return line


def _is_conversation(trajectory: Trajectory) -> bool:
    """Return whether `prompt` and `response` leave something out."""
    if trajectory.agent != DEFAULT_AGENT or not trajectory.trained:
        return True  # Such an agent's prompt is rarely the task's.
    has_more_messages = len(trajectory.conversation) > 2 or trajectory.turns > 1
    return bool(trajectory.episode_step or has_more_messages or trajectory.images or _was_printed(trajectory))


def _was_printed(trajectory: Trajectory) -> bool:
    """Return whether the response is an agent program's output, and not the model's last reply."""
    return bool(trajectory.conversation) and trajectory.conversation[-1].get("content") != trajectory.response


def _tokens(trajectory: Trajectory, previous: Trajectory | None, step: int) -> Line:
    """Return the fields that a replay needs.

    Tokens that the episode's `previous` line has are left out, so a file grows with the turns and not their square.
    """
    start = len(previous.token_ids) if previous and _continues(trajectory, previous) else 0
    line: Line = {"earlier_tokens": start} if start else {}
    line["token_ids"] = trajectory.token_ids[start:].tolist()
    line["loss_mask"] = trajectory.loss_mask[start:].astype(int).tolist()
    logprobs = trajectory.logprobs
    line["logprobs"] = None if logprobs is None else logprobs[start:].astype(float).round(6).tolist()
    versions = trajectory.versions
    if versions is not None and (versions[versions >= 0] != step - 1).any():
        line["versions"] = versions[start:].tolist()
    teacher_prompt = trajectory.teacher_prompt
    if teacher_prompt:
        line["teacher_prompt"] = vars(teacher_prompt) | {"token_ids": teacher_prompt.token_ids.tolist()}
    return line | write_candidates(trajectory)


def _continues(trajectory: Trajectory, previous: Trajectory) -> bool:
    """Return whether `trajectory` starts with all tokens of `previous`, trains none of them, and has more."""
    length = len(previous.token_ids)
    if length >= len(trajectory.token_ids) or trajectory.loss_mask[:length].any():
        return False
    return np.array_equal(previous.token_ids, trajectory.token_ids[:length])
