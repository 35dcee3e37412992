"""The `plan` command says whether a config fits on so many GPUs, and which settings would."""

from megatron_rl.config import Config
from megatron_rl.planning.costs import GIB
from megatron_rl.planning.planner import Planner, layout_of
from megatron_rl.run.starting import without_weights
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFModelSpec


def describe_plan(config: Config, gpus: int, gib: float) -> str:
    with without_weights(config.model.path) as folder:
        model = HFModelSpec.read(folder).architecture
    planner, layout = Planner(model, gpus, gib * GIB, config.data.max_prompt_tokens), layout_of(config.parallel)
    heading = (
        f"{gpus} GPU(s) of {gib:g} GiB, {config.data.max_prompt_tokens:,} + {config.rollout.max_new_tokens:,} tokens."
    )
    if problem := layout.problem(model, gpus):
        verdict = f"The config's layout cannot work: {problem}."
    elif (plan := planner.estimate(config, layout)).fits:
        return f"{heading}\nThe config fits: {plan.settings()}\n{plan.table()}"
    else:
        verdict = f"The config does not fit: {plan.settings()}\n{plan.table()}"
    if (best := planner.best(config)) is None:
        raise UserError(f"{heading}\n{verdict}\n{planner.advice(config)}")
    return f"{heading}\n{verdict}\n\nThese settings fit: {best.settings()}\n{best.table()}"
