"""This module splits a reply into reasoning, answer and tool calls. Rewards, tools and SFT all go by its account."""

import re

from megatron_rl.chat.calls import malformed, read_call
from megatron_rl.records import Reply

THINK, END_THINK, CALL, END_CALL = TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"
_MARK = re.compile(f"{THINK}|{END_THINK}|{CALL}")


def split_reply(text: str, opened: bool = False) -> Reply:
    """`opened` says that the prompt began the reasoning. This takes linear time on any text."""
    start = answer_start(text, opened)
    reasoning = text[:start].replace(THINK, "").replace(END_THINK, "").strip()
    if start is None:
        return Reply(reasoning, finished=False)
    first, *blocks = text[start:].split(CALL)
    said, calls = [first], []
    for block in blocks:
        body, closed, after = block.rpartition(END_CALL)
        calls.append(read_call(body) if closed else malformed(f"{END_CALL} is missing"))
        said += [after] if closed else []
    return Reply(reasoning, "".join(said).strip(), tuple(calls))


def answer_start(text: str, opened: bool) -> int | None:
    """Where the last reasoning ends, or None if it never does. A tag inside a whole tool call is part of a value."""
    is_reasoning, start, call_end = opened, 0, 0
    for mark in _MARK.finditer(text):
        if mark.start() < call_end:
            continue
        if mark[0] == END_THINK:
            is_reasoning, start = False, mark.end()
        elif mark[0] == THINK:
            is_reasoning = True
        elif not is_reasoning:
            following = text.find(CALL, mark.end())
            call_end = text.rfind(END_CALL, mark.end(), following if following >= 0 else len(text))
    return None if is_reasoning else start
