"""Read the first groups of a file of trajectories, and turn each episode into one conversation."""

import json
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from megatron_rl.monitor.report.files import RunFiles
from megatron_rl.records import DEFAULT_AGENT, EpisodeResult, Group, Message, Reply, Trajectory


class _ImageReference(BaseModel):
    file: str | list[str]
    """A list is a pair of a video's frames."""


class _TrajectoryRow(BaseModel):
    """The fields of a line of rollouts/step_N.jsonl that the report reads. The token ids are not among them."""

    group: str | int
    reward: FiniteFloat | None
    reward_parts: dict[str, FiniteFloat] = {}
    truncated: bool = False
    prompt: str = ""
    response: str = ""
    loss_mask: list[bool] = []
    episode_step: int = 0
    conversation: list[Message] = []
    images: list[_ImageReference] = []
    earlier_messages: int = 0
    """How many messages of the previous line's conversation precede `conversation`. They are stored only once."""
    tokens: Annotated[int, Field(ge=0, le=1 << 24)] = 0
    """The number of sampled tokens, for a line that has no `loss_mask`."""
    row: str = ""
    set: str = ""
    answer: str | None = None
    advantage: FiniteFloat | None = None
    notes: dict[str, str] = {}
    unfinished_reasoning: bool = False
    printed: bool = False
    agent: str = DEFAULT_AGENT
    trained: bool = True


@dataclass
class RecordedTrajectory(Trajectory):
    """A trajectory that was read from a file, with the fields that only the file has."""

    advantage: float | None = None
    printed: bool = False
    """Whether `response` is what an agent printed, and not the last reply."""


class Part(NamedTuple):
    """A part of a message's content."""

    kind: Literal["text", "image", "video"]
    value: str
    """The text, or the image's file."""
    frames: tuple[str, ...] = ()
    """The files of a video's frames."""


@dataclass(frozen=True, kw_only=True)
class EpisodeMessage:
    """A message of an episode's conversation."""

    role: str
    """A chat role, `restart` to mark the start of a new context, `printed` for an agent program's output, or `agent`
    for the heading above an agent's messages."""
    parts: list[Part]
    reward: float | None = None
    """The reward of the sequence that ends with this message, if the episode has several sequences."""


def read_groups(
    run: RunFiles, name: str, max_groups: int, *, only: Container[str] | None = None
) -> tuple[list[Group], bool]:
    """Return the first groups of a file, and whether it has more. With `only`, groups of other names are skipped.

    The file may hold gigabytes, so the rest is not read. Its order is random, so the first groups are a fair sample.
    """
    groups: dict[str, Group] = {}
    for values in run.read_jsonl(name):
        try:
            row = _TrajectoryRow.model_validate(values)
        except ValidationError:
            run.note_omission(f"{name} has a line that is not a trajectory, which is left out.")
            continue
        group_name = str(row.group)
        if only is not None and group_name not in only:
            continue
        if group_name not in groups:
            if len(groups) == max_groups:
                return list(groups.values()), True
            groups[group_name] = Group(group_name, [], data_set=row.set, origin=row.row, answer=row.answer)
        trajectories = groups[group_name].trajectories
        previous = trajectories[-1] if trajectories else None
        trajectories.append(_to_trajectory(row, previous))
    return list(groups.values()), False


def episode_messages(episode: EpisodeResult) -> tuple[list[EpisodeMessage], list[EpisodeMessage]]:
    """Return an episode's prompt, and its other messages.

    Named agents have no prompt in common. Each gets a heading, which its own conversation follows.
    """
    if not episode.has_named_agents:
        return _joined_messages(episode.steps)
    messages = []
    for agent, trained in sorted({(step.agent, step.trained) for step in episode.steps}):
        sequences = [step for step in episode.steps if (step.agent, step.trained) == (agent, trained)]
        title = agent if trained else f"{agent} (not trained)"
        reward = EpisodeResult(sequences).reward if trained and episode.scored else None
        prompt, rest = _joined_messages(sequences)
        messages += [EpisodeMessage(role="agent", parts=[Part("text", title)], reward=reward), *prompt, *rest]
    return [], messages


