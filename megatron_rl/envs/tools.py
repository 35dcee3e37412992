"""Tools: `Tool` derives a JSON schema from a typed Python function, and `Toolbox` runs the calls in a reply."""

import asyncio
import copy
import inspect
import json
import logging
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python
from transformers.utils.chat_template_utils import parse_google_format_docstring

from megatron_rl.chat.arguments import counts_a_truth_value, meant
from megatron_rl.config import EnvConfig
from megatron_rl.config.secrets import MCP_PREFIX
from megatron_rl.envs.builtin import TOOLS
from megatron_rl.envs.episode import ToolSpecs
from megatron_rl.envs.mcp_tools import McpTool, ToolFailed, list_tools
from megatron_rl.records import Call, Task
from megatron_rl.sandbox.services import Services
from megatron_rl.utils import clock, plugins
from megatron_rl.utils.masking import mask_content, mask_error
from megatron_rl.utils.text import shorten
from megatron_rl.utils.warn_once import WarnOnce
from model_bridges.errors import RunError, UserError

INJECTED_PARAMETERS = ("sandbox", "task")
"""The parameters of a tool that we fill. The model neither sees them nor may set them."""
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ToolResult:
    """The observation that one tool call gives the model."""

    content: str | list[str | Image]
    failed: bool = False

    @property
    def text(self) -> str:
        """The content without its images."""
        if isinstance(self.content, str):
            return self.content
        return "".join(part for part in self.content if isinstance(part, str))

    def masked_and_shortened(self, max_chars: int) -> "ToolResult":
        """Mask the secrets in each text, since what the model reads is also stored, and cut it to `max_chars`."""
        mask = mask_error if self.failed else mask_content
        if isinstance(self.content, str):
            return ToolResult(shorten(mask(self.content), max_chars), failed=self.failed)
        parts = [shorten(mask(part), max_chars) if isinstance(part, str) else part for part in self.content]
        return ToolResult(parts, failed=self.failed)


