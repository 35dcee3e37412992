"""This module reads a row for SFT: a conversation that ends in a reply to learn from."""

import re
from dataclasses import dataclass

from megatron_rl.config import DataConfig
from megatron_rl.data.columns import columns_of
from megatron_rl.data.conversations import NO_SCHEMAS, Conversation, read_conversation
from megatron_rl.data.messages import LOSS_KEYS, REASONING_KEYS, read_message, tool_call
from megatron_rl.data.rows import Row, RowError, as_text, fold, lookup, message_text
from megatron_rl.records import Message

# A worked solution comes before the bare answer, the other way round than for RL.
REPLY_NAMES = ("completion", "response", "output", "solution", "answer", "target")
_UNREAD_NAMES = {*LOSS_KEYS, *REASONING_KEYS, "cot", "complex_cot", "rationale", "chain_of_thought"} - {
    "train",
    "training",
}
_RETOOL_ROUND = re.compile(r"</code>\s*<interpreter>")
_RETOOL_QUESTION = "*user question:*"


@dataclass(slots=True)
class Demonstration(Conversation):
    reply_column: str | None
    from_retool: bool


def read_sft_row(row: Row, config: DataConfig) -> Demonstration:
    read = read_conversation(row, columns_of(row, config), config.system_prompt)
    messages, remarks, column = read.messages, read.remarks, None
    if NO_SCHEMAS in remarks:
        raise RowError(f"{NO_SCHEMAS}. Mend them.")
    if messages[-1]["role"] != "assistant":
        names = (config.answer_key,) if config.answer_key else REPLY_NAMES
        column = next((name for name in names if as_text(lookup(row, name))), None)
        messages = messages + (_replies(lookup(row, column), remarks) if column else [])
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not (trained := [index for index in replies if is_trained(messages[index])]):
        raise RowError(
            "has no reply to learn from. Give it an assistant message that may carry a loss, or a column called "
            f"{', '.join(REPLY_NAMES)}, or set data.answer_key."
        )
    if all(message["role"] != "user" for message in messages[: replies[0]]):
        raise RowError("has a reply before any user message. Mend or remove the row.")
    messages = messages[: trained[-1] + 1]
    if any(
        text.lstrip().startswith("<think>") and "</think>" not in text
        for text in (message_text(messages[i]) for i in trained)
    ):
        raise RowError("has a reply whose <think> never ends. Mend or remove the row.")
    remarks += [
        f"has the column `{name}`, which is not read; a reply's reasoning and loss are keys of its message"
        for name in row
        if fold(name) in _UNREAD_NAMES and name != column and as_text(row[name])
    ]
    from_retool = len(replies) == 1 and _is_retool(*map(message_text, messages[-2:]))
    if from_retool:
        messages[-2:] = _from_retool(*map(message_text, messages[-2:]))
    return Demonstration(messages, read.tools, read.source, remarks, column, from_retool)


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("loss") is not False


def _replies(value: object, remarks: list[str]) -> list[Message]:
    if isinstance(value, list) and any(isinstance(item, dict) and "role" in item for item in value):
        return [read_message(item, remarks) for item in value]
    return [{"role": "assistant", "content": as_text(value)}]


def _is_retool(question: str, reply: str) -> bool:
    return _without_instructions(question) != question or _RETOOL_ROUND.search(reply) is not None


def _without_instructions(prompt: str) -> str:
    instructions, marker, question = prompt.partition(_RETOOL_QUESTION)
    return question.lstrip("*") if marker and "<interpreter>" in instructions else prompt


def _from_retool(question: str, reply: str) -> list[Message]:
    """Turn ReTool's code blocks into the model's own tool calls, and drop the prompt's instructions for them."""
    messages: list[Message] = [{"role": "user", "content": _untagged(_without_instructions(question))}]
    while found := _RETOOL_ROUND.search(reply):
        text, opened, code = reply[: found.start()].rpartition("<code>")
        output, closed, reply = reply[found.end() :].partition("</interpreter>")
        if not opened or not closed:
            raise RowError("has a reply in which <code> or </interpreter> is missing. Mend or remove the row.")
        code = re.sub(r"\A```\w*\n", "", code.strip()).removesuffix("```").strip("\n")
        call = tool_call("code_interpreter", {"code": code})
        messages.append({"role": "assistant", "content": text.strip(), "tool_calls": [call]})
        messages.append({"role": "tool", "content": output.strip()})
    return [*messages, {"role": "assistant", "content": _untagged(reply)}]


def _untagged(text: str) -> str:
    return text.replace("<answer>", "").replace("</answer>", "").strip()
