"""The keys that trade speed for memory, and the choice among their values where they are `auto`.

None of them changes the gradient, so each start of a run chooses anew. `options` lists those that the planner tries
in all combinations; a further way to save memory is one more entry there. Two keys follow from such a combination:
`engine_memory` decides `rollout.sleep`, and the trainer decides `train.recompute` for each pass.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from megatron_rl.config import Config
from megatron_rl.config.keys import value_of
from megatron_rl.config.schema import AUTO_MICRO_BATCH_TOKENS
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.planning.memory_plan import Plan
from megatron_rl.planning.step_time import step_seconds

MEMORY_KEYS = (
    "optimizer.offload",
    "train.offload_reference",
    "train.offload_weights",
    "train.max_tokens_per_microbatch",
    "train.recompute",
    "rollout.sleep",
)
MICRO_BATCH_HALVINGS = 4
AS_FAST = 1.02
"""Projected step times within this factor of each other count as equal."""
CLEARLY_FASTER = 1.1
"""The weights are offloaded for speed only if a step would otherwise take this many times as long."""
ROOMY = 0.92
"""Among equally fast plans, one that takes at most this fraction of the GPU is preferred, since estimates can err."""


def options(config: Config, *, sample_tokens: int, has_engine: bool) -> dict[str, Sequence[Any]]:
    """Return the values to try for each key that is `auto`, from the one that takes the most GPU memory to the least.

    `sample_tokens` is the length of the longest sample. No micro-batch that holds it can be smaller. `has_engine`
    says whether vLLM runs on the trainer's GPUs.
    """
    halved = [AUTO_MICRO_BATCH_TOKENS >> halvings for halvings in range(MICRO_BATCH_HALVINGS + 1)]
    smallest = min(sample_tokens, AUTO_MICRO_BATCH_TOKENS)
    by_key: dict[str, Sequence[Any]] = {"optimizer.offload": [False, True]}
    if TrainerSettings.of(config).copies_reference or config.reference.path:
        by_key["train.offload_reference"] = [False, True]
    if has_engine and config.can_offload_weights:
        by_key["train.offload_weights"] = [False, True]
    by_key["train.max_tokens_per_microbatch"] = list(dict.fromkeys(max(tokens, smallest) for tokens in halved))
    return {key: values for key, values in by_key.items() if value_of(config, key) == "auto"}


def combinations(config: Config, *, sample_tokens: int, has_engine: bool) -> Iterator[dict[str, Any]]:
    """Yield each combination of `options`. The first takes the most GPU memory, and the last the least."""
    by_key = options(config, sample_tokens=sample_tokens, has_engine=has_engine)
    for values in itertools.product(*by_key.values()):
        chosen = dict(zip(by_key, values, strict=True))
        offloads_weights = chosen.get("train.offload_weights", config.train.are_weights_offloaded)
        if offloads_weights and config.rollout.sleep == "auto":
            # The weights come back into the memory that the engine frees.
            chosen["rollout.sleep"] = True
        yield chosen


def choose(plans: Iterable[Plan]) -> Plan:
    """Return the fastest plan that fits, or else the one that comes closest. `plans` are in `combinations`' order."""
    plans = iter(plans)
    first = next(plans)
    if first.fits and is_roomy(first) and not first.recomputes and first.engine.cache_share == 1:
        # Saving memory would make nothing faster.
        return first

    candidates = [first, *plans]
    fitting = [plan for plan in candidates if plan.fits]
    if not fitting:
        return min(candidates, key=lambda plan: (plan.exceeds_host, plan.peak))
    # Nested checkpoints are a last resort.
    fitting = [plan for plan in fitting if not plan.nests] or fitting

    with_one_copy = [plan for plan in fitting if plan.config.train.are_weights_offloaded]
    with_two_copies = [plan for plan in fitting if not plan.config.train.are_weights_offloaded]
    if not with_one_copy or not with_two_copies:
        return _fastest(fitting)
    one_copy = _fastest(with_one_copy)
    two_copies = _fastest(with_two_copies)
    return one_copy if CLEARLY_FASTER * _seconds(one_copy) <= _seconds(two_copies) else two_copies


def _fastest(plans: Sequence[Plan]) -> Plan:
    """Return the first of the fastest plans that is roomy, or else the first of them."""
    seconds = [_seconds(plan) for plan in plans]
    limit = AS_FAST * min(seconds)
    fastest = [plan for plan, its_seconds in zip(plans, seconds, strict=True) if its_seconds <= limit]
    return next(filter(is_roomy, fastest), fastest[0])


def _seconds(plan: Plan) -> float:
    return sum(step_seconds(plan).values())


def is_roomy(plan: Plan) -> bool:
    """Return whether the plan leaves room for an error in its estimate."""
    return plan.peak <= ROOMY * plan.memory
