"""The `plan` command, which says whether a config fits on a number of GPUs, and what a run can then do."""

import dataclasses
import math

from megatron_rl.config import Config
from megatron_rl.planning import disk
from megatron_rl.planning.costs import GIB
from megatron_rl.planning.engine_memory import engine_tp_problem
from megatron_rl.planning.layouts import NODE, layout_of, layout_problem
from megatron_rl.planning.memory_plan import Plan
from megatron_rl.planning.planner import Planner
from megatron_rl.planning.step_time import engines_of, step_seconds
from megatron_rl.run.command_configs import for_command
from megatron_rl.run.defaults import METHODS, PAIR_COMMANDS, Command, with_defaults
from megatron_rl.run.starting import other_architectures, read_architecture
from model_bridges.errors import UserError


def make_planner(
    config: Config, *, gpus: int, gpu_gib: float, host_gib: float | None = None, command: Command = "train"
) -> tuple[Planner, Config]:
    """Return a planner for the config's models, and the config with what `command` would choose on GPUs.

    `host_gib` is the free memory of each node. None means no limit.
    """
    config = with_defaults(for_command(config, command), command, on_gpus=True)
    sft = command != "train"
    model = read_architecture(config.model.path)
    planner = Planner(
        model,
        gpus=gpus,
        memory=gpu_gib * GIB,
        prompt_tokens=0 if sft else config.data.max_prompt_tokens,
        frozen=other_architectures(config),
        # No weights are read, so a Qwen3.5 is assumed to have an MTP layer, as all released ones do.
        has_mtp=model.delta_net is not None,
        sft=sft,
        pairs=command in PAIR_COMMANDS,
        host_memory=host_gib * GIB / min(gpus, NODE) if host_gib else math.inf,
    )
    return planner, config


def describe_plan(
    config: Config, *, gpus: int, gpu_gib: float, host_gib: float | None = None, command: Command = "train"
) -> str:
    """Return the command's output for `gpus` GPUs of `gpu_gib` GiB each. Raise a `UserError` if no settings fit."""
    planner, config = make_planner(config, gpus=gpus, gpu_gib=gpu_gib, host_gib=host_gib, command=command)
    layout = layout_of(config.parallel)
    if planner.sft:
        work = f"{METHODS[command]} on {_row_name(planner)} of {planner.length(config):,} tokens"
    else:
        work = f"prompts of {planner.prompt_tokens:,} tokens and responses of {planner.length(config):,}"
    heading = f"{gpus} GPU(s) of {gpu_gib:g} GiB, for {work}. All figures are calculated, not measured."

    problem = layout_problem(layout, planner.model, planner.frozen, gpus) or _engine_problem(planner, config)
    if problem:
        verdict = f"The config's layout cannot work: {problem.removesuffix('.')}."
    else:
        plan = planner.estimate(config, layout)
        if plan.fits:
            return f"{heading}\nThe config fits: {_describe(planner, plan, config)}"
        verdict = f"The config does not fit: {plan.settings()}\n{plan.describe_choices()}\n{plan.table()}"
        longest = planner.longest(config, layout)
        if longest:
            verdict += f"\n{_describe_longest(planner, longest)}"

    best = planner.best(config)
    if best is None:
        raise UserError(f"{heading}\n{verdict}\n{planner.advice(config)}")
    return f"{heading}\n{verdict}\n\nThese settings fit: {_describe(planner, best, config)}"


def _engine_problem(planner: Planner, config: Config) -> str | None:
    """Return why `rollout.tp` cannot work for engines on the trainer's GPUs, or None if it can."""
    if planner.sft or config.rollout.engine not in ("auto", "vllm"):
        return None
    return engine_tp_problem(config.rollout.tp, planner.model, local_ranks=min(NODE, planner.gpus), ranks=planner.gpus)


