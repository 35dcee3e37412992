"""`ReplaySource` is the batch source of `rollout.engine=replay`, which trains on recorded rollouts."""

from typing import Any, override

from megatron_rl.algorithms.loss import PolicyLoss
from megatron_rl.config import Config
from megatron_rl.config.keys import with_values
from megatron_rl.rollout.queue import OnEarlyGroups
from megatron_rl.rollout.replay import Replay
from megatron_rl.run.batch_source import DEFAULT_RL_STEPS, BatchSource, RolloutBatch, SourceContext, count_steps
from megatron_rl.training.readout import has_rollout_top
from model_bridges.errors import UserError


class ReplaySource(BatchSource):
    """Reads each step's groups from `rollout.replay_path`."""

    def __init__(self, context: SourceContext) -> None:
        config = context.config
        assert config.rollout.replay_path is not None
        self._replay = Replay(config.rollout.replay_path.expanduser(), context.model)
        self._check_logprobs(config)
        if any(teacher.prompt for teacher in config.teachers.values()) and not self._replay.has_teacher_prompts:
            raise UserError(
                f"A replay does not call teacher.prompt, and no line of {config.rollout.replay_path} has a "
                "`teacher_prompt`. Replay a run that had one, or sample with an engine."
            )

        last_step = self._replay.last_step
        steps = count_steps(config, steps_per_epoch=last_step or 1, default=last_step or DEFAULT_RL_STEPS)
        # Lines without a `step` are the same in every step, so one step shows them all.
        longest = self._check_steps(config, steps if last_step else 1)
        has_images = self._replay.has_images
        as_recorded = with_values(config, {"rollout.max_new_tokens": longest})
        plan = context.plan_memory(as_recorded, prompt_tokens=0, images=has_images)
        super().__init__(steps=steps, fingerprints={}, description="replay", has_images=has_images, plan=plan)

    @override
    async def next_batch(self, step: int, on_early_groups: OnEarlyGroups | None = None) -> RolloutBatch:
        return RolloutBatch(self._replay.groups(step))

    @override
    def state_dict(self) -> dict[str, Any]:
        # The step's number alone selects the recording's lines.
        return {}

    def _check_logprobs(self, config: Config) -> None:
        """Refuse a recording without the engine's log-probs, if training needs them."""
        corrects = config.algorithm.correction != "none"
        if (corrects or PolicyLoss(config.algorithm).needs.rollout) and not self._replay.has_logprobs:
            user = "algorithm.correction" if corrects else "The loss"
            raise UserError(f"{user} needs `logprobs` on every line of {config.rollout.replay_path}.")

    def _check_steps(self, config: Config, steps: int) -> int:
        """Read the first `steps` steps, so that their mistakes show before a model loads. Return the longest length."""
        longest = 1
        for step in range(1, steps + 1):
            for group in self._replay.groups(step):
                has_teacher = "" in config.teachers or group.data_set in config.teachers
                if config.teachers and not has_teacher:
                    raise UserError(f"The replayed group {group.name} has no `set` with a teacher. Set teacher.path.")
                if config.algorithm.rollout_top_k and not all(map(has_rollout_top, group.trajectories)):
                    raise UserError(
                        f"algorithm.correction=score_centering needs `top_ids` and `top_logprobs`, and the replayed "
                        f"group {group.name} has none. Record a run with that correction, or choose another."
                    )
                longest = max([longest, *(trajectory.tokens for trajectory in group.trajectories)])
        return longest
