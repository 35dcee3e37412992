"""The interface that each API implements, and the fields and formats that the APIs share."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import msgspec

from megatron_rl.gateway.completions import ApiError, Completion, CompletionRequest, Json, ToolSet
from megatron_rl.gateway.parsing import ParsedMessage, Parser, input_message

PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
NonEmptyStr = Annotated[str, msgspec.Meta(min_length=1)]
EMPTY_ARRAY = msgspec.Raw(b"[]")

_NEUTRAL_SETTINGS: Json = {
    "top_p": 1,
    "repetition_penalty": 1,
    "parallel_tool_calls": True,
    "logit_bias": {},
    "temperature": 1,
    "seed": None,
    "top_k": 0,
    "min_p": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
"""The value of each setting that leaves the model's distribution alone: `top_p=1` needs no warning, and 0.9 does."""
_OPENAI_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class RequestBody(msgspec.Struct, kw_only=True):
    """The JSON body of a request, with the methods that answer it in the same API.

    To add an API, subclass this with the API's fields, implement the methods that raise `NotImplementedError`, and
    list the class in `server.ROUTES`. Fields that a class does not declare are ignored. Long arrays are declared as
    `msgspec.Raw`, so that the `Parser` can skip the part that it has seen before.
    """

    END_OF_STREAM: ClassVar[str] = ""
    """The text that follows a stream's last event."""

    model: str = "policy"
    stream: bool | None = None
    tools: msgspec.Raw = EMPTY_ARRAY
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    parallel_tool_calls: bool | None = None
    tool_choice: str | dict[str, Any] | None = None

    def parse(self, parser: Parser) -> CompletionRequest:
        """Return the request in the form that a session takes."""
        raise NotImplementedError

    def initial_response(self, prompt_tokens: int) -> Json:
        """Return the fields of the response that are known before sampling. They are `initial` below."""
        raise NotImplementedError

    def final_response(self, initial: Json, completions: list[Completion], parser: Parser) -> Json:
        """Return the whole response."""
        raise NotImplementedError

    def opening_events(self, initial: Json) -> list[Json]:
        """Return the events that start a stream, before anything is sampled."""
        raise NotImplementedError

    def ping_event(self, initial: Json) -> Json:
        """Return an event that only keeps a stream alive."""
        raise NotImplementedError

    def content_events(self, response: Json) -> Iterator[Json]:
        """Yield the events that carry a final response. They follow the opening events and the pings."""
        raise NotImplementedError

    def error_event(self, initial: Json, error: ApiError) -> Json:
        """Return the event that ends a stream which failed after it had started."""
        raise NotImplementedError

    def encode_event(self, event: Json, sequence_number: int) -> str:
        """Return the text of a server-sent event."""
        raise NotImplementedError

    @property
    def tool_choice_type(self) -> Any:
        """The kind of `tool_choice`, which is either a string or an object with a `type`."""
        if isinstance(self.tool_choice, dict):
            return self.tool_choice.get("type")
        return self.tool_choice

    @property
    def tool_choice_fields(self) -> Json:
        """The fields of `tool_choice`. There are none if it is a string."""
        return self.tool_choice if isinstance(self.tool_choice, dict) else {}

    def tool_instruction(self, tools: ToolSet, forced_name: str | None) -> str:
        """Put `tool_choice` into words for the model. A reply that was forced would not be the policy's sample."""
        if not tools.schemas:
            return ""
        if forced_name:
            return f"Reply by calling the tool `{forced_name}`."
        if self.tool_choice_type == "allowed_tools":
            # Chat Completions nests the list and each tool's name one level deeper than Responses does.
            allowed = self.tool_choice_fields.get("allowed_tools", self.tool_choice_fields)
            functions = [tool.get("function", tool) for tool in allowed["tools"]]
            names = ", ".join(f"`{function.get('name')}`" for function in functions)
            if allowed.get("mode") == "required":
                return f"Reply by calling one of these tools: {names}."
            return f"Call no tools other than these: {names}."
        if self.tool_choice_type in ("required", "any"):
            return "Reply by calling one of the tools."
        if self.tool_choice_type == "none":
            return "Reply without calling a tool."
        return ""

    def single_call_messages(self, tools: ToolSet) -> list[ParsedMessage]:
        """Return a system message that asks for one call per reply, if the request forbids parallel calls."""
        forbids_parallel = self.parallel_tool_calls is False or self.tool_choice_fields.get("disable_parallel_tool_use")
        if forbids_parallel and tools.schemas:
            return [input_message("system", ["Call at most one tool in a reply."])]
        return []

    def ignored_settings(self) -> list[str]:
        """Return the names of the shared settings that ask for another distribution than the one that is trained."""
        names = [name for name, neutral in _NEUTRAL_SETTINGS.items() if getattr(self, name) not in (None, neutral)]
        if self.tool_choice_type not in (None, "auto", "none"):
            names.append("tool_choice")
        return names


def output_format_messages(output_format: Json | None) -> list[ParsedMessage]:
    """Return a system message that asks for JSON, if the request wants structured output.

    The model is asked in words, because a reply that was held to a grammar would not be the policy's sample.
    """
    if not output_format or output_format.get("type") == "text":
        return []
    instruction = "Give your final reply as nothing but a JSON object"
    schema = output_format.get("json_schema", output_format).get("schema")
    if schema:
        instruction += f" that fits this schema: {json.dumps(schema, ensure_ascii=False)}"
    else:
        instruction += "."
    return [input_message("system", [instruction])]


def effort_in(settings: Json | None, key: str = "effort") -> str | None:
    """Return the reasoning effort in one of a request's objects, if it has one."""
    effort = (settings or {}).get(key)
    if effort is not None and not isinstance(effort, str):
        raise ApiError(f"`{key}` must be a string, such as `low`.")
    return effort


def encode_named_event(event: Json) -> str:
    """Return a server-sent event whose `event:` line repeats its type."""
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def openai_error(error: ApiError) -> Json:
    """Return an error's body in the format of both OpenAI APIs."""
    error_type = _OPENAI_ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": error_type, "param": None, "code": error.code}}