def _describe(planner: Planner, plan: Plan, asked: Config) -> str:
    """Describe a plan that fits. `asked` is the config from which the planner made it."""
    lines = [plan.settings(), plan.describe_choices(), plan.table()]
    if not plan.sft:
        lines.append(_describe_decoding(planner, plan))
        draft_tokens = plan.config.rollout.drafts
        if draft_tokens:
            lines.append(f"The engines use speculative decoding, with {draft_tokens} draft tokens per decode step.")

    # At another length, the keys that are `auto` may come out differently.
    longest = planner.longest(plan.as_asked(asked), plan.layout)
    if longest:
        lines.append(_describe_longest(planner, longest))
    lines.append(_describe_step_time(planner, plan))

    disk_needs = disk.estimate(plan.config, planner.model, plan.critic)
    if plan.sft:
        disk_needs = dataclasses.replace(disk_needs, rollouts=0, rollout_steps=None)
    ranks_per_node = min(planner.gpus, NODE)
    host_gib = ranks_per_node * plan.host_bytes / GIB
    # To save in the background, each rank copies its share of the checkpoint to host memory.
    saving_gib = disk_needs.checkpoint / GIB / planner.gpus * ranks_per_node
    lines.append(
        f"Host memory for {ranks_per_node} rank(s): about {host_gib:,.0f} GiB, and {saving_gib:,.0f} GiB more to save "
        "a checkpoint in the background."
    )
    lines.append(disk_needs.describe())
    return "\n".join(lines)


def _describe_decoding(planner: Planner, plan: Plan) -> str:
    """Say how many sequences decode at once, or why that is not known."""
    rollout = plan.config.rollout
    engines = engines_of(plan)
    if engines is None and rollout.engine == "remote":
        return f"Decoding: a rollout server with rollout.tp={rollout.tp} does not fit on GPUs of this size. Raise it."
    if engines is None:
        return f"Decoding: not estimated for rollout.engine={rollout.engine}, which does not use vLLM."
    if not engines.full_sequences:
        return "Decoding: the cache holds no sequence of full length. Raise rollout.vllm.kv_cache_memory_bytes."

    in_flight = rollout.sequences_in_flight
    at_full_length = min(in_flight, engines.number * engines.full_sequences)
    while_short = min(in_flight, engines.number * engines.short_sequences)
    description = f"Decoding: {at_full_length:,} of {in_flight:,} sequences at once at full length"
    if while_short > at_full_length:
        description += f", and up to {while_short:,} while they are short"
    description += f", in {engines.number} engine(s) with {engines.cache / GIB:.1f} GiB of cache per GPU."
    if rollout.engine == "remote":
        description += f" This assumes rollout servers on {engines.gpus} more GPU(s) of this size."
    return description


def _describe_longest(planner: Planner, longest: Plan) -> str:
    """Describe the plan with the longest samples that fit."""
    sample = "conversation" if planner.sft else "response"
    length = planner.length(longest.config)
    description = f"Longest {sample} that fits with these settings: {planner.length_key}={length}"
    if length == planner.context_limit:
        description += ", which fills the model's context"
    engines = engines_of(longest)
    if engines:
        at_once = min(longest.config.rollout.sequences_in_flight, engines.number * engines.full_sequences)
        description += f". {at_once:,} of that length would decode at once"
    return f"{description}."


def _describe_step_time(planner: Planner, plan: Plan) -> str:
    """Describe the projected time of a step, and name the parts of the config that it leaves out."""
    config = plan.config
    phases = step_seconds(plan)
    description = f"Step time: about {_rounded(sum(phases.values()))} s"
    if plan.sft:
        description += f", for {planner.rows_per_step(config):,} {_row_name(planner)} at full length."
    else:
        breakdown = ", ".join(f"{name} {_rounded(seconds)}" for name, seconds in phases.items())
        description += f" ({breakdown}), for single-turn responses at full length."
    description += " This is projected from one H200's rates."

    is_left_out = {
        "sampling": "sampling" not in phases,
        "the teacher's forward pass": bool(config.teachers),
        "the gain from speculative decoding": config.rollout.drafts > 0,
        "the overlap of sampling and training": config.rollout.max_staleness > 0 or config.streams_groups,
        "the further rounds of dynamic sampling": config.algorithm.dynamic_sampling,
    }
    left_out = [part for part, applies in is_left_out.items() if applies]
    if left_out and not plan.sft:
        description += f" It leaves out {', and '.join(left_out)}."
    return description


def _row_name(planner: Planner) -> str:
    return "pairs of conversations" if planner.pairs else "conversations"


def _rounded(seconds: float) -> str:
    """Return `seconds` as text, with a decimal only if they are few."""
    return f"{seconds:.1f}" if seconds < 10 else f"{seconds:,.0f}"
