"""The planner, which estimates a config's memory per GPU and searches for similar settings that fit."""

import bisect
import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_rl.config import Config, RolloutConfig, TeacherConfig
from megatron_rl.config.keys import value_of, with_values
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.planning import choices, drafts
from megatron_rl.planning.costs import GIB
from megatron_rl.planning.engine_memory import Demand, EngineMemory, engine_memory, engine_tp_problem
from megatron_rl.planning.layouts import NODE, layout_problem
from megatron_rl.planning.memory import USABLE, Footprint, FrozenModel, footprint, on_shared_base
from megatron_rl.planning.memory_plan import Plan
from megatron_rl.planning.weight_offload import with_offloaded_weights
from model_bridges.architecture import Architecture
from model_bridges.errors import UserError
from model_bridges.model.layout import Layout

SAME_PEAK_BYTES = GIB / 16
"""Peaks within this of each other count as equal. A cache that fills the GPU is rounded to whole blocks."""
ADVISED_LORA_RANK = 16
MAX_ADVISED_GPUS = 1024
"""The search for more GPUs ends here, or after one doubling of a job that is larger."""
ADVISED_LENGTH_STEP = 256
"""A shorter length is advised only in multiples of this many tokens. Less than one multiple is of no use."""


@dataclass(frozen=True)
class Planner:
    """Makes plans for one model on a number of GPUs, with every sample at its full length."""

    model: Architecture
    gpus: int
    memory: float
    """The bytes of each GPU."""
    prompt_tokens: int
    """The tokens in the longest prompt."""
    images: bool = False
    """Whether the run needs the vision encoder."""
    frozen: Mapping[str, Architecture] = field(default_factory=dict)
    """The teachers and the models at `reference.path` and `critic.path` on the trainer's ranks, by their paths."""
    has_mtp: bool = False
    """Whether the model has an MTP layer, which speculative decoding needs."""
    sft: bool = False
    """Whether to plan a command without engines. A sample is then a conversation, and `prompt_tokens` must be 0."""
    pairs: bool = False
    """With `sft`, whether a sample is a preference pair. Its two conversations are assumed to share no prefix."""
    host_memory: float = math.inf
    """The bytes of free host memory, for each GPU."""

    @property
    def length_key(self) -> str:
        """The config key that limits a sample's length: that of a response, or in SFT of a conversation."""
        return "sft.max_tokens" if self.sft else "rollout.max_new_tokens"

    @property
    def context_limit(self) -> int:
        """The greatest value of `length_key` that the model's context has room for."""
        return self.model.max_positions - self.prompt_tokens

    def length(self, config: Config) -> int:
        """Return the tokens in the longest response, or in SFT the longest conversation."""
        if self.sft:
            return min(config.sft.max_tokens, self.context_limit)
        return config.rollout.max_new_tokens

    def rows_per_step(self, config: Config) -> int:
        """Return the conversations or the pairs in one step, with `sft`."""
        return config.preference.batch_size if self.pairs else config.sft.batch_size

    def estimate(self, config: Config, layout: Layout) -> Plan:
        """Return the plan for `config` under `layout`, whether or not it fits.

        This decides the memory keys that are `auto`, then whether there is room for draft tokens, and then whether
        there is room for training the MTP layer. The plan's config has the results.
        """
        drafting = config
        if self.has_mtp and not self.sft and drafts.may_draft(config.rollout):
            drafting = config.model_copy(update={"rollout": drafts.with_drafts(config.rollout)})
        if config.rollout.engine == "remote":
            # The servers know nothing of this plan, so they draft whatever the trainer's memory is.
            config = drafting

        frozen = self._frozen_mtp(config)
        plan = choices.choose(self._estimate(config, layout, chosen | frozen) for chosen in self._combinations(config))
        memory_keys = {key: value for key, value in plan.chosen.items() if key not in frozen}
        if drafting is not config:
            with_drafts = self._estimate(drafting, layout, memory_keys | self._frozen_mtp(drafting))
            if not _costs_little(with_drafts, plan):
                return plan
            plan = with_drafts
        if not self._frozen_mtp(drafting):
            return plan
        with_training = self._estimate(drafting, layout, memory_keys)
        return with_training if _costs_little(with_training, plan) else plan

    def fitting(self, config: Config, layout: Layout) -> Plan:
        """Return the config's plan. If it exceeds the memory, refuse it and name changes that fit."""
        plan = self.estimate(config, layout)
        if plan.is_impossible:
            raise UserError(
                f"This run does not fit in {self.memory / GIB:.0f} GiB per GPU:\n{plan.table()}\n{self.advice(config)}"
            )
        return plan

    def refuse_at_any_length(self, config: Config, layout: Layout) -> None:
        """Refuse a config that does not fit however short its samples are. That needs no look at the data."""
        if self.estimate(self._with_length(config, 1), layout).is_impossible:
            self.fitting(config, layout)

    def best(self, config: Config) -> Plan | None:
        """Return the plan that is likely fastest among those that fit, or None if none does.

        The memory keys that the user has set stay as they are, unless nothing fits then.
        """
        best = min(self.fitting_plans(config), key=_slowdown, default=None)
        if best or not _set_memory_keys(config):
            return best
        best = min(self.fitting_plans(_released(config)), key=_slowdown, default=None)
        return self._releasing_fewest(config, best) if best else None

    def fitting_plans(self, config: Config) -> Iterator[Plan]:
        """Yield the plan of every valid combination of layout, `rollout.tp` and teachers' offloading that fits."""
        variants = list(self._variants(config))
        if not variants:
            return
        # The trainer of this variant is no larger than that of any other. It offloads the most, and syncs nothing.
        most_frugal = with_values(variants[-1], {"rollout.engine": "replay"})
        *_, most_saving = self._combinations(config)
        for layout in Layout().alternatives(self.gpus):
            if layout.tp > NODE or layout_problem(layout, self.model, self.frozen, self.gpus):
                continue
            if self._estimate(most_frugal, layout, most_saving).trainer.nested_peak > USABLE * self.memory:
                continue
            plans = (self.estimate(variant, layout) for variant in variants)
            yield from (plan for plan in plans if plan.fits)

    def longest(self, config: Config, layout: Layout) -> Plan | None:
        """Return the plan with the greatest `length_key` that fits, or None if none does. No other key changes."""

        def plan_for(length: int) -> Plan:
            return self.estimate(self._with_length(config, length), layout)

        def is_too_long(length: int) -> bool:
            plan = plan_for(length)
            # A cache of a fixed size does not grow with the length.
            overflows_cache = plan.engine.processes > 0 and plan.engine.sequences_in_cache == 0
            return overflows_cache or not plan.fits

        lengths = range(max(1, config.algorithm.overlong_buffer), self.context_limit + 1)
        fitting_count = bisect.bisect_left(lengths, True, key=is_too_long)
        return plan_for(lengths[fitting_count - 1]) if fitting_count else None

    def advice(self, config: Config) -> str:
        """Return a sentence that names settings that fit, or else what the user could change."""
        best = self.best(config)
        if best:
            return f"These settings fit on {self.gpus} GPU(s): {best.settings()}"

        finders = (self._host_memory_remedy, self._lora_remedy, self._more_gpus_remedy, self._fewer_tokens_remedy)
        remedies = [find(config) for find in finders]
        if any(teacher.engine == "trainer" for teacher in config.teacher_models.values()):
            remedies.append("teacher.engine=remote")
        listed = "; or ".join(filter(None, remedies)) or "GPUs with more memory"
        return f"No layout fits on {self.gpus} GPU(s). Try {listed}."

    def demand(self, config: Config) -> Demand:
        """Return the sampling work that the config's engines must have room for."""
        environments = [data_set.env or config.env for data_set in config.data.mix.values()] or [config.env]
        return Demand(
            sequences=config.rollout.sequences_in_flight,
            prompt_tokens=self.prompt_tokens,
            max_length=self.prompt_tokens + config.rollout.max_new_tokens,
            images=self.images,
            routes=config.train.replay_routes,
            turns=max(env.turn_limit for env in environments),
        )

    def _releasing_fewest(self, config: Config, plan: Plan) -> Plan:
        """Give `plan`, which was made with all memory keys `auto`, as many of the values in `config` as still fit."""
        released = []
        for key in _set_memory_keys(config):
            with_key = self.estimate(with_values(plan.as_asked(config), {key: value_of(config, key)}), plan.layout)
            if with_key.fits:
                plan = with_key
            else:
                released.append(key)
        return dataclasses.replace(plan, released=tuple(released))

    def _host_memory_remedy(self, config: Config) -> str | None:
        """Return the host memory with which the run would fit, or None if that is not what it lacks."""
        if self.host_memory == math.inf:
            return None
        # `auto` gives up draft tokens where memory is short, so they do not count towards the need.
        best = dataclasses.replace(self, host_memory=math.inf, has_mtp=False).best(config)
        if best is None:
            return None
        return f"{math.ceil(best.host_bytes / GIB)} GiB of free host memory per GPU with {best.settings()}"

    def _lora_remedy(self, config: Config) -> str | None:
        """Return overrides that fit with LoRA, or None if there are none or the config has LoRA already."""
        if config.model.lora_rank:
            return None
        with_lora = with_values(config, {"model.lora_rank": ADVISED_LORA_RANK})
        best = self.best(with_lora)
        settings = best.settings() if best else self._fewer_tokens_remedy(with_lora)
        return f"model.lora_rank={ADVISED_LORA_RANK} {settings}" if settings else None

    def _more_gpus_remedy(self, config: Config) -> str | None:
        """Return the first doubling of the GPUs that fits, with its overrides, or None if there is none."""
        gpus = 2 * self.gpus
        while gpus <= max(MAX_ADVISED_GPUS, 2 * self.gpus):
            best = dataclasses.replace(self, gpus=gpus).best(config)
            if best:
                return f"{gpus} GPUs with {best.settings()}"
            gpus *= 2
        return None

    def _fewer_tokens_remedy(self, config: Config) -> str | None:
        """Return overrides that fit with shorter samples, or None if there are none."""
        shorter = range(ADVISED_LENGTH_STEP, self.length(config), ADVISED_LENGTH_STEP)
        lengths = [length for length in shorter if length >= config.algorithm.overlong_buffer]

        def is_too_long(length: int) -> bool:
            return not any(self.fitting_plans(_released(self._with_length(config, length))))

        if not lengths or is_too_long(lengths[0]):
            return None
        fitting_count = bisect.bisect_left(lengths, True, key=is_too_long)
        length = lengths[fitting_count - 1]
        best = self.best(self._with_length(config, length))
        assert best is not None
        return f"{self.length_key}={length} {best.settings()}"

    def _with_length(self, config: Config, length: int) -> Config:
        """Return `config` with `length_key` set to `length`."""
        return with_values(config, {self.length_key: length})

    @property
    def _sequences_per_sample(self) -> int:
        return 2 if self.pairs else 1

    def _sample_tokens(self, config: Config) -> int:
        """Return the most tokens that cannot be divided between micro-batches."""
        return self.prompt_tokens + self._sequences_per_sample * self.length(config)

    def _combinations(self, config: Config) -> Iterator[dict[str, Any]]:
        return choices.combinations(
            config, sample_tokens=self._sample_tokens(config), has_engine=self._has_engine(config)
        )

    def _frozen_mtp(self, config: Config) -> dict[str, Any]:
        """Return the override that freezes the MTP layer, if `train.mtp_weight=auto` would train it."""
        is_trained = config.train.mtp_weight == "auto" and config.rollout.drafts and not self.sft
        return {"train.mtp_weight": 0.0} if is_trained else {}

    def _estimate(self, config: Config, layout: Layout, chosen: Mapping[str, Any]) -> Plan:
        """Return the plan for exactly this config, with the `chosen` values in place of `auto`."""
        config = with_values(config, chosen)
        rollout = config.rollout
        sample_tokens = self._sample_tokens(config)
        samples = self.rows_per_step(config) if self.sft else rollout.prompts_per_step * rollout.group_size
        step_tokens = samples * sample_tokens
        # A sample that exceeds the limit gets a micro-batch to itself.
        micro_batch_tokens = max(sample_tokens, min(config.train.micro_batch_tokens, step_tokens))
        trainer = footprint(
            TrainerSettings.of(config),
            self.model,
            layout,
            ranks=self.gpus,
            tokens=micro_batch_tokens,
            images=self.images,
            buffers=0 if self.sft else _sync_buffers(rollout),
            drafts=rollout.drafts > 0 and not self.sft,
            frozen=self._frozen_models(config),
            frees_gradients=self._has_engine(config) and rollout.sleep is not False,
        )
        if config.train.are_weights_offloaded and config.can_offload_weights:
            trainer = with_offloaded_weights(trainer, config, self.model, layout)
        critic = critic_architecture(config, self.model, self.frozen)
        if critic:
            settings = TrainerSettings.of_critic(config)
            of_critic = footprint(settings, critic, layout.beside(critic), self.gpus, micro_batch_tokens, self.images)
            if config.critic_shares_base:
                of_critic = on_shared_base(of_critic, config.model, critic, layout)
            trainer = trainer.with_critic(of_critic)
        engine = self._engine(config, trainer)
        return Plan(
            config=config,
            chosen=chosen,
            layout=layout,
            model=self.model,
            critic=critic,
            gpus=self.gpus,
            demand=self.demand(config),
            length=self.length(config),
            sequences=samples * self._sequences_per_sample,
            sample_tokens=sample_tokens,
            trainer=trainer,
            engine=engine,
            memory=self.memory,
            host_memory=self.host_memory,
            sft=self.sft,
        )

    def _has_engine(self, config: Config) -> bool:
        """Return whether vLLM runs on the trainer's GPUs."""
        return not self.sft and config.rollout.engine in ("auto", "vllm")

    def _engine(self, config: Config, trainer: Footprint) -> EngineMemory:
        """Size the engines that share a GPU with `trainer`."""
        if not self._has_engine(config):
            return EngineMemory()
        demand = self.demand(config)
        return engine_memory(config.rollout, self.model, demand, trainer, ranks=self.gpus, memory=self.memory)

    def _frozen_models(self, config: Config) -> list[FrozenModel]:
        """Return the teachers and the reference on the trainer's ranks. A teacher of several sets is loaded once."""
        teachers = {
            teacher.path: FrozenModel(model=self.frozen[teacher.path], is_teacher=True, offload=teacher.offload)
            for teacher in config.teachers.values()
            if teacher.engine == "trainer" and teacher.path and teacher.path in self.frozen
        }
        models = list(teachers.values())
        reference = self.frozen.get(config.reference.path or "")
        if reference:
            models.append(FrozenModel(model=reference, is_teacher=False, offload=config.train.is_reference_offloaded))
        return models

    def _variants(self, config: Config) -> Iterator[Config]:
        """Yield `config` with each `rollout.tp`, with and without offloaded teachers. The last offloads the most."""
        for engine_tp in self._engine_tps(config):
            variant = with_values(config, {"rollout.tp": engine_tp})
            yield variant
            if config.teacher_models:
                yield _with_offloaded_teachers(variant)

    def _engine_tps(self, config: Config) -> list[int]:
        """Return the valid values of `rollout.tp`, without those whose engine does not fit even on empty GPUs."""
        if self.sft:
            return [1]
        tps = []
        for tp in (1, 2, 4, 8, 16):
            if engine_tp_problem(tp, self.model, local_ranks=min(NODE, self.gpus), ranks=self.gpus):
                continue
            alone = self._engine(with_values(config, {"rollout.tp": tp}), Footprint())
            if alone.total <= USABLE * self.memory:
                tps.append(tp)
        return tps


