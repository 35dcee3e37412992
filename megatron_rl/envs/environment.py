"""`Environment`: the runner that plays a group of episodes with an environment function and scores them."""

import asyncio
import functools
import inspect
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from megatron_rl.chat.renderer import Renderer
from megatron_rl.chat.replies import split_reply
from megatron_rl.chat.sizes import estimate_min_tokens
from megatron_rl.chat.turns import ContextFull, LimitReached, Limits, Sampler, TextSampler, TurnTree
from megatron_rl.config import RewardConfig
from megatron_rl.config.data_sets import SetConfig
from megatron_rl.config.secrets import register_secrets
from megatron_rl.envs.builtin import AGENTS, ENVIRONMENT_CLASSES, ENVIRONMENTS, WITH_REWARDS
from megatron_rl.envs.builtin.basic import single_turn
from megatron_rl.envs.builtin.code import code_agent
from megatron_rl.envs.builtin.vision import double_check
from megatron_rl.envs.crashes import IN_TRAINING, CrashCounter, is_parse_error, penalize_crashes
from megatron_rl.envs.episode import Crash, Episode, Transcript
from megatron_rl.envs.tools import Toolbox
from megatron_rl.envs.trajectories import placeholder_trajectory, to_trajectories
from megatron_rl.envs.turn_rewards import pay_turns
from megatron_rl.records import CRASH_NOTE, LIMIT_NOTE, EpisodeResult, Task, Trajectory
from megatron_rl.rewards.arguments import RewardContext
from megatron_rl.rewards.scores import NOTE_CHARS, agent_scores_hint, read_notes, read_score, scored_agents
from megatron_rl.rewards.scoring import Rewards
from megatron_rl.sandbox.services import Services
from megatron_rl.utils import clock, plugins
from megatron_rl.utils.masking import mask_content, mask_error
from megatron_rl.utils.text import shorten
from megatron_rl.utils.warn_once import WarnOnce
from model_bridges.errors import RunError, UserError

if TYPE_CHECKING:
    from megatron_rl.gateway.server import Gateway
    from megatron_rl.gateway.session import Session

UNTRAINED_NOTE = "env/untrained"
"""The note of an episode that has no score because none of its replies is trained."""

logger = logging.getLogger(__name__)


