"""`EndpointSampler` gets an episode's replies from an OpenAI-compatible chat API, instead of from an engine."""

import asyncio
import base64
import io
import itertools
import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

from megatron_rl.chat.arguments import typed_arguments
from megatron_rl.chat.replies import CALL, END_CALL, END_THINK, THINK, split_reply
from megatron_rl.chat.turns import Schemas, TextReply, TextSampler
from megatron_rl.config import EvalConfig
from megatron_rl.config.endpoint import EndpointConfig
from megatron_rl.data.messages import tool_call
from megatron_rl.envs.episode import Crash
from megatron_rl.records import Message
from megatron_rl.utils import masking, openai_client
from model_bridges.errors import RunError, UserError

_CHECK_TOKENS = 16
"""The length of the reply with which an endpoint is checked."""


class EndpointSampler(TextSampler):
    """Samples from one endpoint with the temperature and the top-p of `sampling`. `name` stands for it in errors."""

    def __init__(self, name: str, config: EndpointConfig, sampling: EvalConfig) -> None:
        self._name = name
        self._config = config
        self._sampling = sampling
        self._key = ""
        if config.key_variable:
            masking.note_variable(config.key_variable)
            self._key = os.environ.get(config.key_variable, "").strip()
            if not self._key:
                raise UserError(f"The variable in eval.endpoints.{name}.key_variable is not set. Export it.")
        self._slots = asyncio.Semaphore(config.concurrency)
        self._client = openai_client.shared_client(
            config.url, key=self._key, retries=config.retries, seconds=config.seconds
        )

    def replaced_settings(self, names: Iterable[str]) -> dict[str, float | None]:
        """Return those of these sampling settings that the endpoint's `options` replace or leave out."""
        options = self._config.options
        return {
            name: options[name] for name in names if name in options and isinstance(options[name], int | float | None)
        }

    async def check(self) -> None:
        """Send one short request, so that a wrong URL, name or key is found before any model loads."""
        try:
            await self._request([{"role": "user", "content": "Hello"}], [], _CHECK_TOKENS)
        except Exception as error:
            raise self._wrong_settings(error) from None

    async def reply(
        self, messages: list[Message], tools: Schemas, *, max_tokens: int, stop: Sequence[str], in_reasoning: bool
    ) -> TextReply:
        try:
            reasoning, answer, truncated = await self._request(_api_messages(messages, tools), tools, max_tokens)
        except Exception as error:  # The client checks no reply's shape, so a wrong one fails in any way.
            if openai_client.is_permanent(error):
                raise self._wrong_settings(error) from None
            cause = openai_client.describe_error(error, self._key)
            if openai_client.is_bad_request(error):
                raise Crash(f"had a request that {self._name} refused with {cause}") from None
            raise RunError(f"The endpoint {self._name} failed with {cause}. Evaluate it again once it works.") from None

        # The API would remove a stop text from the reply, and an environment expects to find it there.
        stop_ends = [answer.index(text) + len(text) for text in stop if text in answer]
        if stop_ends:
            answer = answer[: min(stop_ends)]
            truncated = False
        opening = "" if in_reasoning else f"{THINK}\n"
        if reasoning and truncated and not answer:
            return TextReply(text=opening + reasoning, truncated=True)
        if reasoning or (in_reasoning and END_THINK not in answer):
            answer = f"{opening}{reasoning}\n{END_THINK}\n\n{answer}"
        return TextReply(text=answer, truncated=truncated)

    async def _request(self, messages: list[Message], tools: Schemas, max_tokens: int) -> tuple[str, str, bool]:
        """Return a reply's reasoning, its answer with the tool calls written into it, and whether it was cut off."""
        fields: dict[str, Any] = {"max_completion_tokens": max_tokens, "temperature": self._sampling.temperature}
        if self._sampling.top_p < 1:
            fields["top_p"] = self._sampling.top_p
        if tools:
            fields["tools"] = tools
        body = {name: value for name, value in (fields | self._config.options).items() if value is not None}
        client = await self._client.get()
        async with self._slots:
            completion = await client.chat.completions.create(
                model=self._config.model, messages=messages, extra_body=body
            )

        choice = completion.choices[0]
        message = choice.message
        # Servers disagree on the name of this field.
        reasoning = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None) or ""
        pieces = [message.content or message.refusal or ""]
        for call in message.tool_calls or ():
            written = {"name": call.function.name, "arguments": call.function.arguments or {}}
            pieces.append(f"{CALL}\n{json.dumps(written, ensure_ascii=False)}\n{END_CALL}")
        return reasoning.strip(), "\n".join(filter(None, pieces)), choice.finish_reason == "length"

    def _wrong_settings(self, error: Exception) -> UserError:
        cause = openai_client.describe_error(error, self._key)
        return UserError(
            f"The endpoint {self._name} gives no reply: {cause}\nCheck its URL, its model's name and the account's "
            "credit. If it needs a key or other request fields, describe it in eval.endpoints, with `key_variable` or "
            "`options`."
        )


def _api_messages(messages: Sequence[Message], tools: Schemas) -> list[Message]:
    """Convert a conversation to the API's form, in which each tool call has an id, and a result that names it."""
    converted: list[Message] = []
    unanswered_ids: list[str] = []
    for index, message in enumerate(messages):
        content = _api_content(message.get("content") or "")
        if message["role"] == "assistant":
            results = list(itertools.takewhile(lambda later: later["role"] == "tool", messages[index + 1 :]))
            converted.append(_api_reply(message | {"content": content}, tools, results=len(results), number=index))
            unanswered_ids = [call["id"] for call in converted[-1].get("tool_calls", [])]
        elif message["role"] != "tool":
            converted.append({"role": message["role"], "content": content})
        elif unanswered_ids:
            converted.append({"role": "tool", "tool_call_id": unanswered_ids.pop(0), "content": content})
        else:
            # The API refuses a result without a call, such as our answer to a call that could not be parsed.
            converted.append({"role": "user", "content": content})
    return converted


def _api_reply(message: Message, tools: Schemas, *, results: int, number: int) -> Message:
    """Convert a reply that `results` tool results follow. Its reasoning is left out, as chat APIs expect."""
    content = message["content"]
    calls = message.get("tool_calls") or []
    if isinstance(content, str):
        reply = split_reply(content)
        if results and reply.calls and not any(call.problem for call in reply.calls):
            calls = [tool_call(call.name, typed_arguments(call, tools)) for call in reply.calls]
            content = reply.answer
        elif END_THINK in content:
            content = content.rpartition(END_THINK)[2].lstrip()

    converted: Message = {"role": "assistant", "content": content}
    for position, call in enumerate(calls[:results]):
        function = {"name": call["function"]["name"], "arguments": json.dumps(call["function"]["arguments"])}
        api_call = {"id": f"call_{number}_{position}", "type": "function", "function": function}
        converted.setdefault("tool_calls", []).append(api_call)
    return converted


def _api_content(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Return a message's content, with each image as a data URL."""
    if isinstance(content, str):
        return content
    parts = []
    for part in content:
        if part.get("type") == "image":
            png = io.BytesIO()
            part["image"].full.save(png, "PNG")
            url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
            part = {"type": "image_url", "image_url": {"url": url}}
        parts.append(part)
    return parts
