"""Read the lines of a run's `evals/` and `rollouts/` files as conversations for SFT.

A run writes one line per training sequence, so an episode may have several consecutive lines, numbered by
`episode_step`. A line may leave out the messages that the lines before it hold; `earlier_messages` counts those.
"""

from typing import Any

from megatron_rl.data.rows import Row, RowError
from megatron_rl.data.table import Table
from megatron_rl.records import Message


def is_recorded(row: Row) -> bool:
    """Return whether a run wrote this row."""
    return {"step", "group", "reward_parts", "response"} <= row.keys()


def as_conversation_row(table: Table, index: int) -> Row:
    """Return a recorded line as a row with the whole conversation in `messages`.

    If several lines of an episode start with the same replies, those carry a loss only in the first of the lines.
    """
    line = table.without_arrow_nulls(table.row(index))
    if line.get("trained") is False:
        raise RowError("has only replies that are not to be trained (`trained: false`). Remove such rows.")
    if line.get("unfinished_reasoning"):
        raise RowError("has a reply whose reasoning never ends (`unfinished_reasoning`). Remove such rows.")
    messages = _whole_conversation(table, index)
    if _line_before(table, index) is not None:
        _mask_repeated_replies(messages, previous=_whole_conversation(table, index - 1))
    if line.get("truncated") and messages[-1].get("content"):
        messages[-1] = messages[-1] | {"truncated": True}
    return {"messages": messages}


def _mask_repeated_replies(messages: list[Message], *, previous: list[Message]) -> None:
    """Remove the loss, in place, from the replies in the prefix that `messages` shares with the previous line.

    System messages are not compared, and the last message always keeps its loss.
    """
    previous_turns = [message for message in previous if message.get("role") != "system"]
    positions = [position for position, message in enumerate(messages[:-1]) if message.get("role") != "system"]
    for position, repeated in zip(positions, previous_turns, strict=False):
        if messages[position] != repeated:
            break
        if repeated.get("role") == "assistant":
            messages[position] = repeated | {"loss": False}


def _whole_conversation(table: Table, index: int) -> list[Message]:
    """Return a line's messages, preceded by those that it leaves out because earlier lines hold them."""
    line = table.without_arrow_nulls(table.row(index))
    messages = _line_messages(line)
    while line.get("earlier_messages"):
        before = _line_before(table, index)
        earlier = _line_messages(before) if before else []
        left_out_before = (before or {}).get("earlier_messages") or 0
        if not before or left_out_before + len(earlier) != line["earlier_messages"]:
            raise RowError("continues an episode whose earlier line is missing. Keep an episode's lines together.")
        messages = earlier + messages
        line = before
        index -= 1
    return messages


def _line_before(table: Table, index: int) -> Row | None:
    """Return the previous line, if that is the previous sequence of the same episode."""
    line = table.row(index)
    if index == 0 or not line.get("episode_step"):
        return None
    before = table.without_arrow_nulls(table.row(index - 1))
    step_before = before.get("episode_step") or 0
    is_previous_step = step_before + 1 == line["episode_step"]
    is_same_group = is_recorded(before) and before["group"] == line["group"]
    return before if is_same_group and is_previous_step else None


def _line_messages(line: Row) -> list[Any]:
    """Return the messages that this line holds. Each image's `file` becomes `path`, as in any other data set."""
    conversation = line.get("conversation")
    if not conversation:
        if not line["response"] and line.get("reward") is None:
            raise RowError("is an episode that ended without a reply. Remove such rows.")
        return [{"role": "user", "content": line.get("prompt")}, {"role": "assistant", "content": line["response"]}]
    if not isinstance(conversation, list) or not all(isinstance(message, dict) for message in conversation):
        raise RowError("has a `conversation` that is not a list of messages. Fix or remove the row.")
    messages = []
    for message in conversation:
        if isinstance(message.get("content"), list):
            message = message | {"content": [_with_image_path(part) for part in message["content"]]}
        messages.append(message)
    return messages


def _with_image_path(part: Any) -> Any:
    if isinstance(part, dict) and part.get("type") == "image" and "file" in part:
        return {"type": "image", "path": part["file"]}
    return part