def critic_architecture(
    config: Config, policy: Architecture, others: Mapping[str, Architecture]
) -> Architecture | None:
    """Return the architecture of the run's critic, if it has one. `others` has that of `critic.path`."""
    if not config.has_critic:
        return None
    return others[config.critic.path] if config.critic.path else policy


def _set_memory_keys(config: Config) -> list[str]:
    """Return the memory keys that are not `auto`."""
    return [key for key in choices.MEMORY_KEYS if value_of(config, key) != "auto"]


def _released(config: Config) -> Config:
    """Return `config` with all memory keys `auto`."""
    return with_values(config, dict.fromkeys(choices.MEMORY_KEYS, "auto"))


def _sync_buffers(rollout: RolloutConfig) -> float:
    """Return the memory of the weight sync's buffers on one GPU, in multiples of the largest tensor."""
    if rollout.engine == "replay":
        return 0
    if rollout.engine == "remote":
        return 2
    if rollout.tp == 1:
        return 1
    # Each of several workers receives its shard of the largest tensor, and copies that into a full-size one.
    return 1 + 1 / rollout.tp


def _with_offloaded_teachers(config: Config) -> Config:
    """Return `config` with every teacher on the trainer's ranks offloaded to host memory."""

    def offloaded(teacher: TeacherConfig | None) -> TeacherConfig | None:
        if teacher is None or teacher.is_self:
            return teacher
        return teacher.model_copy(update={"offload": teacher.engine == "trainer"})

    mix = {
        name: data_set.model_copy(update={"teacher": offloaded(data_set.teacher)})
        for name, data_set in config.data.mix.items()
    }
    data = config.data.model_copy(update={"mix": mix})
    return config.model_copy(update={"teacher": offloaded(config.teacher), "data": data})


