"""Read a row for SFT, as a conversation that ends in a reply to learn from."""

import contextlib
from dataclasses import dataclass, replace
from typing import Literal

from megatron_rl.config import DataConfig
from megatron_rl.data.choices import with_choices
from megatron_rl.data.columns import Columns, find_columns, ignored_columns
from megatron_rl.data.conversations import INVALID_TOOLS_REMARK, MESSAGES_AS_TEXT, Conversation, read_conversation
from megatron_rl.data.messages import (
    LOSS_KEYS,
    REASONING_KEYS,
    REASONING_PART_TYPES,
    TEXT_PART_TYPES,
    is_message,
    read_messages,
)
from megatron_rl.data.rows import (
    CONVERSATION_NAMES,
    Row,
    RowError,
    as_text,
    from_text,
    lookup,
    message_text,
    normalize_name,
)
from megatron_rl.records import Message

REPLY_NAMES = ("completion", "response", "output", "solution", "answer", "target")
"""Columns that may hold the reply, in order of preference. Unlike in RL, a worked solution beats the bare answer."""

_LOSS_COLUMNS = set(LOSS_KEYS) - {"train", "training"}
"""The loss keys of a message, as column names. A column called `train` names a split, and is not one of them."""
_UNREAD_COLUMNS = {*_LOSS_COLUMNS, *REASONING_KEYS, "cot", "complex_cot", "rationale", "chain_of_thought"}
"""Columns that get a warning, because a reply's reasoning and loss are read only from the keys of its message."""
_LABEL_COLUMNS = {*_LOSS_COLUMNS, "label", "labels", "kto_tag", "correct", "is_correct", "desirable", "accepted"}
"""Columns in which false or 0 marks the reply as a bad one."""
_PREFERENCE_WORDS = {"chosen", "rejected", "response", "completion", "messages", "answer", "text"}
"""The words in the column names of a preference pair, such as `chosen` and `rejected_response`."""


@dataclass(slots=True, kw_only=True)
class Demonstration(Conversation):
    """A conversation whose last message is a reply that carries a loss."""

    reply_column: str | None
    """The column that the reply came from, or None if it was among the prompt column's messages."""
    reply_count: int
    """How many replies the row has, including those without a loss that were cut from its end."""


def read_sft_row(row: Row, config: DataConfig) -> Demonstration:
    """Read a row as a conversation, up to its last trained reply. Its media are not attached yet."""
    if is_generated(row):
        # Its other columns, and the keys that name them, describe the row that it was sampled for.
        row = {name: row[name] for name in ("messages", "tools") if name in row}
        config = config.model_copy(update={"prompt_key": "messages", "answer_key": None})
    _check_not_preference_pair(row, config)
    _check_not_labelled_bad(row, config)
    columns = _prefer_whole_conversation(find_columns(row, config), row, config)
    conversation = read_conversation(row, columns, config.system_prompt)
    messages = conversation.messages
    remarks = conversation.remarks
    if INVALID_TOOLS_REMARK in remarks:
        raise RowError(f"{INVALID_TOOLS_REMARK}. Fix or remove the row.")

    reply_column = None
    wants_chosen_reply = config.answer_key is not None and preference_side(config.answer_key) == "chosen"
    if messages[-1]["role"] != "assistant" or wants_chosen_reply:
        reply_column = _find_reply_column(row, config)
    if reply_column:
        replies = _read_reply_cell(lookup(row, reply_column), remarks)
        messages = _join_prompt_and_replies(messages, replies)

    reply_count = sum(1 for message in messages if message["role"] == "assistant")
    messages = _up_to_last_trained_reply(messages)
    if columns.choices:
        answer = message_text(messages[-1]).strip()
        messages = with_choices(messages, row, columns.choices, answer, remarks)
    _check_reasoning_ends(messages)
    remarks += _unread_column_remarks(row, reply_column, config)
    return Demonstration(
        messages=messages,
        tools=conversation.tools,
        prompt_columns=conversation.prompt_columns,
        remarks=remarks,
        reply_column=reply_column,
        reply_count=reply_count,
    )


def is_trained(message: Message) -> bool:
    """Return whether a message is a reply that carries a loss."""
    return message["role"] == "assistant" and message.get("loss") is not False


def is_generated(row: Row) -> bool:
    """Return whether `generate` wrote this row."""
    messages = row.get("messages")
    ends_in_reply = isinstance(messages, list) and bool(messages) and _is_reply(messages[-1])
    return ends_in_reply and "reward" in row and "pass_rate" in row


def _find_reply_column(row: Row, config: DataConfig) -> str | None:
    """Return the best reply column that is not empty in this row."""
    if config.answer_key:
        candidates = [config.answer_key]
    else:
        ignored = ignored_columns(config)
        candidates = [name for name in REPLY_NAMES if name not in ignored]
    return next((name for name in candidates if as_text(lookup(row, name))), None)


def _prefer_whole_conversation(columns: Columns, row: Row, config: DataConfig) -> Columns:
    """Return `columns` with the row's `conversations` column as the prompt, if its other prompts are plain text.

    In such sets, the prompt and reply columns hold only the conversation's first and last message.
    """
    candidates = set(CONVERSATION_NAMES) - ignored_columns(config)
    name = next((name for name in row if normalize_name(name) in candidates), None)
    if name is None or config.prompt_key or name in columns.prompts:
        return columns
    conversation = row[name]
    has_messages = isinstance(conversation, list) and any(map(is_message, conversation))
    if not has_messages or any(isinstance(row[prompt], list) for prompt in columns.prompts):
        return columns
    reply_column = _find_reply_column(row, config)
    last_message = read_messages(conversation, remarks=[])[-1]
    if reply_column and as_text(lookup(row, reply_column)) not in message_text(last_message):
        raise RowError(
            f"has a reply in `{reply_column}` and other messages in `{name}`. Set data.prompt_key to `{name}` or to "
            f"`{columns.prompts[0]}`."
        )
    return replace(columns, prompts=(name,))


