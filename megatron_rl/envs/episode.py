"""`Episode`, the object that an environment function uses to talk to the model. See docs/environments.md."""

from __future__ import annotations

import copy
import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from PIL.Image import Image

from megatron_rl.chat.arguments import typed_arguments
from megatron_rl.chat.turns import (
    AGENT_NAME_RULE,
    ContextFull,
    LimitReached,
    Schemas,
    Speaker,
    Turn,
    TurnTree,
    is_agent_name,
)
from megatron_rl.data.tool_results import in_call_order
from megatron_rl.envs.turn_rewards import AddedReward
from megatron_rl.records import DEFAULT_AGENT
from megatron_rl.rewards.scores import is_finite_number

if TYPE_CHECKING:  # A reward's process imports this package, and should not wait for transformers.
    from megatron_rl.gateway.endpoint import Endpoint
    from megatron_rl.gateway.session import Session
    from megatron_rl.records import Call, Message, Task

type Content = str | Image | Sequence[str | Image]
"""The content of an observation."""
type ToolSpecs = Sequence[Callable[..., Any] | dict[str, Any]]
"""Tools, each given as a function or as a JSON schema in the OpenAI API's format."""


class Tools(Protocol):
    """The tools that the model may call. `tools.Toolbox` implements this, and is too slow to import here."""

    schemas: Schemas

    async def run(self, calls: Sequence[Call], task: Task) -> Sequence[Any]:
        """Run the calls, and return a `ToolResult` for each."""

    def with_tools(self, specs: ToolSpecs) -> Tools:
        """Return a copy that has these tools instead."""


class Crash(Exception):
    """An agent or its server failed. This ends one episode and not the run, and `crashes.py` decides what it costs.

    The message completes the sentence "On ROW, the environment NAME ...".
    """


@dataclass(kw_only=True)
class Transcript:
    """The record of one episode. `Episode` fills it, and `Environment` turns it into trajectories."""

    tree: TurnTree
    open_session: Callable[[TurnTree], Awaitable[Session]]
    """Returns the gateway's session for the tree."""
    session: Session | None = None
    """Set once the episode has asked for an endpoint."""
    limit: LimitReached | None = None
    """The last limit that the episode reached."""
    rewards: list[AddedReward] = field(default_factory=list)
    """The calls of `add_reward`. They are paid at the end, when it is known which agents have replied."""
    has_branches: bool = False
    """Whether the episode may have branched, as a program's does. An agent's trajectories then weigh as one."""
    response: str | None = None
    """The text that the rewards score, if that is not the last reply."""
    stderr: str = ""
    """What the agent program wrote to stderr, to explain a crash."""


@dataclass(frozen=True, kw_only=True)
class _ReplyOptions:
    """The arguments of `generate` that describe the reply."""

    stop: Sequence[str]
    max_tokens: int | None
    speaker: Speaker


