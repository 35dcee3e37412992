"""A session is the gateway's side of one episode: it samples a turn for each request, and returns the reply."""

import asyncio
import contextvars
from collections.abc import Callable
from dataclasses import dataclass, field

from megatron_rl.chat.arguments import typed_arguments
from megatron_rl.chat.replies import END_THINK, answer_start, split_reply
from megatron_rl.chat.turns import DEFAULT_SPEAKER, ContextFull, LimitReached, Speaker, Turn, TurnTree
from megatron_rl.gateway.completions import (
    ApiError,
    Completion,
    CompletionRequest,
    ContextOverflow,
    FinishReason,
    ToolCall,
    new_id,
)
from megatron_rl.gateway.endpoint import Endpoint
from megatron_rl.gateway.history import History, SentReply
from megatron_rl.gateway.parsing import Parser, assistant_message, with_instruction
from megatron_rl.records import Message, media_parts

MAX_ABANDONED = 64
"""An episode ends when its client has given up this many requests in a row. They use up neither turns nor time."""


@dataclass(frozen=True, kw_only=True)
class _Prompt:
    """A request's prompt: an earlier turn, if it continues one, and what follows that turn."""

    parent: Turn | None
    new_messages: list[Message]
    new_token_ids: list[int]

    @property
    def num_tokens(self) -> int:
        earlier_tokens = self.parent.length if self.parent else 0
        return earlier_tokens + len(self.new_token_ids)


