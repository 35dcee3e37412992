"""The options of the `judge` reward, and its client for an OpenAI-compatible endpoint."""

import asyncio
import logging
import os
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from megatron_rl.config.section import Section
from megatron_rl.records import Message
from megatron_rl.rewards.verdicts import NoVerdict
from megatron_rl.utils import openai_client
from model_bridges.errors import UserError

KEY_VARIABLE = "JUDGE_API_KEY"
logger = logging.getLogger(__name__)


class JudgeOptions(Section):
    """The `options` of the `judge` reward. docs/rewards.md describes them."""

    url: str = Field(pattern=r"^https?://[^/\s]")
    model: str
    rubric: str = Field(pattern=r"\S")
    mode: Literal["score", "rank"] = "score"
    scale: PositiveFloat = 10
    whole_conversation: bool = False
    key_variable: str = KEY_VARIABLE
    concurrency: PositiveInt = 16
    retries: NonNegativeInt = 5
    seconds: PositiveFloat = 120
    request: dict[str, Any] = Field(default={})


class JudgeClient:
    """Sends requests to the judge. It asks for structured output unless the endpoint refuses that."""

    def __init__(self, options: JudgeOptions) -> None:
        self._options = options
        self._key = os.environ.get(options.key_variable, "").strip()
        if not self._key and options.key_variable != KEY_VARIABLE:
            raise UserError("The variable that the judge's `key_variable` names is not set. Export it with the key.")
        self._slots = asyncio.Semaphore(options.concurrency)
        # None until the endpoint has answered a request. A `response_format` that the user gives wins over ours.
        self._sends_schema: bool | None = False if "response_format" in options.request else None
        self._client = openai_client.shared_client(
            options.url, key=self._key, retries=options.retries, seconds=options.seconds
        )

    async def ask(self, messages: list[Message], schema: dict[str, Any]) -> str:
        """Return the judge's reply. `schema` is the JSON schema of the verdict.

        Raises `NoVerdict` if this request failed, and `UserError` if every request would.
        """
        try:
            async with self._slots:
                completion = await self._complete_with_schema(messages, schema)
            choice = completion.choices[0]
            reply = choice.message.content or ""
            is_cut_off = choice.finish_reason == "length"
        except Exception as error:  # The client checks no reply's shape, so a wrong one fails in any way.
            raise self._classify_error(error) from None
        if not isinstance(reply, str):
            raise NoVerdict(f"its reply is not text: {reply!r:.80}")
        if is_cut_off:
            # Its last object may be a quotation from the response, and not the verdict.
            raise NoVerdict(f"its reply was cut off: {reply[-500:]!r}")
        return reply

    async def _complete_with_schema(self, messages: list[Message], schema: dict[str, Any]) -> Any:
        """Request a completion with structured output. The first answered request shows whether that is supported."""
        if self._sends_schema is False:
            return await self._complete(messages)
        response_format = {"type": "json_schema", "json_schema": {"name": "verdict", "strict": True, "schema": schema}}
        try:
            completion = await self._complete(messages, response_format=response_format)
        except Exception as error:
            if self._sends_schema or not openai_client.is_bad_request(error):
                raise
        else:
            self._sends_schema = True
            return completion
        # If the request succeeds without the schema, then the schema was what the endpoint refused.
        completion = await self._complete(messages)
        if self._sends_schema is None:
            self._sends_schema = False
            logger.warning("The judge refuses structured output, so its verdicts are read from plain text.")
        return completion

    async def _complete(self, messages: list[Message], **fields: Any) -> Any:
        client = await self._client.get()
        return await client.chat.completions.create(
            model=self._options.model, messages=messages, extra_body=self._options.request, **fields
        )

    def _classify_error(self, error: Exception) -> Exception:
        """Return `UserError` for a permanent failure and `NoVerdict` for any other, with no secret in the message."""
        cause = openai_client.describe_error(error, self._key)
        if openai_client.is_permanent(error):
            return UserError(
                f"The judge refuses the requests: {cause}. Check its `url`, `model` and `request`, the key in "
                f"{self._options.key_variable}, and the account's credit."
            )
        return NoVerdict(f"the request failed with {cause}")