class Episode:
    """One attempt at a task: a conversation with the model that an environment function drives.

    The conversation starts with the task's messages. `generate` adds the model's reply, and `observe` and `call_tools`
    add what the model reads next. Only the replies are trained.
    """

    def __init__(
        self, task: Task, prompt: list[int], tools: Tools, transcript: Transcript, *, is_eval: bool = False
    ) -> None:
        self.task = task
        self.is_eval = is_eval
        """Whether the episode is a part of an evaluation."""
        self._transcript = transcript
        self._tree = transcript.tree
        self._messages = list(task.messages)
        self._tools = tools
        self._schemas = tools.schemas or task.tools
        self._tool_specs: ToolSpecs | None = None
        """The `tools` last passed to `generate`, from which `_tools` was built."""
        self._task_prompt_ids = prompt
        self._task_schemas = self._schemas
        """The tools that `_task_prompt_ids` was rendered with."""
        self._parent_turn: Turn | None = None
        """The turn whose token ids the next reply continues. None starts a new sequence."""
        self._reply_turn: Turn | None = None
        """The conversation's latest reply. A branch from `generate(messages)` does not change it."""
        self._num_generating = 0
        """How many replies to the conversation are being sampled."""

    @property
    def messages(self) -> list[Message]:
        """A copy of the current conversation."""
        return copy.deepcopy(self._messages)

    @property
    def turns_left(self) -> int:
        """How many more replies `env.max_turns` allows."""
        return self._tree.turns_left

    @property
    def context_tokens(self) -> int:
        """The length of the current conversation in tokens, with all that was observed since its last reply."""
        parent = self._parent_turn
        new_messages = self._messages[parent.covered :] if parent else self._messages
        earlier_tokens = parent.length if parent else 0
        if not new_messages:
            return earlier_tokens
        try:
            return earlier_tokens + len(self._render(parent, new_messages, self._schemas))
        except ContextFull as full:  # The messages are so long that their tokens are only estimated.
            return full.tokens

    @property
    def max_context_tokens(self) -> int:
        """The length at which the current conversation has no room for another reply."""
        if self._parent_turn:
            return self._parent_turn.limit.tokens
        return self._tree.limits.context_length(self.context_tokens)

    @property
    def final_answer(self) -> str:
        """The last reply without its reasoning and its tool calls. It is empty if the reasoning never ended."""
        return self._last_turn("final_answer").reply.answer

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """The `name` and `arguments` of each well-formed call in the last reply. A truncated reply has none."""
        turn = self._last_turn("tool_calls")
        if turn.generation.truncated:
            return []
        well_formed = [call for call in turn.reply.calls if not call.problem]
        return [{"name": call.name, "arguments": typed_arguments(call, turn.tools)} for call in well_formed]

    async def generate(
        self,
        messages: Sequence[Message] | None = None,
        *,
        stop: str | Sequence[str] = (),
        max_tokens: int | None = None,
        tools: ToolSpecs | None = None,
        agent: str | None = None,
        train: bool = True,
    ) -> str:
        """Sample the model's next reply, add it to the conversation, and return its text.

        Calls may run concurrently, and each then becomes a branch. The conversation continues from the last call made.

        Args:
            messages: Reply to these messages instead, as a branch, and leave the conversation unchanged.
            stop: Texts that end the reply. They stay in it.
            max_tokens: The most tokens that the reply may have.
            tools: Functions or JSON schemas that replace the current tools. Without `messages`, they stay for later
                turns.
            agent: Whose reply this is. Each agent has its own rewards and its own baseline.
            train: Whether the reply carries a loss.

        Raises:
            LimitReached: The episode has no turns or no tokens left.
        """
        stop = [stop] if isinstance(stop, str) else stop
        if not isinstance(stop, list | tuple) or not all(isinstance(text, str) and text for text in stop):
            raise TypeError(f"generate() takes non-empty texts for `stop`, but got {stop!r:.60}")
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
            raise TypeError(f"generate() takes a positive integer for `max_tokens`, but got {max_tokens!r:.60}")
        speaker = _speaker(agent, train, caller="generate")

        if train and (messages is not None or self._num_generating > 0):
            self._transcript.has_branches = True
        reply = _ReplyOptions(stop=stop, max_tokens=max_tokens, speaker=speaker)
        if messages is None:
            turn = await self._continue_conversation(tools, reply)
        else:
            turn = await self._sample_branch(messages, tools, reply)
        return turn.text

    async def endpoint(self, *, agent: str | None = None, train: bool = True) -> Endpoint:
        """Return a URL and a key for an OpenAI or Anthropic client, whose requests become turns of this episode.

        They are valid until the episode ends. `agent` and `train` apply to the key's requests, as in `generate`.
        """
        speaker = _speaker(agent, train, caller="endpoint")
        session = await self._transcript.open_session(self._tree)
        self._transcript.session = session
        self._transcript.has_branches = True
        return session.endpoint_for(speaker)

    def observe(self, text: Content, role: Literal["user", "tool"] = "user") -> None:
        """Add a message for the model to read: text, a PIL image, or a list of both. It carries no loss."""
        self._require_idle()
        is_list_with_image = isinstance(text, list | tuple) and any(isinstance(item, Image) for item in text)
        items: Any = text if is_list_with_image else [text]
        if not all(isinstance(item, str | Image) for item in items) or role not in ("user", "tool"):
            raise TypeError(
                f"observe() takes text and the role `user` or `tool`, but got {text!r:.60} and {role!r:.20}. "
                "The text may also be a PIL image, or a list of texts and PIL images"
            )
        if isinstance(text, str):
            self._messages.append({"role": role, "content": text})
        else:
            parts = [_content_part(item) for item in items]
            self._messages.append({"role": role, "content": self._prepare_images(parts)})

    async def call_tools(self) -> list[str]:
        """Run the last reply's tool calls, observe their results, and return the results' texts.

        The list is empty if the reply has no calls or is truncated.
        """
        last_turn = self._last_turn("call_tools")
        turn = self._reply_turn or last_turn
        if turn.tool_failures:  # It has an entry for each call that has run, failed or not.
            raise ValueError("call_tools() has already run the calls of this reply")
        if turn.generation.truncated or not turn.reply.calls:
            return []
        results = await self._tools.run(turn.reply.calls, self.task)
        turn.tool_failures = [result.failed for result in results]
        for result in results:
            self.observe(result.content, role="tool")
        return [result.text for result in results]

    def restart(self, messages: Sequence[Message]) -> None:
        """Replace the conversation with `messages`.

        If they only extend a conversation that was already sampled, its sequence continues. Otherwise a new one begins.
        """
        self._require_idle()
        self._messages = self._copy_messages(messages, caller="restart")
        matching_turn = self._tree.find(self._messages, self._schemas, _is_reply_of)
        if matching_turn and (matching_turn is self._parent_turn or not matching_turn.children):
            self._parent_turn = matching_turn
        else:
            self._parent_turn = None

    def add_reward(self, value: float, *, agent: str | None = None) -> None:
        """Add `value` to the reward of the last reply of `agent`, or else of every trained agent."""
        if not is_finite_number(value):
            raise TypeError(f"add_reward() takes a finite number, but got {value!r:.60}")
        _check_agent(agent, caller="add_reward")
        after_turn = self._last_turn("add_reward").number
        self._transcript.rewards.append(AddedReward(value=float(value), agent=agent, after_turn=after_turn))

    async def _continue_conversation(self, tools: ToolSpecs | None, reply: _ReplyOptions) -> Turn:
        parent = self._parent_turn
        if parent and parent.covered == len(self._messages):
            raise ValueError("the model has just replied; call observe(), call_tools() or restart() before generate()")
        if tools is not None and list(tools) != self._tool_specs:
            self._tools = self._build_tools(tools)
            self._tool_specs = list(tools)
            self._schemas = self._tools.schemas
        if parent and parent.tools != self._schemas:
            parent = None  # The tools are listed at the start of the prompt, so changing them starts a new sequence.

        messages = self._messages
        self._num_generating += 1
        try:
            turn = await self._sample(parent, messages, self._schemas, reply)
        finally:
            self._num_generating -= 1
        # Concurrent calls may finish in any order, but turns are numbered as they start.
        if self._reply_turn is None or turn.number > self._reply_turn.number:
            self._messages = [*messages, {"role": "assistant", "content": turn.text}]
            self._parent_turn = turn
            self._reply_turn = turn
        return turn

    async def _sample_branch(self, messages: Sequence[Message], tools: ToolSpecs | None, reply: _ReplyOptions) -> Turn:
        messages = self._copy_messages(messages, caller="generate")
        schemas = self._schemas if tools is None else self._build_tools(tools).schemas
        parent = self._tree.find(messages, schemas, functools.partial(_likeness, reply.speaker))
        return await self._sample(parent, messages, schemas, reply)

    async def _sample(
        self, parent: Turn | None, messages: list[Message], schemas: Schemas, reply: _ReplyOptions
    ) -> Turn:
        """Sample a reply to `messages`. Only those that `parent` does not already cover are tokenized."""
        num_covered = parent.covered if parent else 0
        new_messages = messages[num_covered:]
        try:
            new_ids = self._render(parent, new_messages, schemas)
            return await self._tree.sample(
                parent,
                new_messages,
                schemas,
                new_ids,
                stop=reply.stop,
                max_tokens=reply.max_tokens,
                speaker=reply.speaker,
            )
        except LimitReached as limit:
            self._transcript.limit = limit  # The episode is truncated even if the environment catches this.
            raise

    def _render(self, parent: Turn | None, new_messages: list[Message], schemas: Schemas) -> list[int]:
        """Return the tokens of the messages that follow `parent`."""
        if parent is None and new_messages == self.task.messages and schemas == self._task_schemas:
            return self._task_prompt_ids
        return self._tree.render(parent, new_messages, schemas)

    def _build_tools(self, specs: ToolSpecs) -> Tools:
        tools = self._tools.with_tools(specs)
        self._tree.renderer.check_tools(tools.schemas, "generate() was given tools")
        return tools

    def _copy_messages(self, messages: Sequence[Message], *, caller: str) -> list[Message]:
        """Check an environment's messages, and return a deep copy with tool results in the order of their calls."""
        if not _awaits_a_reply(messages):
            raise TypeError(
                f"{caller}() takes a list of messages with `role` and `content`, of which the last is not the "
                f"assistant's, but got {messages!r:.80}"
            )
        copies = []
        for message in in_call_order(messages):
            # A client library's `model_dump` adds empty keys, which would hide that a message is an earlier reply.
            cleaned = {key: value for key, value in message.items() if value not in (None, [])}
            cleaned["content"] = self._prepare_images(cleaned.get("content", ""))
            copies.append(copy.deepcopy(cleaned))
        return copies

    def _prepare_images(self, content: Any) -> Any:
        """Return a message's content, with each image and video converted to the renderer's form."""
        if not isinstance(content, list):
            return content
        origin = f"On {self.task.origin}, the environment"
        parts = []
        for part in content:
            if part.get("type") == "image":
                part = part | {"image": self._tree.renderer.picture(part.get("image"), origin)}
            elif part.get("type") == "video":
                part = {"type": "video", "video": self._tree.renderer.video(part, origin)}
            parts.append(part)
        return parts

    def _last_turn(self, caller: str) -> Turn:
        """Return the turn that started last, in any branch. `caller` names the method in the error."""
        self._require_idle()
        if not self._tree.turns:
            raise ValueError(f"`{caller}` needs a reply; call `await episode.generate()` first")
        return self._tree.turns[-1]

    def _require_idle(self) -> None:
        if self._num_generating:
            raise ValueError("generate() is still running; await it before the episode's next call")