class _SchemaWithoutTitles(GenerateJsonSchema):
    """Leaves out the title that pydantic gives every field, so that schemas are like those of transformers."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    """A Python function that the model may call. Its schema comes from its type annotations and its docstring.

    `spec` is the function, a built-in tool's name, `file.py:name` or `module:name`.
    """

    def __init__(self, spec: str | Callable[..., Any]) -> None:
        if isinstance(spec, str):
            self.function = plugins.resolve(spec, "tool", TOOLS)
            self.name = spec.rpartition(":")[2]
            title = f"The tool `{spec}`"
        else:
            self.function = spec
            self.name = getattr(spec, "__name__", type(spec).__name__)
            title = f"The tool `{self.name}`"

        try:
            description, parameter_docs, _ = parse_google_format_docstring(inspect.getdoc(self.function) or "")
            signature = inspect.signature(self.function)
            self._parameters = signature.parameters
            fields = self._pydantic_fields(parameter_docs)
            self._type_adapters = {
                field.alias: _type_adapter(annotation, field) for annotation, field in fields.values()
            }
            self._validator = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            schema = self._validator.model_json_schema(schema_generator=_SchemaWithoutTitles)
        except (PydanticUserError, NameError, TypeError, ValueError) as error:
            first_sentence = str(error).splitlines()[0].partition(". ")[0]
            raise UserError(
                f"{title} cannot be described to the model: {first_sentence}. "
                "Give each parameter a name and a type that JSON has, as in `def add(a: int, b: int)`."
            ) from None
        if not description:
            raise UserError(f"{title} has no docstring. Write one: it tells the model what the tool does.")

        self._parameter_names = {key: field.alias for key, (_, field) in fields.items()}
        self.returns_images = bool(re.search(r"\bImage\b", str(signature.return_annotation)))
        parameters = {key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema}
        self.schema = {
            "type": "function",
            "function": {"name": self.name, "description": description, "parameters": parameters},
        }

    def arguments(self, call: Call, task: Task) -> dict[str, Any]:
        """Return the function's keyword arguments for a call, or raise a ValueError for the model to read."""
        given = dict(call.arguments)
        for name in given.keys() & self._type_adapters.keys():
            given[name] = meant(given[name], self._type_adapters[name], call.is_text)
            # Leave a null to a default of None, since validation would refuse it for `region: str = None`.
            if given[name] is None and self._parameters[name].default is None:
                del given[name]
        try:
            validated = self._validator.model_validate(given)
        except ValidationError as error:
            problems = [f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()]
            raise ValueError("; ".join(problems)) from None

        arguments = {self._parameter_names[key]: getattr(validated, key) for key in validated.model_fields_set}
        for name, value in arguments.items():
            if counts_a_truth_value(given.get(name), value):
                raise ValueError(f"{name}: Input should be a number, not true or false")
        if "task" in self._parameters:
            arguments["task"] = task
        return arguments

    def _pydantic_fields(self, parameter_docs: dict[str, str]) -> dict[str, Any]:
        """Return `(type, Field)` for each parameter that the model sets, in the form that `create_model` takes.

        The fields are numbered and have the parameter's name as an alias, since pydantic reserves names like `json`.
        """
        fields = {}
        for index, (name, parameter) in enumerate(self._parameters.items()):
            if name in INJECTED_PARAMETERS:
                continue
            annotation = parameter.annotation
            can_be_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if annotation is parameter.empty or not can_be_keyword:
                raise TypeError(f"`{parameter}` has no type, or cannot be passed by name")
            if isinstance(annotation, str):
                annotation = eval(annotation, getattr(inspect.unwrap(self.function), "__globals__", {}))
            default = ... if parameter.default is parameter.empty else parameter.default
            # Even a description of None would replace one that an `Annotated` type gives.
            described: dict[str, Any] = {"description": parameter_docs[name]} if parameter_docs.get(name) else {}
            fields[f"p{index}"] = (annotation, Field(default, alias=name, **described))
        return fields


def _type_adapter(annotation: Any, field: Any) -> TypeAdapter[Any]:
    if field.default is None:  # `region: str = None` accepts a null, although its type does not say so.
        return TypeAdapter(annotation | None)
    return TypeAdapter(annotation)


def load_tools(config: EnvConfig) -> dict[str, Tool | McpTool]:
    """Return the tools of `env.tools` by name. Each MCP server in it is asked for its tools."""
    tools: list[Tool | McpTool] = []
    for spec in config.tools:
        if isinstance(spec, str) and spec.startswith(MCP_PREFIX):
            tools += list_tools(spec, config.pass_variables)
        else:
            tools.append(Tool(spec))
    return _index_by_name(tools, origin="env.tools")


def _index_by_name(tools: Sequence[Tool | McpTool], *, origin: str) -> dict[str, Tool | McpTool]:
    by_name = {tool.name: tool for tool in tools}
    if len(by_name) < len(tools):
        raise UserError(f"Two of {origin} have the same name: {', '.join(tool.name for tool in tools)}. Rename one.")
    return by_name