def _costs_little(plan: Plan, baseline: Plan) -> bool:
    """Return whether `plan` fits, and its memory beyond `baseline` costs little speed and little safety margin."""
    return (
        plan.fits
        and (choices.is_roomy(plan) or plan.peak <= baseline.peak + SAME_PEAK_BYTES)
        and drafts.keeps_its_cache(plan.engine, baseline.engine)
        and plan.engine.sleeps == baseline.engine.sleeps
        and plan.recomputes == baseline.recomputes
        and plan.nests == baseline.nests
    )


def _slowdown(plan: Plan) -> float:
    """Return roughly how much longer a step takes than under pure data parallelism, as a fraction.

    This only ranks plans. The numbers are rules of thumb, not measurements.
    """
    layout = plan.layout
    config = plan.config
    # The size of each kind of parallelism and what a size of 2 costs, from the costliest kind to the cheapest.
    parallelism = ((layout.pp, 0.12), (layout.cp, 0.1), (layout.tp, 0.08), (config.rollout.tp, 0.03), (layout.ep, 0.02))
    slowdown = sum(cost * (size - 1) ** 0.7 for size, cost in parallelism)
    if plan.recomputes:
        slowdown += 0.25
    if plan.nests:
        slowdown += 0.5
    offloaded_teachers = [teacher for teacher in config.teachers.values() if teacher.offload]
    slowdown += 0.05 * len(offloaded_teachers)
    if config.optimizer.is_offloaded:
        slowdown += 0.15
    if config.train.are_weights_offloaded:
        slowdown += 0.05
    # An engine whose cache cannot hold all of its sequences has to queue some.
    return slowdown + 0.3 * (1 - plan.engine.cache_share)