def _read_reply_cell(value: object, remarks: list[str]) -> list[Message]:
    """Return the messages in a reply column, which holds text, a message, several messages or one message's parts."""
    if isinstance(value, str) and MESSAGES_AS_TEXT.match(value):
        # It stays text unless it holds a reply, because a reply may itself be JSON that starts like a list of messages.
        with contextlib.suppress(RowError):
            parsed = from_text(value)
            if any(map(_is_reply, parsed)):
                value = parsed
    items = value if isinstance(value, list) else [value]
    is_message_list = isinstance(value, list) and any(map(is_message, items))
    if is_message_list or _is_reply(value):
        return read_messages(items, remarks)
    part_types = (*TEXT_PART_TYPES, *REASONING_PART_TYPES)
    if items and all(isinstance(item, dict) and item.get("type") in part_types for item in items):
        return read_messages([{"role": "assistant", "content": items}], remarks)
    return [{"role": "assistant", "content": as_text(value)}]


def _is_reply(value: object) -> bool:
    return isinstance(value, dict) and (value.get("role") == "assistant" or value.get("from") == "gpt")


def _join_prompt_and_replies(prompt: list[Message], replies: list[Message]) -> list[Message]:
    """Join a prompt and the messages of its reply column, which replace any replies at the prompt's end.

    The column may repeat the prompt, as `chosen` often does. It then stands for the whole conversation.
    """
    while prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    repeats_prompt = replies[0]["role"] not in ("assistant", "tool") and prompt[-1] in replies
    if not repeats_prompt:
        return prompt + replies
    if prompt[0]["role"] == "system" and replies[0]["role"] != "system":
        return [prompt[0], *replies]
    return replies


def _up_to_last_trained_reply(messages: list[Message]) -> list[Message]:
    trained = [index for index, message in enumerate(messages) if is_trained(message)]
    if not trained:
        raise RowError(
            "has no reply to learn from. Give it an assistant message that may carry a loss, or a column called "
            f"{', '.join(REPLY_NAMES)}, or set data.answer_key."
        )
    roles = [message["role"] for message in messages]
    if "user" not in roles[: roles.index("assistant")]:
        raise RowError("has a reply before any user message. Fix or remove the row.")
    return messages[: trained[-1] + 1]


def _check_reasoning_ends(messages: list[Message]) -> None:
    for message in filter(is_trained, messages):
        text = message_text(message)
        if text.lstrip().startswith("<think>") and "</think>" not in text:
            raise RowError("has a reply whose <think> never ends. Fix or remove the row.")


def _unread_column_remarks(row: Row, reply_column: str | None, config: DataConfig) -> list[str]:
    unread = _UNREAD_COLUMNS - ignored_columns(config)
    remarks = []
    for name, value in row.items():
        if normalize_name(name) in unread and name != reply_column and as_text(value):
            remarks.append(
                f"has the column `{name}`, which is not read; a reply's reasoning and loss are keys of its message"
            )
    return remarks


# Rows that mark a reply as bad, as those of preference data do. SFT would train on that reply like on any other.


def _check_not_preference_pair(row: Row, config: DataConfig) -> None:
    """Refuse a row that has a rejected reply, unless the config names the chosen one's column."""
    ignored = ignored_columns(config)
    sides = [name for name in row if preference_side(name) and normalize_name(name) not in ignored]
    sides = [name for name in sides if as_text(row[name])]
    chosen = [name for name in sides if preference_side(name) == "chosen"]
    rejected = [name for name in sides if preference_side(name) == "rejected"]
    if not rejected or _configured_columns(config).intersection(map(normalize_name, chosen)):
        return
    if chosen:
        remedy = f"To train on the chosen replies alone, set data.answer_key={chosen[0]}."
    else:
        remedy = f"If the row's own reply is the chosen one, set data.ignore_columns=[{rejected[0]}]."
    names = " and ".join(f"`{name}`" for name in sides)
    raise RowError(f"has {names}, so it is a preference pair, which `dpo` reads and `sft` does not. {remedy}")


def _check_not_labelled_bad(row: Row, config: DataConfig) -> None:
    label_columns = _LABEL_COLUMNS - ignored_columns(config) - _configured_columns(config)
    for name, value in row.items():
        if normalize_name(name) in label_columns and _is_negative_label(value):
            raise RowError(
                f"has {value!r:.40} in its column `{name}`, and `sft` would train on its reply all the same. Remove "
                f"such rows. If the column does not judge the reply, set data.ignore_columns=[{name}]."
            )


def _is_negative_label(value: object) -> bool:
    if isinstance(value, list):
        # A list has a label for each step of the reply.
        return any(label is False for label in value)
    return as_text(value).lower() in ("false", "0")


def preference_side(column: str) -> Literal["chosen", "rejected"] | None:
    """Return which side of a preference pair a column holds, or None if its name suggests neither."""
    words = set(normalize_name(column).split("_"))
    if not words <= _PREFERENCE_WORDS:
        return None
    if "chosen" in words:
        return "chosen"
    return "rejected" if "rejected" in words else None


def _configured_columns(config: DataConfig) -> set[str]:
    return {normalize_name(key) for key in (config.prompt_key, config.answer_key) if key}
