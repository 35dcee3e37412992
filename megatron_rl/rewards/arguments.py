"""This module builds a reward function's arguments. Its parameters' names tell our convention from verl's and TRL's."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from megatron_rl.chat.replies import split_reply
from megatron_rl.records import MEDIA_KINDS, Message, Reply, Task, Trajectory, media_parts
from megatron_rl.utils.clock import Stopwatch

ROW_COLUMNS = "row_columns"
"""The parameter that gets all of a row's columns as a dict."""


@dataclass(frozen=True)
class RewardContext:
    """The moment in a run at which a group is scored."""

    step: int = 0
    """The step that will train on the group. In an evaluation, the number of finished steps."""
    is_eval: bool = False
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    """Runs while any reward is running, and gives the metric `time_reward`."""


class Convention:
    """Maps a task and its trajectories to the keyword arguments of a user's reward function.

    `fixed` holds the arguments that are the same in every call: the function's options and services.
    """

    def __init__(self, function: Callable[..., Any], fixed: dict[str, Any]) -> None:
        self._fixed = fixed
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._names = [parameter.name for parameter in named]
        self._required = [parameter.name for parameter in named if parameter.default is parameter.empty]
        self._takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self.is_trl = "completions" in self._names
        self._is_verl = "solution_str" in self._names
        self.scores_group = self.is_trl or "responses" in self._names or "final_answers" in self._names

    def missing(self, task: Task) -> list[str]:
        """Return the required parameters that `task` has no value for."""
        offered = self.offered(task, [], RewardContext())
        return [name for name in self._required if name not in offered]

    def ambiguous(self, task: Task) -> list[str]:
        """Return the parameters that could mean either a column of `task` or a value of the run's.

        A guess would be costly. If `final_answer` were the row's own, every reply would be right.
        """
        # In verl and TRL such a name can only be a column.
        if ROW_COLUMNS in self._names or self.is_trl or self._is_verl:
            return []
        columns = self._columns(task)
        requested = self._on_request([], RewardContext())
        return [name for name in requested if name in columns and name not in self._fixed]

    def calls(self, task: Task, trajectories: list[Trajectory], context: RewardContext) -> list[dict[str, Any]]:
        """Return the keyword arguments of each call: one call for the group, or one for each trajectory."""
        batches = [trajectories] if self.scores_group else [[trajectory] for trajectory in trajectories]
        calls = []
        for batch in batches:
            arguments = self.offered(task, batch, context)
            if not self._takes_kwargs:
                arguments = {name: value for name, value in arguments.items() if name in self._names}
            calls.append(arguments)
        return calls

    def offered(self, task: Task, trajectories: list[Trajectory], context: RewardContext) -> dict[str, Any]:
        """Return every argument that one call on `trajectories` could take."""
        requested = self._on_request(trajectories, context)
        always = self._always(task, trajectories)
        if ROW_COLUMNS in self._names:
            return always | requested | {ROW_COLUMNS: dict(task.columns)} | self._fixed
        return requested | always | self._fixed

    def _on_request(self, trajectories: list[Trajectory], context: RewardContext) -> dict[str, Any]:
        """Return the arguments that a function gets only by naming them, and never through `**kwargs`."""
        replies = [reply_of(trajectory) for trajectory in trajectories]
        values: dict[str, Any] = {"step": context.step, "is_eval": context.is_eval}
        if self.scores_group:
            values["final_answers"] = [reply.answer for reply in replies]
            values["reasonings"] = [reply.reasoning for reply in replies]
            values["truncated"] = [trajectory.truncated for trajectory in trajectories]
        elif trajectories:
            values["final_answer"] = replies[0].answer
            values["reasoning"] = replies[0].reasoning
            values["truncated"] = trajectories[0].truncated
        else:
            values |= dict.fromkeys(("final_answer", "reasoning", "truncated"))
        return {name: value for name, value in values.items() if name in self._names}

    def _columns(self, task: Task) -> dict[str, Any]:
        """Return the row's columns. A parameter such as `level` also finds the column `Level`."""
        columns = dict(task.columns)
        lowercased = {name.lower(): value for name, value in columns.items() if name.lower() in self._names}
        return lowercased | columns

    def _always(self, task: Task, trajectories: list[Trajectory]) -> dict[str, Any]:
        """Return the arguments that `**kwargs` gets too: the columns, the prompt, the answer and the responses."""
        columns = self._columns(task)
        answer = {} if task.answer is None else {"answer": task.answer}
        if self.is_trl:
            return _trl_arguments(task, answer | columns, trajectories)

        columns.pop("answer", None)
        values = columns | answer | {"prompt": task.prompt}
        responses = [trajectory.response for trajectory in trajectories]
        conversations = [trajectory.conversation for trajectory in trajectories]
        if self.scores_group:
            if "conversations" in self._names:
                values["conversations"] = conversations
            return values | {"responses": responses}

        response = responses[0] if responses else ""
        conversation = conversations[0] if conversations else []
        if "conversation" in self._names:
            values["conversation"] = conversation
        if self._is_verl:
            return values | _verl_arguments(task, conversation) | {"solution_str": response}
        return values | {"response": response}


