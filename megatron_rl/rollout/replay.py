"""`rollout.engine=replay` trains on JSON lines such as those that a run writes to `rollouts/`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt, ValidationError

from megatron_rl.chat.turns import AGENT_NAME_RULE, is_agent_name
from megatron_rl.data.readers import read_table
from megatron_rl.records import CRASH_NOTE, DEFAULT_AGENT, Group, TeacherPrompt, TrainedTurn, Trajectory
from megatron_rl.rewards.scores import MAX_REWARD
from megatron_rl.rollout.candidate_fields import CandidateFields, read_candidates
from megatron_rl.rollout.image_files import ImageLine, ImageReader
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint


def _not_too_large(reward: float) -> float:
    if abs(reward) > MAX_REWARD:
        raise ValueError(f"rewards must lie within ±{MAX_REWARD:g}, and this one is {reward:g}")
    return reward


def _agent_name(name: str) -> str:
    if not is_agent_name(name):
        raise ValueError(f"an agent needs {AGENT_NAME_RULE}")
    return name


Reward = Annotated[FiniteFloat, AfterValidator(_not_too_large)]
Count = Annotated[int, Field(ge=0, lt=2**31)]


class _TurnLine(BaseModel):
    """An entry of a line's `trained_turns`."""

    number: Count
    tokens: NonNegativeInt
    reward: Reward = 0.0


class _TeacherPromptLine(BaseModel):
    """A line's `teacher_prompt`."""

    token_ids: Annotated[list[NonNegativeInt], Field(min_length=1)]
    replaces: PositiveInt
    image_starts: list[NonNegativeInt] = []


class Line(CandidateFields, BaseModel):
    """One line of a recording. docs/rollouts.md describes the fields."""

    group: str | int
    token_ids: Annotated[list[NonNegativeInt], Field(min_length=1)]
    loss_mask: list[Literal[0, 1] | bool]
    reward: Reward | None
    logprobs: list[float | None] | None = None
    reward_parts: dict[str, Reward] = {}
    notes: Any = None
    set: str = ""
    row: str = ""
    answer: Annotated[str | None, Field(coerce_numbers_to_str=True)] = None
    step: PositiveInt | None = None
    truncated: bool = False
    prompt: str = ""
    response: str = ""
    episode_step: NonNegativeInt = 0
    observed_tokens: NonNegativeInt = 0
    turns: Count = 1
    tool_call_count: Count = 0
    tool_error_count: Count = 0
    share: Annotated[float, Field(gt=0, le=1)] = 1.0
    images: list[ImageLine] = []
    trained_turns: list[_TurnLine] = []
    agent: Annotated[str, AfterValidator(_agent_name)] = DEFAULT_AGENT
    trained: bool = True
    teacher_prompt: _TeacherPromptLine | None = None
    earlier_tokens: NonNegativeInt = 0
    """The number of tokens of the previous line that come first. They carry no loss here."""


class Replay:
    """A recording, which is read and checked in full when it is opened. `source` is the model that trains on it."""

    def __init__(self, path: Path, source: HFCheckpoint) -> None:
        self._path = path
        images = ImageReader(source)
        image_folder = path if path.is_dir() else path.parent
        by_step: dict[int | None, dict[str, Group]] = {}
        self.has_logprobs = True
        """Whether every line has the engine's log-probs."""
        self.has_teacher_prompts = False
        """Whether any line has a teacher's prompt."""
        for origin, line in _lines(path):
            name = str(line.group)
            groups = by_step.setdefault(line.step, {})
            group = groups.setdefault(name, Group(name, [], line.set, line.row, line.answer))
            previous = _previous_in_episode(origin, line, group)
            if line.earlier_tokens:
                line = _with_earlier_tokens(origin, line, previous)
            trajectory = _trajectory(origin, line, source.architecture.vocab)
            trajectory.candidates = read_candidates(origin, line, trajectory, source.architecture.vocab)
            images.attach(trajectory, line.images, origin, image_folder)
            if line.teacher_prompt:
                vocab = source.architecture.vocab
                trajectory.teacher_prompt = _teacher_prompt(origin, line.teacher_prompt, trajectory, vocab)
                self.has_teacher_prompts = True
            group.trajectories.append(trajectory)
            if trajectory.logprobs is None:
                self.has_logprobs = False
            if None in by_step and len(by_step) > 1:
                raise UserError(f"{origin}: some lines have a `step` and some have none. Give it to all or to none.")
        if not by_step:
            raise UserError(f"rollout.replay_path: {path} holds no trajectories.")
        self._steps = {step: list(groups.values()) for step, groups in by_step.items()}
        self.has_images = images.has_images
        self.last_step = max(filter(None, by_step), default=None)
        """None if the lines have no `step`. Every step then trains on all of them."""

    def groups(self, step: int) -> list[Group]:
        groups = self._steps.get(None) or self._steps.get(step)
        if groups is None:
            raise UserError(f"{self._path} has no lines for step {step}. Add them, or lower train.steps.")
        return groups


def _lines(path: Path) -> Iterator[tuple[str, Line]]:
    """Yield each line of a file or of a folder's files, with its origin for messages."""
    if not path.exists():
        raise UserError(f"rollout.replay_path: no such file or folder: {path.absolute()}. Correct the path.")
    files = sorted(path.glob("*.jsonl")) if path.is_dir() else [path]
    for file in files:
        table = read_table(file, prompt_key="token_ids")
        for index in range(len(table)):
            try:
                yield table.origin(index), Line.model_validate(table.row(index))
            except ValidationError as error:
                detail = error.errors()[0]
                raise UserError(f"{table.origin(index)}: `{detail['loc'][0]}`: {detail['msg']}.") from None


