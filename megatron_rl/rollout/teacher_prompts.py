"""`teacher.prompt` names a user's function that gives the teacher a richer prompt than the policy had.

It is called once a group has been scored, on the rank that sampled it. Its tokens then travel with each trajectory.
"""

import copy
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from megatron_rl.algorithms.advantages import Providers
from megatron_rl.algorithms.functions import Function
from megatron_rl.chat.renderer import Renderer
from megatron_rl.monitor import correctness
from megatron_rl.records import (
    CRASH_NOTE,
    LIMIT_NOTE,
    MEDIA_KINDS,
    EpisodeResult,
    Group,
    Message,
    TeacherPrompt,
    Trajectory,
    media_parts,
)
from megatron_rl.rollout.collector import Prompt
from megatron_rl.utils.warn_once import WarnOnce
from model_bridges.errors import UserError

INPUTS = ("task", "successes", "response", "reward", "feedback")
"""The parameters that the function may have."""
ROLES = ("system", "user", "assistant", "tool")
logger = logging.getLogger(__name__)


def prompt_function(spec: str, options: Mapping[str, Any]) -> Function:
    """Import the function that `teacher.prompt` names, and check its parameters."""
    return Function(spec, "teacher's prompt", {}, INPUTS, options)


class TeacherPrompts:
    """Calls one function for scored groups, and tokenizes what it returns. `max_positions` is the model's context."""

    def __init__(self, function: Function, renderer: Renderer, max_positions: int) -> None:
        self._function = function
        self._renderer = renderer
        self._max_positions = max_positions
        self._reads_only_task = set(function.inputs) <= {"task"}
        self._reads_episode = not set(function.inputs) <= {"task", "successes"}
        self._warn_once = WarnOnce(logger)

    def try_out(self, prompt: Prompt) -> None:
        """Call the function on one row, if it needs no more, so that a mistake shows before a model loads."""
        if self._reads_only_task:
            self._build(prompt, prompt.group(0, []), EpisodeResult([]))

    def attach(self, prompt: Prompt, trajectories: list[Trajectory]) -> None:
        """Set `teacher_prompt` in the scored trajectories of one group."""
        group = prompt.group(0, trajectories)
        episodes = [each for each in group.attempts if any(step.sampled_tokens for step in each.steps)]
        teacher_prompt = None
        for episode in episodes:
            if self._reads_episode or episode is episodes[0]:
                teacher_prompt = self._build(prompt, group, episode)
            if teacher_prompt:
                self._give(teacher_prompt, episode, prompt)

    def _give(self, teacher_prompt: TeacherPrompt, episode: EpisodeResult, prompt: Prompt) -> None:
        """Give the teacher's prompt to the episode's sequences that begin with the task's."""
        origin = prompt.task.origin
        length = len(prompt.tokens)
        trained = [step for step in episode.steps if step.trained]
        sequences = [step for step in trained if np.array_equal(step.token_ids[:length], prompt.tokens)]
        if not sequences:
            raise UserError(
                f"teacher.prompt replaces a task's prompt, and no sequence of an episode on {origin} begins with that. "
                "Use an environment that first replies to the task's own messages and tools, or remove teacher.prompt."
            )
        if len(sequences) < len(trained):
            self._warn_once(
                "Some of an episode's sequences do not begin with the task's prompt. The teacher reads those as they "
                "are, without teacher.prompt."
            )
        for sequence in sequences:
            total = len(teacher_prompt.token_ids) + sequence.tokens - length
            if total > self._max_positions:
                raise UserError(
                    f"{self._function.title} and a response to {origin} have {total:,} tokens together, and the model "
                    f"has {self._max_positions:,} positions. Shorten that prompt, or lower rollout.max_new_tokens."
                )
            sequence.teacher_prompt = teacher_prompt

    def _build(self, prompt: Prompt, group: Group, episode: EpisodeResult) -> TeacherPrompt | None:
        """Call the function for one episode, and tokenize its messages. It may return None for the policy's prompt."""
        task = prompt.task
        providers: Providers = {
            # The function may change its copy of the messages in place.
            "task": lambda: replace(task, messages=copy.deepcopy(task.messages)),
            "successes": functools.partial(self._successes, group),
            "response": lambda: episode.steps[-1].response,
            "reward": lambda: episode.reward if episode.scored else None,
            "feedback": lambda: _feedback(episode),
        }
        messages = self._function(providers)
        if messages is None:
            return None
        title = self._function.title
        if not _is_prompt(messages):
            raise UserError(
                f"{title} returned {messages!r:.80} for {task.origin}. Return None, or a list of messages with `role` "
                "and `content`, of which the last is not the assistant's."
            )
        if _media_ids(messages) != _media_ids(task.messages):
            raise UserError(f"{title} changed the images or videos of {task.origin}. Keep them, in their order.")
        hinted = replace(task, origin=f"the teacher's prompt for {task.origin}", messages=list(messages))
        tokens = self._renderer.prompt(hinted, prompt.data_set.environment.tools.schemas)
        return TeacherPrompt(
            token_ids=np.array(tokens, dtype=np.int32),
            replaces=len(prompt.tokens),
            image_starts=tuple(image.start for image in self._renderer.images(tokens, messages)),
        )

    def _successes(self, group: Group) -> list[str]:
        """Return the last reply of each correct episode."""
        judge = correctness.by_data_set([group])[group.data_set]
        if judge is None:
            raise UserError(
                f"{self._function.title} asks for `successes`, and the rewards of {group.origin} do not say which "
                f"responses are correct. {correctness.ACCURACY_HELP}"
            )
        return [episode.steps[-1].response for episode in group.attempts if judge.score(episode) == 1]


def _feedback(episode: EpisodeResult) -> dict[str, str]:
    """Return the episode's notes, without those that the run itself has made about a limit or a crash."""
    return {name: text for name, text in episode.steps[-1].notes.items() if name not in (LIMIT_NOTE, CRASH_NOTE)}


def _is_prompt(messages: Any) -> bool:
    if not isinstance(messages, list | tuple) or not messages or not all(map(_is_message, messages)):
        return False
    return bool(messages[-1]["role"] != "assistant")


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        return False
    content = message.get("content")
    if not isinstance(content, list):
        return isinstance(content, str)
    return all(isinstance(part, dict) and (part.get("type") in MEDIA_KINDS or _is_text(part)) for part in content)


def _is_text(part: Mapping[str, Any]) -> bool:
    return part.get("type") == "text" and isinstance(part.get("text"), str)


def _media_ids(messages: Sequence[Message]) -> list[int]:
    """Return the `id` of each image and video. Copies of a task's messages share those."""
    return [id(part.get(part["type"])) for part in media_parts(messages)]
