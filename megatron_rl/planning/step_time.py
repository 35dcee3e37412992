"""The projected time of a plan's step, and the engines that it follows from."""

import math
from typing import NamedTuple

from megatron_rl.config import ParallelConfig
from megatron_rl.config.keys import with_values
from megatron_rl.planning import projection
from megatron_rl.planning.engine_memory import engine_memory
from megatron_rl.planning.layouts import NODE
from megatron_rl.planning.memory import Footprint
from megatron_rl.planning.memory_plan import Plan

LINK_BYTES_PER_SECOND = 40e9
"""The assumed bandwidth from one GPU to another node."""


class Engines(NamedTuple):
    """The vLLM engines of a plan, and how many sequences each decodes at once."""

    number: int
    gpus: int
    """The GPUs of all engines together."""
    cache: float
    """The bytes of an engine's cache on each of its GPUs."""
    short_sequences: int
    """The sequences that one engine decodes at once while its cache has room."""
    full_sequences: int
    """The sequences of full length that one engine decodes at once."""


def engines_of(plan: Plan) -> Engines | None:
    """Return the plan's vLLM engines, or None if it has none.

    A config does not say what its rollout servers run on. They are assumed to have GPUs like the trainer's, as many.
    """
    rollout = plan.config.rollout
    gpus = plan.gpus
    engine = plan.engine
    if rollout.engine == "remote" and not plan.sft:
        gpus = rollout.tp * math.ceil(gpus / rollout.tp)
        engine = engine_memory(rollout, plan.model, plan.demand, Footprint(), ranks=gpus, memory=plan.memory)
    if not engine.processes or engine.total > plan.memory:
        return None
    short_sequences = rollout.vllm.get("max_num_seqs") or engine.sequences
    return Engines(
        number=gpus // rollout.tp * engine.processes,
        gpus=gpus,
        cache=engine.cache,
        short_sequences=short_sequences,
        full_sequences=min(short_sequences, engine.sequences_in_cache),
    )


def step_seconds(plan: Plan) -> dict[str, float]:
    """Return the projected seconds of each phase of a step, with every sample at its full length.

    There is no `sampling` or `sync` without a vLLM engine whose cache holds such a sample.
    """
    model = plan.model
    gpus = plan.gpus
    layout = plan.layout
    # A suggested plan still has the user's `parallel` section in its config.
    parallel = ParallelConfig(tp=layout.tp, pp=layout.pp, cp=layout.cp, ep=layout.ep)
    config = plan.config.model_copy(update={"parallel": parallel})
    prompt = plan.demand.prompt_tokens
    length = plan.length
    # Traffic inside a node is not counted.
    link = LINK_BYTES_PER_SECOND if gpus > NODE else math.inf

    recomputed = plan.recomputed_share
    if plan.sft:
        # The two conversations of a pair share a micro-batch, even if they exceed the limit.
        micro_batch_tokens = max(config.train.micro_batch_tokens, plan.sample_tokens)
        config = with_values(config, {"train.max_tokens_per_microbatch": micro_batch_tokens})
        parts = projection.sft_update(
            config, model, gpus=gpus, conversations=plan.sequences, tokens=length, link=link, recomputed=recomputed
        )
    else:
        parts = projection.update(config, model, gpus, prompt=prompt, response=length, link=link, recomputed=recomputed)
    trainer = plan.trainer
    update = sum(parts.values()) + (trainer.uploaded + trainer.offloaded_weights) / projection.UPLOAD_BYTES_PER_SECOND
    if plan.critic:
        update += projection.critic_update(
            config, plan.critic, gpus, prompt=prompt, response=length, link=link, recomputed=recomputed
        )

    engines = engines_of(plan)
    if engines is None or not engines.full_sequences:
        return {"update": update}
    at_once = engines.full_sequences
    sampling = projection.sampling(config, model, engines.gpus, prompt=prompt, response=length, at_once=at_once)
    sync = projection.sync(config, model, link=link, is_remote=config.rollout.engine == "remote")
    # Offloaded weights come up once for the sync, and once more for the update.
    sync += (trainer.downloaded + trainer.offloaded_weights) / projection.UPLOAD_BYTES_PER_SECOND
    return {"sampling": sampling, "update": update, "sync": sync}