@dataclass(eq=False, kw_only=True)
class PendingReply:
    """A request whose turns are being sampled, or are sampled and not yet sent."""

    request: CompletionRequest
    prompt_tokens: int
    tasks: list[asyncio.Task[Turn]]
    """One per choice."""
    sampled: asyncio.Future[list[Turn | BaseException]]
    """Done once all the tasks are."""
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the reply is delivered or abandoned."""


class Session:
    """Serves the requests of one episode.

    `start` begins to sample a request, and either `deliver` or `abandon` ends it. Only the turns that were delivered to
    the client stay in the episode's tree, and so only they are trained.
    """

    def __init__(
        self,
        tree: TurnTree,
        *,
        open_endpoint: Callable[[Speaker], Endpoint],
        parser: Parser,
        history: History,
        on_close: Callable[[], None],
    ) -> None:
        self.endpoints: dict[Speaker, Endpoint] = {}
        """The endpoints that the episode has asked for. Each has its own key."""
        self.parser = parser
        self.num_arriving = 0
        """How many requests have been admitted, and are not being sampled yet."""
        self.spent = asyncio.Event()
        """Set when no further request can succeed."""
        self._tree = tree
        self._open_endpoint = open_endpoint
        self._history = history
        self._on_close = on_close
        # Sampling runs in the episode's context, where it stops the episode's clock.
        self._context = contextvars.copy_context()
        self._pending: set[PendingReply] = set()
        self._abandoned_in_a_row = 0
        self._limit: LimitReached | None = None
        self._engine_error: Exception | None = None
        self._is_closed = False
        self._has_checked_tools = False

    @property
    def num_in_flight(self) -> int:
        """How many requests have been admitted and have not ended."""
        return self.num_arriving + len(self._pending)

    def endpoint_for(self, speaker: Speaker) -> Endpoint:
        """Return the endpoint whose requests are replied to by `speaker`, and open it on first use."""
        if speaker not in self.endpoints:
            self.endpoints[speaker] = self._open_endpoint(speaker)
        return self.endpoints[speaker]

    def close(self) -> LimitReached | None:
        """End the session, and return the limit that its last request met. An engine's failure is raised here."""
        self._is_closed = True
        self._on_close()
        for pending in list(self._pending):
            self._cancel(pending)
        for endpoint in self.endpoints.values():
            endpoint._remove_folder()
        if self._engine_error:
            raise self._engine_error
        return self._limit

    def accepted_effort(self, request: CompletionRequest) -> str | None:
        """Return the request's reasoning effort if the chat template takes that value, and otherwise None."""
        effort = request.reasoning_effort
        return effort if effort and self._tree.renderer.takes_reasoning_effort(effort) else None

    async def count_tokens(self, request: CompletionRequest, speaker: Speaker = DEFAULT_SPEAKER) -> int:
        """Return the length of a request's prompt, without sampling."""
        try:
            prompt = await self._render(request, speaker)
        except ContextFull as full:
            raise _overflow_error(full) from None
        return prompt.num_tokens

    async def start(self, request: CompletionRequest, speaker: Speaker = DEFAULT_SPEAKER) -> PendingReply:
        """Begin to sample. Whatever is wrong with the request is raised here, before a response's headers are sent."""
        if request.allows_prefill and request.messages[-1]["role"] == "assistant":
            raise ApiError("The gateway does not continue a reply. The last message must be the user's.")
        try:
            prompt = await self._render(request, speaker)
            await self._wait_for_turns(request.num_choices)
            self._history.count_match(prompt.parent, prompt.new_messages, request.tools, self.accepted_effort(request))
            self._tree.check_room(prompt.parent, len(prompt.new_token_ids))
        except ContextFull as full:
            # The episode goes on, since the agent may shorten its history and try again.
            self._limit = full
            raise _overflow_error(full) from None
        except LimitReached as limit:
            self._limit = limit
            self.spent.set()
            raise ApiError(f"This episode has reached {limit}.", code="episode_limit") from None

        tasks = [self._start_sampling(request, prompt, speaker) for _ in range(request.num_choices)]
        pending = PendingReply(
            request=request,
            prompt_tokens=prompt.num_tokens,
            tasks=tasks,
            sampled=asyncio.gather(*tasks, return_exceptions=True),
        )
        self._pending.add(pending)
        return pending

    def deliver(self, pending: PendingReply) -> list[Completion]:
        """Return the completions of a request that has been sampled. Its turns are now a part of the episode."""
        if self._is_closed or any(task.cancelled() for task in pending.tasks):
            raise _episode_ended_error()
        try:
            turns = [task.result() for task in pending.tasks]
        except Exception as error:
            self._engine_error = error
            self.spent.set()
            raise ApiError("Sampling failed, and the run is stopping.", status=500) from None
        self._pending.remove(pending)
        pending.settled.set()
        self._abandoned_in_a_row = 0
        if not self.spent.is_set():
            self._limit = None  # The agent has recovered from an overflow, if there was one.
        return [self._complete(pending.request, turn) for turn in turns]

    def abandon(self, pending: PendingReply) -> None:
        """Cancel a request whose reply the client will not see. After `deliver` this does nothing."""
        if pending in self._pending:
            self._abandoned_in_a_row += 1
            self._cancel(pending)

    def _cancel(self, pending: PendingReply) -> None:
        """Stop a request's sampling, and remove from the tree the turns that it has already sampled."""
        for task in pending.tasks:
            if not task.done():
                task.cancel()
            elif not task.cancelled() and task.exception() is None:
                self._tree.discard(task.result())
        self._pending.remove(pending)
        pending.settled.set()

    async def _render(self, request: CompletionRequest, speaker: Speaker) -> _Prompt:
        """Find the turn that a request continues, and tokenize the messages that follow it."""
        effort = self.accepted_effort(request)
        renderer = self._tree.renderer.with_reasoning_effort(effort)
        parent, new_messages = self._history.split(request.messages, request.tools, speaker, effort)
        self._tree.check_size(parent, new_messages, request.tools)
        if request.tools and not self._has_checked_tools:
            renderer.check_tools(request.tools, "The request has tools")
            self._has_checked_tools = True
        for part in media_parts(new_messages):
            if not renderer.expects_images:
                raise ApiError("The request has an image, but the run began without any. Set env.images=true.")
            # Reading the size loads the image, which may be a download.
            await asyncio.to_thread(getattr, part["image"], "size")

        # The instruction is no part of the history that the agent sends back, so only the tokens have it.
        instructed = with_instruction(new_messages, request.tool_instruction)
        token_ids = self._tree.render(parent, instructed, request.tools, renderer)
        # A damaged image is the request's fault, and must fail here and not during sampling.
        renderer.images(token_ids, new_messages)
        return _Prompt(parent=parent, new_messages=new_messages, new_token_ids=token_ids)

    async def _wait_for_turns(self, count: int) -> None:
        """Return once the episode can take `count` more turns, or raise if it never will."""
        # A pending request may yet be abandoned, and give its turns back.
        while count > self._tree.turns_left and self._pending:
            await next(iter(self._pending)).settled.wait()
            await asyncio.sleep(0)  # Lets a cancelled task end.
        if self._is_closed:
            raise _episode_ended_error()
        if self._abandoned_in_a_row >= MAX_ABANDONED:
            raise LimitReached("its client's timeout")
        if count > self._tree.turns_left:
            raise LimitReached("env.max_turns")

    def _start_sampling(self, request: CompletionRequest, prompt: _Prompt, speaker: Speaker) -> asyncio.Task[Turn]:
        sampling = self._tree.sample(
            prompt.parent,
            prompt.new_messages,
            request.tools,
            prompt.new_token_ids,
            max_tokens=request.max_tokens,
            answer_stop=request.stop,
            speaker=speaker,
        )
        # An eager start lets the task claim its turn before another request can.
        return asyncio.Task(sampling, loop=asyncio.get_running_loop(), context=self._context, eager_start=True)

    def _complete(self, request: CompletionRequest, turn: Turn) -> Completion:
        """Split a turn into reasoning, text and tool calls, and record it for the history to recognize later."""
        renderer = self._tree.renderer
        starts_in_reasoning = renderer.opens_reasoning(turn.given)
        thinking, answer = _split_at_answer(renderer.tagged(turn.sampled), starts_in_reasoning=starts_in_reasoning)
        answer, stop_text = _cut_at_stop(answer, request.stop)
        reply = split_reply(thinking + answer, starts_in_reasoning)

        finish_reason: FinishReason = "end"
        calls = []
        if turn.generation.truncated:
            finish_reason = "length"
        elif request.tools and request.may_call_tools:
            turn.tool_failures = [bool(call.problem) for call in reply.calls]
            # A call that cannot be parsed stays text, where the agent can see it.
            if reply.calls and not any(turn.tool_failures):
                finish_reason = "calls"
                calls = [
                    ToolCall(id=new_id("call_"), name=call.name, arguments=typed_arguments(call, request.tools))
                    for call in reply.calls
                ]
        text = reply.answer if calls else answer

        answer_with_stop = answer + (stop_text or "")
        sent = SentReply(
            message=assistant_message(text, reasoning=reply.reasoning, calls=calls),
            plain_texts=(answer.strip(), answer_with_stop.strip()),
            reasoning_effort=self.accepted_effort(request),
        )
        self._history.add_reply(turn, sent)
        return Completion(
            text=text,
            reasoning=reply.reasoning,
            calls=calls,
            finish_reason=finish_reason,
            stop_text=stop_text,
            prompt_tokens=turn.length - len(turn.sampled),
            completion_tokens=len(turn.sampled),
            reasoning_tokens=self._count_reasoning_tokens(turn) if reply.reasoning else 0,
        )

    def _count_reasoning_tokens(self, turn: Turn) -> int:
        """Return how many tokens were sampled up to and including the tag that ends the reasoning."""
        end_token = self._tree.renderer.encode(END_THINK)[-1]
        if end_token not in turn.sampled:
            return len(turn.sampled)
        return turn.sampled.index(end_token) + 1


def _split_at_answer(text: str, *, starts_in_reasoning: bool) -> tuple[str, str]:
    """Split a reply into its reasoning, with the tags, and the answer that follows. Either may be empty."""
    start = answer_start(text, starts_in_reasoning)
    if start is None:
        return text, ""
    if start == 0:
        return "", text
    answer = text[start:].lstrip("\n")  # The newlines after the reasoning belong to the template's format.
    return text.removesuffix(answer), answer


def _cut_at_stop(answer: str, stop_texts: list[str]) -> tuple[str, str | None]:
    """Return the answer up to its first stop string, and that string."""
    found = [(answer.index(text), text) for text in stop_texts if text in answer]
    if not found:
        return answer, None
    position, stop_text = min(found)
    return answer[:position], stop_text


def _overflow_error(full: ContextFull) -> ContextOverflow:
    return ContextOverflow(config_key=str(full), tokens=full.tokens, max_tokens=full.most)


def _episode_ended_error() -> ApiError:
    return ApiError("This key's episode has ended.", status=401, code="invalid_api_key")