class Environment:
    """One data set's environment function, together with its tools, rewards and limits.

    The constructor checks that these fit together, so that a mistake is reported before a model loads.

    Args:
        config: The data set's `data`, `env` and `rewards` sections.
        renderer: Turns messages into tokens.
        services: Provides the sandbox.
        new_tokens: The most tokens that one context may have after its prompt.
        max_positions: The model's context length.
        each_turn: Whether every turn becomes a separate trajectory, with a separate advantage.
        needs_rewards: Whether to refuse a setup in which nothing gives a reward.
        with_sft_rows: Whether each trajectory gets its `sft_row`.
        crash_consequence: Tells the user what becomes of an episode that crashes.
    """

    def __init__(
        self,
        config: SetConfig,
        renderer: Renderer,
        services: Services,
        *,
        new_tokens: int,
        max_positions: int,
        each_turn: bool,
        needs_rewards: bool = True,
        with_sft_rows: bool = False,
        crash_consequence: str = IN_TRAINING,
    ) -> None:
        register_secrets(config.env, config.rewards)
        name = config.env.name
        self.config = config.env
        self.renderer = renderer
        self._data_config = config.data
        self._services = services
        self._each_turn = each_turn
        self._with_sft_rows = with_sft_rows
        self._title = f"the environment `{name}`"
        self._gives_rewards = name not in ENVIRONMENTS or name in WITH_REWARDS
        self._crashes = CrashCounter(config.env.max_crashes, crash_consequence)
        self._warn_once = WarnOnce(logger)

        self._function = plugins.resolve(name, "environment", ENVIRONMENTS)
        options = config.env.options
        if name in ENVIRONMENT_CLASSES:  # These read their options when they are constructed.
            self._function = self._function(config.env, config.data)
            options = {}
        self._check_function(config.rewards, needs_rewards=needs_rewards)
        self._arguments = options | services.arguments_for(self._function, self._title)
        self._check_arguments()
        self.is_multi_turn = self._function is not single_turn
        """Whether an episode may have more than one turn."""

        self.tools = Toolbox(config.env, services)
        self.rewards = Rewards(config.rewards, services, config.env.max_reward_seconds)
        self.limits = _episode_limits(config, new_tokens=new_tokens, max_positions=max_positions)
        if estimate_min_tokens([], self.tools.schemas) > self.limits.length:
            raise UserError(
                f"The descriptions of env.tools are longer than a whole context of {self.limits.length:,} tokens. "
                "Shorten them."
            )
        renderer.check_tools(self.tools.schemas)

    def reason_for_images(self) -> str | None:
        """Return why episodes may contain images even if the data has none, or None if they cannot."""
        if self.tools.image_tool_names:
            return f"The tool `{self.tools.image_tool_names[0]}` returns images"
        if self.config.images:
            return "env.images is set"
        return None

    async def rollout(
        self,
        task: Task,
        prompt: list[int],
        samplers: Sequence[Sampler | TextSampler],
        reward_context: RewardContext | None = None,
    ) -> list[Trajectory]:
        """Run one episode per sampler concurrently, score them, and return all their trajectories in order.

        `prompt` is the task's token ids. An episode may give several trajectories, and the rewards score its last.
        """
        is_eval = reward_context is not None and reward_context.is_eval
        running = (self._run_episode(task, prompt, sampler, is_eval=is_eval) for sampler in samplers)
        episodes = await asyncio.gather(*running)
        to_score = [episode for episode in episodes if episode.scored]
        if to_score:
            await self.rewards.score_episodes(task, to_score, reward_context)
        self._services.raise_outage()
        trajectories = [trajectory for episode in episodes for trajectory in episode.steps]
        penalize_crashes(trajectories)
        return trajectories

    async def _run_episode(
        self, task: Task, prompt: list[int], sampler: Sampler | TextSampler, *, is_eval: bool
    ) -> EpisodeResult:
        """Run one episode, and return its trajectories with the rewards that the environment itself gave."""
        episode_number = self._crashes.start_episode()
        transcript = Transcript(tree=TurnTree(sampler, self.renderer, self.limits), open_session=self._open_session)
        episode = Episode(task, prompt, self.tools, transcript, is_eval=is_eval)
        try:
            returned = await self._call_function(episode, transcript, task)
        except Crash as crash:
            cause = shorten(mask_error(f"{crash}\n{transcript.stderr}".strip()), NOTE_CHARS)
            result = self._to_result(transcript, task)
            self._crashes.record_crash(
                episode_number, task.origin, f"{self._subject(task)} {cause}", has_replied=bool(result.by_agent)
            )
            if not result.steps:
                result.steps.append(placeholder_trajectory(prompt, task.prompt))
            return _without_score(result, notes={CRASH_NOTE: cause})

        result = self._to_result(transcript, task)
        if not result.by_agent:
            return _without_score(result, notes={UNTRAINED_NOTE: "Every reply was sampled with train=False."})
        self._add_returned_score(result, returned, transcript, task)
        limit_name = _ending_limit(transcript)
        for last in result.last_steps:
            if transcript.limit is not None:
                last.truncated = True
            if limit_name:
                last.notes[LIMIT_NOTE] = limit_name
        return result

    async def _call_function(self, episode: Episode, transcript: Transcript, task: Task) -> Any:
        """Run the environment's function and return its value. If a limit ended it, set `transcript.limit`.

        Raise `Crash` for a failure that only costs this episode, and `UserError` for one that stops the run.
        """
        returned = None
        failure: BaseException | None = None
        ended_by: LimitReached | None = None
        try:
            async with clock.limit(self.config.max_seconds) as time_limit:
                returned = await self._function(episode, **self._arguments)
        except LimitReached as limit:
            ended_by = limit
        except (UserError, RunError):
            raise
        except (Exception, SystemExit) as error:
            self._services.raise_outage()
            failure = error
        finally:
            # When the gateway refuses a request at a limit, the agent's client raises some error. That is no crash.
            if transcript.session:
                ended_by = transcript.session.close() or ended_by

        if failure and not ended_by:
            raise self._error_for_failure(failure, transcript, task)
        if time_limit.expired:
            ended_by = LimitReached("env.max_seconds")
        if not transcript.tree.turns:
            raise self._error_for_no_reply(ended_by, task)
        if ended_by:
            if failure or time_limit.expired:
                self._warn_about_limit(ended_by, failure, task)
            transcript.limit = ended_by
        return returned

    def _error_for_failure(self, failure: BaseException, transcript: Transcript, task: Task) -> Exception:
        """Return the error for an exception in the function. Failing to parse the model's reply is only a crash."""
        if isinstance(failure, Crash):
            return failure
        if transcript.tree.turns and is_parse_error(failure):
            return Crash(f"failed with {plugins.describe(failure)}.")
        return UserError(f"{self._subject(task)} failed with {plugins.describe(failure)}.")

    def _error_for_no_reply(self, limit: LimitReached | None, task: Task) -> Exception:
        """Return the error for an episode that ended before the model's first reply."""
        if self.config.name in AGENTS and limit is None:
            return Crash("ended without a request to the model, or gave up on it.")
        if self.config.name in AGENTS and str(limit) == "env.max_seconds":
            return Crash("reached env.max_seconds without a request to the model.")
        if limit is None:
            return UserError(f"{self._subject(task)} never called `await episode.generate()`.")
        problem = f"{self._subject(task)} reached {limit} before the model's first reply."
        if isinstance(limit, ContextFull):
            problem += f" Its first prompt has {limit.tokens:,} tokens or more, and the limit is {limit.most:,}."
        return UserError(f"{problem} Raise that limit.")

    def _warn_about_limit(self, limit: LimitReached, failure: BaseException | None, task: Task) -> None:
        """Warn that episodes are being cut off, once per limit."""
        consequence = f", and failed with {plugins.describe(failure):.300}" if failure else ""
        self._warn_once(
            "%s ran past %s%s. Such episodes end there and count as truncated.",
            self._subject(task),
            limit,
            consequence,
            key=str(limit),
        )

    def _to_result(self, transcript: Transcript, task: Task) -> EpisodeResult:
        """Return a finished episode's trajectories, with the rewards from `add_reward`."""
        turns = transcript.tree.turns
        pay_turns(transcript.rewards, turns)
        trajectories = to_trajectories(
            turns, self.renderer, task.prompt, each_turn=self._each_turn, with_sft_rows=self._with_sft_rows
        )
        result = EpisodeResult(trajectories)
        if transcript.has_branches and not self._each_turn:
            # An agent's branches together weigh as much as one trajectory.
            for part in result.by_agent.values():
                total_tokens = sum(trajectory.sampled_tokens for trajectory in part.steps)
                for trajectory in part.steps:
                    trajectory.share = trajectory.sampled_tokens / total_tokens
        if trajectories and transcript.response is not None:
            trajectories[-1].response = transcript.response
            trajectories[-1].reply = split_reply(transcript.response)
        return result

    def _add_returned_score(self, result: EpisodeResult, returned: Any, transcript: Transcript, task: Task) -> None:
        """Add the score, parts and notes that the function returned to each trained agent's last trajectory."""
        if returned is not None and "score" not in read_score(returned):
            raise UserError(
                f"{self._subject(task)} returned {mask_error(repr(returned)):.80}. "
                f"It must return nothing, a finite number, or a dict with one in `score`.{agent_scores_hint(returned)}"
            )
        paid_agents = [reward.agent for reward in transcript.rewards if reward.agent] + scored_agents(returned)
        self.rewards.warn_of_absent_agents(paid_agents, result, task)
        for agent, part in result.by_agent.items():
            parts = {} if returned is None else read_score(returned, agent)
            last = part.steps[-1]
            last.reward += parts.pop("score", 0.0)
            last.notes = {f"env/{key}": mask_content(text) for key, text in read_notes(returned).items()}
            if self._gives_rewards:
                last.reward_parts = {"env": part.reward} | parts
                if returned is not None or transcript.rewards:
                    last.reward_names = ("env",)

    def _subject(self, task: Task) -> str:
        """Return the start of a message about an episode, which names the row and the environment."""
        return f"On {task.origin}, {self._title}"

    @functools.cached_property
    def _gateway(self) -> "Gateway":
        from megatron_rl.gateway.server import Gateway  # FastAPI takes half a second to import.

        return Gateway(self.config.gateway, self._data_config)

    async def _open_session(self, tree: TurnTree) -> "Session":
        return await self._gateway.session_for(tree)

    def _check_function(self, rewards: Sequence[RewardConfig], *, needs_rewards: bool) -> None:
        """Refuse a function that is not async, or that does not fit the configured rewards and tools."""
        if not plugins.is_async(self._function):
            raise UserError(f"The environment `{self.config.name}` must be `async def name(episode)`.")
        if needs_rewards and not self._gives_rewards and not rewards:
            raise UserError(f"`rewards` is empty, and {self._title} gives no reward itself. Name a reward.")
        ignores_tools = self._function in (single_turn, double_check, code_agent) or self.config.name in AGENTS
        if self.config.tools and ignores_tools:
            raise UserError(f"env.tools is set, but {self._title} calls no tools. Set env.name=tool_use.")
        if self._function is code_agent and all(reward.name != "code" for reward in rewards):
            raise UserError("The environment `code_agent` is scored by the reward `code`. Set rewards=[code].")

    def _check_arguments(self) -> None:
        try:
            inspect.signature(self._function).bind(None, **self._arguments)  # None stands for the episode.
        except TypeError as error:
            raise UserError(
                f"env.options does not fit {self._title}, which is called as f(episode, **options): {error}."
            ) from None


def _episode_limits(config: SetConfig, *, new_tokens: int, max_positions: int) -> Limits:
    """Return the configured limits on turns and tokens, reduced if necessary to fit the model's context."""
    length = config.data.max_prompt_tokens + new_tokens
    length_name = "data.max_prompt_tokens + rollout.max_new_tokens"
    if length > max_positions:
        length = max_positions
        length_name = "the model's context"
    return Limits(
        turns=config.env.max_turns,
        turn_tokens=config.env.max_turn_tokens,
        prompt_tokens=min(config.data.max_prompt_tokens, length - 1),
        new_tokens=new_tokens,
        length=length,
        length_name=length_name,
    )


def _without_score(result: EpisodeResult, *, notes: dict[str, str]) -> EpisodeResult:
    """Mark an episode as one that the rewards do not score. `notes` say why."""
    for last in result.last_steps or result.steps[-1:]:
        last.scored = False
        last.notes = dict(notes)
    return result


def _ending_limit(transcript: Transcript) -> str | None:
    """Return the name of the limit that ended an episode, or else of the last one that truncated a trained reply."""
    if transcript.limit:
        return str(transcript.limit)
    return next((turn.cut_by for turn in reversed(transcript.tree.turns) if turn.cut_by and turn.speaker.train), None)