def _joined_messages(sequences: list[Trajectory]) -> tuple[list[EpisodeMessage], list[EpisodeMessage]]:
    """Join sequences into one conversation. Return its messages before the first reply, and the rest.

    A sequence that continues the previous one adds only its new messages.
    """
    messages: list[EpisodeMessage] = []
    for index, sequence in enumerate(sequences):
        current = [
            EpisodeMessage(role=str(message.get("role")), parts=_parts(message)) for message in sequence.conversation
        ]
        num_shown = _num_repeated_messages(sequences[index - 1], sequence) if index > 0 else 0
        if num_shown is None:
            messages += [EpisodeMessage(role="restart", parts=[]), *current]
        elif index == 1:
            # A first sequence of one turn is stored without its system message. Take the prompt from this one instead,
            # and keep the first reply, which carries its reward.
            first_reply = messages[-1]
            messages = [*current[: num_shown - 1], first_reply, *current[num_shown:]]
        else:
            messages += current[num_shown:]
        if len(sequences) > 1 and sequence.trained:
            messages[-1] = replace(messages[-1], reward=sequence.reward)

    last_sequence = sequences[-1]
    if isinstance(last_sequence, RecordedTrajectory) and last_sequence.printed:
        messages.append(EpisodeMessage(role="printed", parts=[Part("text", last_sequence.response)]))
    roles = [message.role for message in messages]
    prompt_length = roles.index("assistant") if "assistant" in roles else len(messages)
    return messages[:prompt_length], messages[prompt_length:]


def _to_trajectory(row: _TrajectoryRow, previous: Trajectory | None) -> RecordedTrajectory:
    """Convert a line. `previous` is the line before it in its group."""
    messages = row.conversation
    if previous and row.earlier_messages:
        messages = previous.conversation[: row.earlier_messages] + messages
    if not messages:
        messages = [{"role": "user", "content": row.prompt}, {"role": "assistant", "content": row.response}]
    loss_mask = np.array(row.loss_mask, dtype=bool) if row.loss_mask else np.ones(row.tokens, dtype=bool)
    return RecordedTrajectory(
        token_ids=np.zeros(0, np.int32),
        loss_mask=loss_mask,
        reward=row.reward or 0.0,
        scored=row.reward is not None,
        reward_parts=row.reward_parts,
        truncated=row.truncated,
        prompt=row.prompt,
        response=row.response,
        notes=row.notes,
        # A group's first line starts an episode, even if the line before it was damaged.
        episode_step=row.episode_step if previous else 0,
        conversation=_with_prompt_images(messages, [image.file for image in row.images]),
        reply=Reply(finished=not row.unfinished_reasoning),
        advantage=row.advantage,
        printed=row.printed,
        agent=row.agent,
        trained=row.trained,
    )


def _with_prompt_images(messages: list[Message], image_files: list[str | list[str]]) -> list[Message]:
    """Return the messages, with the images that none of them mentions at the start of the first user message."""
    parts = [part for message in messages for part in _parts(message) if part.kind != "text"]
    mentioned = {file for part in parts for file in (part.value, *part.frames)}
    images: list[dict[str, Any]] = [
        {"type": "image", "file": file} for file in image_files if isinstance(file, str) and file not in mentioned
    ]
    pairs = [files for files in image_files if isinstance(files, list) and mentioned.isdisjoint(files)]
    if pairs:
        images.append({"type": "video", "video": [file for files in pairs for file in files]})
    if not images:
        return messages
    roles = [message.get("role") for message in messages]
    index = roles.index("user") if "user" in roles else 0
    with_images = messages[index] | {"content": [*images, *_content_items(messages[index])]}
    return [*messages[:index], with_images, *messages[index + 1 :]]


def _num_repeated_messages(previous: Trajectory, sequence: Trajectory) -> int | None:
    """Return how many of a sequence's messages the previous sequence has shown, or None if it starts a new context."""
    earlier = previous.conversation
    current = sequence.conversation
    if current[: len(earlier)] == earlier:
        return len(earlier)
    # A sequence of one turn is stored as a bare prompt and a reply, so only its reply can be looked for.
    is_single_turn = len(earlier) == 2
    if is_single_turn and earlier[-1] in current[:-1]:
        return current.index(earlier[-1]) + 1
    return None


def _content_items(message: Message) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else [content]


def _parts(message: Message) -> list[Part]:
    parts = [_to_part(item) for item in _content_items(message) if item is not None]
    if message.get("tool_calls"):
        parts.append(_to_part(message["tool_calls"]))
    return parts


def _to_part(item: Any) -> Part:
    """Convert an item of a message's content. What is neither text nor media is shown as JSON."""
    if isinstance(item, dict):
        if item.get("type") == "image":
            return Part("image", str(item.get("file")))
        if item.get("type") == "video" and isinstance(item.get("video"), list) and item["video"]:
            return Part("video", "", frames=tuple(map(str, item["video"])))
        item = item.get("text", item)
    if isinstance(item, str):
        return Part("text", item)
    return Part("text", json.dumps(item, ensure_ascii=False))
