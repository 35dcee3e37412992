"""Conversion of one context of an episode into the `messages` and `tools` that `sft` reads."""

from collections.abc import Collection, Sequence
from typing import Any

from megatron_rl.chat.arguments import typed_arguments
from megatron_rl.chat.renderer import Renderer
from megatron_rl.chat.replies import answer_start
from megatron_rl.chat.turns import Turn
from megatron_rl.data.messages import tool_call
from megatron_rl.records import MEDIA_KINDS, Message, media_parts
from model_bridges.errors import UserError


def to_sft_row(context: Sequence[Turn], trained: Collection[Turn], renderer: Renderer) -> dict[str, Any] | None:
    """Return the context's `messages` and `tools`. Only the replies of the `trained` turns carry a loss.

    Return None if a reply's reasoning is malformed, because `sft` would refuse the whole file for it.
    """
    messages: list[Message] = []
    for turn in context:
        messages += [_given_message(message) for message in turn.messages]
        reply = _reply_message(turn, renderer)
        if reply is None:
            return None
        messages.append(reply if turn in trained else reply | {"loss": False})
        began_reasoning_itself = "reasoning_content" in reply and not renderer.opens_reasoning(turn.given)
        if began_reasoning_itself and not _template_accepts(messages, turn, renderer):
            return None
    return {"messages": messages, "tools": context[-1].tools}


def _given_message(message: Message) -> Message:
    """Return a copy of a message that the model read, but did not sample."""
    if media_parts([message]):
        message = message | {"content": [_storable_part(part) for part in message["content"]]}
    if message["role"] == "assistant":
        return message | {"loss": False}
    # Results are already in the order of their calls, and the sampled calls have no ids.
    return {key: value for key, value in message.items() if key != "tool_call_id"}


def _storable_part(part: dict[str, Any]) -> dict[str, Any]:
    """Return a part of a message, with an image or a video as its absolute path, its URL or its bytes."""
    kind = part.get("type")
    return part[kind].as_part() if kind in MEDIA_KINDS else part


def _reply_message(turn: Turn, renderer: Renderer) -> Message | None:
    """Return a sampled reply with its reasoning and its calls under their own keys, or None if it never answers."""
    text = renderer.tagged(turn.sampled)
    start = answer_start(text, renderer.opens_reasoning(turn.given))
    if start is None:
        return None
    message: Message = {"role": "assistant", "content": text}
    if start and not renderer.takes_rendered_prompts:
        message["content"] = text[start:].lstrip("\n")
        message["reasoning_content"] = turn.reply.reasoning

    calls = turn.reply.calls
    are_well_formed = bool(calls) and not any(call.problem for call in calls)
    if turn.generation.truncated:
        message["truncated"] = True
    elif turn.tools and are_well_formed:
        message["content"] = turn.reply.answer
        message["tool_calls"] = [tool_call(call.name, typed_arguments(call, turn.tools)) for call in calls]
    return message


def _template_accepts(messages: Sequence[Message], turn: Turn, renderer: Renderer) -> bool:
    """Return whether the chat template can show the last reply. With thinking off, it has no place for reasoning."""
    try:
        renderer.reply(messages, turn.tools, "a sample")
    except UserError:
        return False
    return True
