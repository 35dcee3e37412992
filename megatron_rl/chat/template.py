"""`ChatTemplate`, which applies a model's Jinja template, and finds out how that behaves.

It renders small probe conversations, and looks for a marker in the result.
"""

import copy
import functools
import inspect
import logging
import re
from collections.abc import Sequence
from typing import Any, Self

import jinja2

from megatron_rl.chat.template_files import read_template
from megatron_rl.config import DataConfig
from megatron_rl.data.messages import tool_call
from megatron_rl.records import Message
from model_bridges.errors import UserError

type Schemas = Sequence[dict[str, Any]]
"""The JSON schemas of tools."""

MARKER = "\ufdd2"
"""Unicode reserves this code point for a program's internal use, so no template contains it."""
PROBE_QUESTION = {"role": "user", "content": "?"}
PROBE_REPLY = {"role": "assistant", "content": MARKER}

_EFFORT = re.compile(r"\w{1,32}", re.ASCII)
"""Matches a value of `reasoning_effort`, such as `low` or `xhigh`."""
logger = logging.getLogger(__name__)


class ChatTemplate:
    """A tokenizer's chat template, or the one in `data.chat_template`, with the variables that the config gives it."""

    def __init__(self, tokenizer: Any, data: DataConfig) -> None:
        self._tokenizer = tokenizer
        self.name = "The model's chat template"
        """How the start of an error message names it."""
        if data.chat_template is not None:
            self.name = f"The chat template {data.chat_template} (data.chat_template)"
            tokenizer.chat_template = read_template(data.chat_template)
        self.text = str(tokenizer.chat_template or "")
        """Its source, or that of all of them if the model has a dict of several. It is empty if there is none."""
        self._variables = self._read_variables(data)
        self._by_effort: dict[str, Self | None] = {}
        if data.chat_template is not None:
            self._check_shows_question()

    def apply(self, messages: Sequence[Message], tools: Schemas, origin: str, *, add_generation_prompt: bool) -> str:
        """Return the template's text for these messages. `origin` names them in an error."""
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self._variables,
            )
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"{self.name} is not valid Jinja at line {error.lineno}: {error.message}") from None
        except Exception as error:  # A template is a program, and can raise anything.
            raise UserError(f"{self.name} refuses {origin}: {error}") from None

    def with_reasoning_effort(self, effort: str) -> Self | None:
        """Return this template with its variable `reasoning_effort` set, or None if it does not take that value."""
        # The value comes from an agent, and a template may print it. So it must not be able to spell a special token.
        if not _EFFORT.fullmatch(effort):
            return None
        if effort not in self._by_effort:
            self._by_effort[effort] = self._try_reasoning_effort(effort)
        return self._by_effort[effort]

    def text_after_reply(self) -> str:
        """Return what the template writes after a conversation's last reply."""
        try:
            rendered = self.apply([PROBE_QUESTION, PROBE_REPLY], (), "a reply", add_generation_prompt=False)
        except UserError:
            # There is no template, or it renders only prompts. Either is enough for single turns.
            return ""
        return rendered.partition(MARKER)[2]

    @functools.cached_property
    def reads_reasoning_key(self) -> bool:
        """Whether it takes a reply's reasoning from `reasoning_content`."""
        reply = {"role": "assistant", "content": "!", "reasoning_content": MARKER}
        return MARKER in self.apply([PROBE_QUESTION, reply], (), "a reply", add_generation_prompt=False)

    @functools.cached_property
    def drops_tool_calls(self) -> bool:
        call = {"role": "assistant", "content": "", "tool_calls": [tool_call("probed_name", {"key": "value"})]}
        return self._drops("probed_name", [PROBE_QUESTION, call])

    @functools.cached_property
    def drops_tool_results(self) -> bool:
        call = {"role": "assistant", "content": "", "tool_calls": [tool_call("name", {"key": "value"})]}
        result = {"role": "tool", "content": "probed_result"}
        return self._drops("probed_result", [PROBE_QUESTION, call, result])

    def _drops(self, text: str, messages: Sequence[Message]) -> bool:
        """Return whether the template renders the messages without an error, and yet leaves `text` out."""
        schema = {"type": "function", "function": {"name": "name", "description": "", "parameters": {}}}
        try:
            return text not in self.apply(messages, [schema], "a probe", add_generation_prompt=False)
        except UserError:
            # If the template refuses the real messages too, its own error says more than ours would.
            return False

    def _try_reasoning_effort(self, effort: str) -> Self | None:
        if not self._mentions("reasoning_effort"):
            return None
        template = copy.copy(self)
        template._variables = self._variables | {"reasoning_effort": effort}
        try:
            template.apply([PROBE_QUESTION], (), "a probe", add_generation_prompt=True)
        except UserError:
            return None
        return template

    def _read_variables(self, data: DataConfig) -> dict[str, Any]:
        """Return the variables that the config passes to the template."""
        # transformers passes on every keyword that is not one of its own parameters, and also `documents`.
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        reserved = {*parameters, "messages"} - {"documents"}
        for name in data.chat_template_kwargs:
            if name in reserved:
                raise UserError(f"data.chat_template_kwargs cannot set `{name}`, which transformers reads. Remove it.")
            if not self._mentions(name):
                logger.warning("%s does not read `%s` of data.chat_template_kwargs.", self.name, name)
        return data.template_variables

    def _check_shows_question(self) -> None:
        """Refuse a template that is not valid Jinja, or that leaves the user's text out."""
        question = {"role": "user", "content": "What is 17 + 25?"}
        rendered = self.apply([question], (), "a user's message", add_generation_prompt=True)
        if question["content"] not in rendered:
            raise UserError(f"{self.name} does not show a user's message. Render each message's `content`.")

    def _mentions(self, variable: str) -> bool:
        return re.search(rf"\b{re.escape(variable)}\b", self.text) is not None
