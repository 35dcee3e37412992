"""The `tool_use` environment, and the compaction with which it carries on when its context fills up."""

import bisect
from collections.abc import Callable
from typing import Literal

from pydantic import Field, PositiveInt

from megatron_rl.config import DataConfig, EnvConfig
from megatron_rl.config.section import Section
from megatron_rl.config.tasks import read_options
from megatron_rl.envs.episode import Episode, get_transcript
from megatron_rl.records import Message
from model_bridges.errors import UserError

SUMMARY_PROMPT = (
    "Your context is nearly full. Write a summary of your work so far: what you have found, and what is left to do. "
    "You will continue with only the task and this summary. Do not call a tool now."
)
SUMMARY_HEADING = "This is your summary of your work so far. Continue from it.\n\n"

# These are shares of the room that the first context has after the task's prompt.
_DEFAULT_THRESHOLD = 3 / 4
_HIGHEST_THRESHOLD = 7 / 8
_LEAST_ROOM_FOR_SUMMARY = 1 / 16


class ToolUseOptions(Section):
    """The `env.options` of the `tool_use` environment."""

    compaction: Literal["summarize", "trim"] | None = None
    compact_at: PositiveInt | None = None
    summary_prompt: str = Field(default=SUMMARY_PROMPT, pattern=r"\S")
    max_summary_tokens: PositiveInt | None = None


class ToolUse:
    """The `tool_use` environment. It samples replies and runs their tool calls, until a reply has none."""

    def __init__(self, env: EnvConfig, data: DataConfig) -> None:
        options = read_options(ToolUseOptions, env.options, "The environment `tool_use`")
        if options.compact_at and not options.compaction:
            raise UserError("env.options.compact_at needs env.options.compaction. Set it to `summarize` or `trim`.")
        for key in ("summary_prompt", "max_summary_tokens"):
            if env.options.get(key) is not None and options.compaction != "summarize":
                raise UserError(f"env.options.{key} needs env.options.compaction=summarize. Set that, or remove it.")
        self._options = options

    async def __call__(self, episode: Episode) -> None:
        compactor = _Compactor(episode, self._options) if self._options.compaction else None
        await episode.generate()
        while await episode.call_tools():
            if compactor:
                await compactor.compact_if_full()
            await episode.generate()


class _Compactor:
    """Shortens one episode's conversation whenever it reaches a threshold. Make it before the first reply.

    A conversation is a head and some exchanges. The head is the task's messages with the latest summary, and always
    stays. An exchange is a reply with the results of its calls.
    """

    def __init__(self, episode: Episode, options: ToolUseOptions) -> None:
        self._episode = episode
        self._options = options
        self._head = episode.messages
        prompt_tokens = episode.context_tokens
        room = episode.max_context_tokens - prompt_tokens
        wanted = options.compact_at or prompt_tokens + _DEFAULT_THRESHOLD * room
        self._threshold = min(wanted, prompt_tokens + _HIGHEST_THRESHOLD * room)
        # Trimming frees half of the room, since every new context must be prefilled and trained from its start.
        self._trimmed_tokens = (prompt_tokens + self._threshold) / 2
        self._least_summary_tokens = _LEAST_ROOM_FOR_SUMMARY * room

    async def compact_if_full(self) -> None:
        """Start a shorter context if this one has reached the threshold. Call this after a reply's tool results."""
        episode = self._episode
        if episode.context_tokens < self._threshold:
            return
        # However many contexts the episode takes, it weighs as much in the loss as one that needs a single context.
        get_transcript(episode).has_branches = True
        conversation = episode.messages
        # The rewards score the last reply, so that must not be a summary.
        can_summarize = self._options.compaction == "summarize" and episode.turns_left >= 2
        summary = await self._ask_for_summary(conversation) if can_summarize else ""
        if summary:
            self._head = [*episode.task.messages, {"role": "user", "content": SUMMARY_HEADING + summary}]
            episode.restart(self._head)
        else:
            self._trim(conversation, until=lambda: episode.context_tokens <= self._trimmed_tokens)

    async def _ask_for_summary(self, conversation: list[Message]) -> str:
        """Return the model's summary without its reasoning. It is empty if there is no room, or the model gave none."""
        episode = self._episode
        request = {"role": "user", "content": self._options.summary_prompt}
        episode.observe(request["content"])
        if not self._has_room_for_summary():
            self._trim([*conversation, request], until=self._has_room_for_summary)
            if not self._has_room_for_summary():
                return ""
        await episode.generate(max_tokens=self._options.max_summary_tokens)
        return episode.final_answer.strip()

    def _has_room_for_summary(self) -> bool:
        return self._episode.max_context_tokens - self._episode.context_tokens >= self._least_summary_tokens

    def _trim(self, conversation: list[Message], *, until: Callable[[], bool]) -> None:
        """Restart without the oldest exchanges. As few go as make `until` true, and the latest always stays."""
        head = self._head
        starts = [index for index in range(len(head), len(conversation)) if conversation[index]["role"] == "assistant"]

        def restart_from(start: int) -> None:
            self._episode.restart([*head, *conversation[start:]])

        def fits(start: int) -> bool:
            restart_from(start)
            return until()

        # The first exchange always goes, unless it is the only one.
        last = len(starts) - 1
        first_kept = bisect.bisect_left(starts, True, lo=min(1, last), hi=last, key=fits)
        restart_from(starts[first_kept])