class Toolbox:
    """A set of tools, which runs the model's calls under the limits of the `env` section.

    A bad call, an exception in a tool and a timeout all become results that start with `Error:`, for the model to read.
    """

    def __init__(self, config: EnvConfig, services: Services) -> None:
        self._config = config
        self._services = services
        self._warn_once = WarnOnce(logger)
        self._set_tools(load_tools(config))

    def with_tools(self, specs: ToolSpecs) -> "Toolbox":
        """Return a copy with these tools instead. The environment itself must handle calls of a bare schema."""
        if not all(callable(spec) or _is_schema(spec) for spec in specs):
            raise TypeError(f"generate() takes functions or their JSON schemas for `tools`, but got {specs!r:.80}")
        functions = [Tool(spec) for spec in specs if callable(spec)]
        toolbox = copy.copy(self)
        toolbox._set_tools(_index_by_name(functions, origin="generate()'s tools"))
        for spec in specs:
            if isinstance(spec, dict):
                toolbox.schemas.append({"type": "function", "function": copy.deepcopy(spec.get("function", spec))})
        return toolbox

    async def run(self, calls: Sequence[Call], task: Task) -> list[ToolResult]:
        """Run the calls and return their results. They run in order, since one may depend on the one before."""
        max_calls = self._config.max_calls_per_turn
        results = [await self._run_call(call, task) for call in calls[:max_calls]]
        if len(calls) > max_calls:
            results.append(_error_result(f"only the first {max_calls} calls of a reply are run."))
        return [result.masked_and_shortened(self._config.max_tool_chars) for result in results]

    def _set_tools(self, tools: dict[str, Tool | McpTool]) -> None:
        self._tools = tools
        self._service_arguments = {
            name: self._services.arguments_for(tool.function, f"The tool `{name}`") for name, tool in tools.items()
        }
        self.names = list(tools)
        self.schemas = [tool.schema for tool in tools.values()]
        self.image_tool_names = [name for name, tool in tools.items() if tool.returns_images]

    async def _run_call(self, call: Call, task: Task) -> ToolResult:
        if call.problem:
            return _error_result(call.problem)
        tool = self._tools.get(call.name)
        if tool is None:
            return _error_result(f"there is no tool `{call.name}`. The tools are: {', '.join(self._tools) or 'none'}.")
        try:
            arguments = tool.arguments(call, task) | self._service_arguments[call.name]
        except ValueError as error:
            return _error_result(f"wrong arguments for `{call.name}`. {error}.")

        try:
            async with clock.limit(self._config.max_tool_seconds):
                return _to_result(await _call_function(tool.function, arguments))
        except (UserError, RunError):
            raise
        except ToolFailed as error:
            return _error_result(str(error))
        except (Exception, SystemExit) as error:
            message = "The tool `%s` raised %s. The model is shown this error and later ones."
            self._warn_once(message, call.name, plugins.describe(error), key=call.name)
            return _error_result(f"{type(error).__name__}: {error}")
        # `clock.limit` leaves its block without an exception when the time is up.
        return _error_result(f"`{call.name}` gave no result within {self._config.max_tool_seconds:g} seconds.")


def _is_schema(spec: Any) -> bool:
    """Return whether `spec` is a function's JSON schema, with or without OpenAI's wrapper `{"function": ...}`."""
    return isinstance(spec, dict) and "name" in spec.get("function", spec)


def _to_result(value: Any) -> ToolResult:
    """Convert what a tool returned. Anything other than text and images becomes JSON."""
    parts = value if isinstance(value, list | tuple) else [value]
    images = [part for part in parts if isinstance(part, Image)]
    if not images:
        return ToolResult(_as_text(value))
    # The model chose the arguments, so an empty crop is its mistake and not the user's.
    if any(0 in image.size for image in images):
        return _error_result("the image has no pixels.")
    return ToolResult([part if isinstance(part, Image) else _as_text(part) for part in parts])


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(to_jsonable_python(value, fallback=str), ensure_ascii=False)


def _error_result(problem: str) -> ToolResult:
    return ToolResult(f"Error: {problem}", failed=True)


async def _call_function(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Call a tool's function without blocking the event loop.

    A plain function gets a new daemon thread. In a pool, slow calls would hold up other calls and the process's exit.
    """
    if plugins.is_async(function):
        return await function(**arguments)
    future = Future[Any]()
    future.set_running_or_notify_cancel()  # A running future cannot be cancelled, so a late result raises no error.

    def call_in_thread() -> None:
        try:
            future.set_result(function(**arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call_in_thread, daemon=True).start()
    value = await asyncio.wrap_future(future)
    if inspect.isawaitable(value):  # A plain decorator can hide that a function is async.
        return await value
    return value