def _previous_in_episode(origin: str, line: Line, group: Group) -> Trajectory | None:
    """Return the trajectory that `line` follows in its episode, or None if it starts one."""
    if line.episode_step == 0:
        return None
    if not group.trajectories or group.trajectories[-1].episode_step != line.episode_step - 1:
        raise UserError(
            f"{origin} has episode_step {line.episode_step}, but its group's line before it does not have "
            f"{line.episode_step - 1}. Write an episode's lines in order, from 0."
        )
    return group.trajectories[-1]


def _with_earlier_tokens(origin: str, line: Line, previous: Trajectory | None) -> Line:
    """Return `line` with the tokens that it takes from `previous` put in front."""
    count = line.earlier_tokens
    if previous is None or count > len(previous.token_ids):
        raise UserError(f"{origin} has more `earlier_tokens` than its episode's line before it holds. Restore that.")
    changes = {
        "token_ids": previous.token_ids[:count].tolist() + line.token_ids,
        "loss_mask": [0] * count + line.loss_mask,
        "logprobs": [0.0] * count + line.logprobs if line.logprobs else line.logprobs,
    }
    return line.model_copy(update=changes)


def _teacher_prompt(origin: str, line: _TeacherPromptLine, trajectory: Trajectory, vocab: int) -> TeacherPrompt:
    """Check a line's `teacher_prompt` against its trajectory, and return it."""
    if max(line.token_ids) >= vocab:
        raise UserError(f"{origin}: `teacher_prompt` has a token that the model's vocabulary of {vocab} lacks.")
    if line.replaces > trajectory.tokens or trajectory.loss_mask[: line.replaces].any():
        raise UserError(f"{origin}: `teacher_prompt` may replace only tokens before the first trained one.")
    images = [image for image in trajectory.images if image.start < line.replaces]
    # Each image must begin after the one before it has ended, and the last must end within the prompt.
    stops = [start + image.rows * image.columns for start, image in zip(line.image_starts, images, strict=False)]
    overlaps = any(
        stop > start for stop, start in zip(stops, [*line.image_starts[1:], len(line.token_ids)], strict=False)
    )
    if len(images) != len(line.image_starts) or overlaps or any(image.stop > line.replaces for image in images):
        raise UserError(
            f"{origin}: `teacher_prompt` needs `image_starts` that place each image of the replaced tokens."
        )
    token_ids = np.array(line.token_ids, dtype=np.int32)
    return TeacherPrompt(token_ids=token_ids, replaces=line.replaces, image_starts=tuple(line.image_starts))


def _trajectory(origin: str, line: Line, vocab: int) -> Trajectory:
    """Check a line's arrays, and return its trajectory without images."""
    for name, values in (("loss_mask", line.loss_mask), ("logprobs", line.logprobs)):
        if values is not None and len(values) != len(line.token_ids):
            raise UserError(f"{origin} has {len(line.token_ids)} token_ids and {len(values)} in `{name}`. Align them.")
    if max(line.token_ids) >= vocab:
        raise UserError(f"{origin} has the token {max(line.token_ids)}, but the model's vocabulary has {vocab}.")
    if line.loss_mask[0]:
        raise UserError(f"{origin}: loss_mask starts with 1, but nothing predicts the first token. Make it 0.")
    if not line.trained and any(line.loss_mask):
        raise UserError(f"{origin} has `trained: false`, but its loss_mask marks tokens. Remove one of the two.")
    turn_tokens = sum(turn.tokens for turn in line.trained_turns)
    if line.trained_turns and turn_tokens != sum(line.loss_mask):
        raise UserError(
            f"{origin}: `trained_turns` has {turn_tokens} tokens, and loss_mask marks {sum(line.loss_mask)}. Align "
            "them, or remove `trained_turns`."
        )

    loss_mask = np.array(line.loss_mask, dtype=bool)
    logprobs = None
    if line.logprobs is not None:
        logprobs = np.where(loss_mask, np.array(line.logprobs, dtype=np.float32), np.float32(0))
        if not np.isfinite(logprobs).all():
            raise UserError(f"{origin}: `logprobs` needs a finite number wherever loss_mask is 1.")
    # Of the notes, only that of a crash has an effect on training.
    notes = {}
    if isinstance(line.notes, dict) and CRASH_NOTE in line.notes:
        notes[CRASH_NOTE] = str(line.notes[CRASH_NOTE])
    return Trajectory(
        token_ids=np.array(line.token_ids, dtype=np.int32),
        loss_mask=loss_mask,
        logprobs=logprobs,
        reward=line.reward or 0.0,
        scored=line.reward is not None,
        reward_parts=dict(line.reward_parts),
        truncated=line.truncated,
        prompt=line.prompt,
        response=line.response,
        episode_step=line.episode_step,
        observed_tokens=line.observed_tokens,
        turns=line.turns,
        tool_calls=line.tool_call_count,
        tool_errors=line.tool_error_count,
        share=line.share,
        notes=notes,
        trained_turns=tuple(TrainedTurn(turn.number, turn.tokens, turn.reward) for turn in line.trained_turns),
        agent=line.agent,
        trained=line.trained,
    )