def get_transcript(episode: Episode) -> Transcript:
    """Return an episode's transcript. This is not a method, because every method of `Episode` is public."""
    return episode._transcript


def _speaker(agent: str | None, train: bool, *, caller: str) -> Speaker:
    """Check the `agent` and `train` that an environment has passed to the method `caller`."""
    _check_agent(agent, caller=caller)
    if not isinstance(train, bool):
        raise TypeError(f"{caller}() takes True or False for `train`, but got {train!r:.60}")
    return Speaker(agent=agent or DEFAULT_AGENT, train=train)


def _check_agent(agent: str | None, *, caller: str) -> None:
    if agent is not None and not is_agent_name(agent):
        raise TypeError(f"{caller}() takes {AGENT_NAME_RULE} for `agent`, but got {agent!r:.80}")


def _awaits_a_reply(messages: Any) -> bool:
    """Return whether `messages` is a list of well-formed messages whose last is not the assistant's."""
    if not isinstance(messages, list | tuple) or not messages:
        return False
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str) or "content" not in message:
            return False
    return messages[-1]["role"] != "assistant"


def _content_part(item: str | Image) -> dict[str, Any]:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    return {"type": "image", "image": item}


def _is_reply_of(turn: Turn, message: Message) -> bool:
    """Return whether `message` is exactly the reply that was sampled in `turn`."""
    return message["role"] == "assistant" and message["content"] == turn.text and "tool_calls" not in message


def _likeness(speaker: Speaker, turn: Turn, message: Message) -> int:
    """Score a message for `TurnTree.find`. Where two agents have said the same, each continues its own context."""
    if not _is_reply_of(turn, message):
        return 0
    return 2 if turn.speaker == speaker else 1
