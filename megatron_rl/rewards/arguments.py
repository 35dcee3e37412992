"""This module builds a reward function's arguments. Its parameters' names tell our convention from verl's and TRL's."""

import inspect
from collections.abc import Callable
from typing import Any

from megatron_rl.records import Message, Task, Trajectory, image_parts


class Convention:
    def __init__(self, function: Callable[..., Any], services: dict[str, Any]) -> None:
        self._services = services
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._names = [p.name for p in named]
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.is_trl = "completions" in self._names
        self.scores_group = self.is_trl or "responses" in self._names

    def missing(self, task: Task) -> list[str]:
        """The required parameters that the task has no value for."""
        offered = self.offered(task, [])
        return [name for name in self._required if name not in offered]

    def calls(self, task: Task, trajectories: list[Trajectory]) -> list[dict[str, Any]]:
        """The keyword arguments of each call: one for the group, or one for each trajectory."""
        batches = [trajectories] if self.scores_group else [[trajectory] for trajectory in trajectories]
        return [
            {name: value for name, value in self.offered(task, batch).items() if self._takes_all or name in self._names}
            for batch in batches
        ]

    def offered(self, task: Task, trajectories: list[Trajectory]) -> dict[str, Any]:
        responses = [trajectory.response for trajectory in trajectories]
        columns = dict(task.columns)
        columns |= {key.lower(): value for key, value in columns.items() if key.lower() in self._names} | columns
        answer = {} if task.answer is None else {"answer": task.answer}
        if self.is_trl:
            return _trl_arguments(task, answer | columns, trajectories) | self._services
        columns.pop("answer", None)
        values = columns | answer | {"prompt": task.prompt, **self._services}
        conversations = [trajectory.conversation for trajectory in trajectories]
        if self.scores_group:
            values |= {"conversations": conversations} if "conversations" in self._names else {}
            return values | {"responses": responses}
        if "conversation" in self._names:
            values["conversation"] = conversations[0] if conversations else []
        if "solution_str" in self._names:
            return (
                values
                | _verl_arguments(task, conversations[0] if conversations else [])
                | {"solution_str": "".join(responses)}
            )
        return values | {"response": "".join(responses)}


def _verl_arguments(task: Task, conversation: list[Message]) -> dict[str, Any]:
    """The arguments of a verl reward. Its `ground_truth` may be a list or a dict, so it is passed as it was read."""
    model = task.columns.get("reward_model")
    truth = model.get("ground_truth", task.answer) if isinstance(model, dict) else task.answer
    extra = task.columns.get("extra_info") or {}
    if isinstance(extra, dict):
        # verl adds these two, and ReTool's reward reads the first. The prompt is one turn.
        turns = 1 + max(1, len(conversation) - len(task.messages))
        extra = {"num_turns": turns, "rollout_reward_scores": {}} | extra
    values = {"data_source": task.columns.get("data_source", ""), "extra_info": extra}
    return values if truth is None else values | {"ground_truth": truth}


def _trl_arguments(task: Task, columns: dict[str, Any], trajectories: list[Trajectory]) -> dict[str, Any]:
    """The arguments of a TRL reward. Prompts and completions are conversations if the row's prompt is, else text."""
    chat = any(
        isinstance(value, list) and any(isinstance(item, dict) and "role" in item for item in value)
        for value in columns.values()
    )
    return {name: [value] * len(trajectories) for name, value in columns.items() if name != "prompt"} | {
        "prompts": [_without_pixels(task.messages) if chat else task.prompt] * len(trajectories),
        "completions": [[{"role": "assistant", "content": t.response}] if chat else t.response for t in trajectories],
        "completion_ids": [t.token_ids[t.loss_mask].tolist() for t in trajectories],
    }


def _without_pixels(messages: list[Message]) -> list[Message]:
    """The messages with only a mark where each image goes, as in TRL's prompts."""
    return [
        m | {"content": [{"type": "image"} if part.get("type") == "image" else part for part in m["content"]]}
        if image_parts([m])
        else m
        for m in messages
    ]