class BuiltinConvention(Convention):
    """The arguments of a built-in reward. Its `response` is the reply's answer alone, and it gets no columns."""

    def _always(self, task: Task, trajectories: list[Trajectory]) -> dict[str, Any]:
        answers = [reply_of(trajectory).answer for trajectory in trajectories]
        conversations = [trajectory.conversation for trajectory in trajectories]
        values = {
            "response": answers[0] if answers else "",
            "conversation": conversations[0] if conversations else [],
            "responses": answers,
            "conversations": conversations,
            "task": task,
        }
        if task.answer is not None:
            values["answer"] = task.answer
        return values


def reply_of(trajectory: Trajectory) -> Reply:
    """Return the trajectory's last reply, split into its reasoning and its answer."""
    return trajectory.reply or split_reply(trajectory.response)


def _verl_arguments(task: Task, conversation: list[Message]) -> dict[str, Any]:
    """Return the arguments of a verl reward. Its `ground_truth` may be a list or a dict, and is passed as it is."""
    extra_info = task.columns.get("extra_info") or {}
    if isinstance(extra_info, dict):
        # verl adds these two, and ReTool's reward reads the first. The prompt counts as one turn.
        turns = 1 + max(1, len(conversation) - len(task.messages))
        extra_info = {"num_turns": turns, "rollout_reward_scores": {}} | extra_info
    values = {"data_source": task.columns.get("data_source", ""), "extra_info": extra_info}

    reward_model = task.columns.get("reward_model")
    ground_truth = reward_model.get("ground_truth", task.answer) if isinstance(reward_model, dict) else task.answer
    if ground_truth is not None:
        values["ground_truth"] = ground_truth
    return values


def _trl_arguments(task: Task, columns: dict[str, Any], trajectories: list[Trajectory]) -> dict[str, Any]:
    """Return the arguments of a TRL reward. Each is a list with one item per trajectory.

    Prompts and completions are conversations if the row holds one, and otherwise text.
    """
    count = len(trajectories)
    values = {name: [value] * count for name, value in columns.items() if name != "prompt"}
    if any(map(_is_conversation, columns.values())):
        values["prompts"] = [[_without_pixels(message) for message in task.messages]] * count
        values["completions"] = [[{"role": "assistant", "content": each.response}] for each in trajectories]
    else:
        values["prompts"] = [task.prompt] * count
        values["completions"] = [trajectory.response for trajectory in trajectories]
    values["completion_ids"] = [trajectory.token_ids[trajectory.loss_mask].tolist() for trajectory in trajectories]
    return values


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and "role" in item for item in value)


def _without_pixels(message: Message) -> Message:
    """Return `message` with only a mark in place of each image or video, as in TRL's prompts."""
    if not media_parts([message]):
        return message
    parts = [{"type": part["type"]} if part.get("type") in MEDIA_KINDS else part for part in message["content"]]
    return message | {"content": parts}
