"""This module chooses the kind of engine for a run, and the settings that it starts with."""

import importlib.util
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from megatron_rl.config import RolloutConfig
from megatron_rl.engines.protocol import EngineSpec
from megatron_rl.planning import drafts
from megatron_rl.planning.costs import GIB
from megatron_rl.planning.engine_memory import (
    Demand,
    EngineMemory,
    caches_prefixes,
    engine_memory,
    engine_tp_problem,
    replayssm_length,
)
from megatron_rl.planning.gpu_memory import device_bytes
from megatron_rl.planning.memory import Footprint
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.tensor_files import SPEC_FILES
from model_bridges.runtime import distributed


@dataclass(frozen=True)
class Placement:
    """Which engines a run has, and how they share its GPUs."""

    spec: EngineSpec
    tp: int = 1
    """The GPUs per engine."""
    processes: int = 1
    """The engines on each set of `tp` GPUs."""
    sleeps: bool = False
    """Whether the engines free their memory during the update."""
    keeps_sync_buffer: bool = True
    """Whether the buffer through which colocated engines get their weights stays allocated between syncs."""
    tokenizer: bytes = field(default=b"", repr=False)
    """The model's `tokenizer.json`, by which engines find stop texts."""

    @property
    def leads(self) -> bool:
        """Whether this rank is the one of its `tp` ranks that runs their engines."""
        return distributed.rank() % self.tp == 0

    def parts_of(self, source: HFCheckpoint) -> HFCheckpoint:
        """Return `source` with the parts that these engines hold, which a weight sync must send."""
        return source.with_parts(vision=self.spec.images, mtp=self.spec.drafts > 0)

    def describe(self) -> str:
        """Return a phrase for the log."""
        spec = self.spec
        if spec.kind != "vllm":
            return spec.kind
        traits = [f"TP {self.tp}"]
        if spec.drafts:
            traits.append(f"up to {spec.drafts} MTP draft tokens per decode step")
        if spec.fp8:
            traits.append("FP8")
        state_dtype = spec.options.get("mamba_ssm_cache_dtype", "float32")
        if state_dtype != "float32":
            traits.append(f"{state_dtype} recurrent state")
        cache_gib = spec.options["kv_cache_memory_bytes"] / GIB
        traits.append(f"{self.processes} per device with {cache_gib:.1f} GiB of cache each")
        if self.sleeps:
            traits.append("asleep in training")
        return f"vLLM ({', '.join(traits)})"


def place(
    rollout: RolloutConfig, source: HFCheckpoint, dtype: str, demand: Demand, trainer: Footprint, served_gpus: int = 0
) -> Placement:
    """Choose the engines for a run's ranks, beside a trainer that takes `trainer`.

    `serve` passes `served_gpus`, the number of GPUs that it has to itself.
    """
    _check_model(rollout, source)
    if rollout.engine == "remote" and not served_gpus:
        placement = Placement(_spec("remote", rollout, source, dtype, demand, options={}))
    elif rollout.uses_vllm(on_gpus=torch.cuda.is_available()):
        placement = _place_vllm(rollout, source, dtype, demand, trainer, served_gpus)
    else:
        placement = _place_transformers(rollout, source, dtype, demand, is_served=served_gpus > 0)
    tokenizer = source.folder / "tokenizer.json"
    return replace(placement, tokenizer=tokenizer.read_bytes()) if tokenizer.exists() else placement


def with_auto_drafts(
    rollout: RolloutConfig, source: HFCheckpoint, demand: Demand, *, on_servers: bool
) -> RolloutConfig:
    """Decide `rollout.speculative_tokens=auto` for engines that share no GPU with a trainer.

    Servers always draft with a model that has an MTP layer, so that they and their trainer decide alike.
    """
    if not (torch.cuda.is_available() and drafts.may_draft(rollout) and source.mtp_problem() is None):
        return rollout
    drafting = drafts.with_drafts(rollout)
    if on_servers:
        return drafting

    def memory(of: RolloutConfig) -> EngineMemory:
        return engine_memory(of, source.architecture, demand, Footprint(), distributed.size(), device_bytes())

    return drafting if drafts.keeps_its_cache(memory(drafting), memory(rollout)) else rollout


def _check_model(rollout: RolloutConfig, source: HFCheckpoint) -> None:
    """Refuse settings that the model cannot have."""
    if rollout.drafts:
        source.require_mtp("rollout.speculative_tokens is set")
    experts = source.architecture.experts
    if rollout.expert_parallel and (not experts or rollout.tp == 1 or experts.count % rollout.tp):
        raise UserError(
            "rollout.expert_parallel needs a model with experts, and a rollout.tp above 1 that divides them."
        )


def _spec(
    kind: Any, rollout: RolloutConfig, source: HFCheckpoint, dtype: str, demand: Demand, *, options: dict[str, Any]
) -> EngineSpec:
    folder = source.folder
    return EngineSpec(
        kind=kind,
        files={name: (folder / name).read_bytes() for name in SPEC_FILES if (folder / name).exists()},
        dtype=dtype,
        temperature=rollout.temperature,
        raw_logprobs=rollout.truncates and not rollout.sampling_mask,
        max_length=min(demand.max_length, source.architecture.max_positions),
        reports_routes=demand.routes,
        options=options,
        images=demand.images,
        drafts=rollout.drafts,
        adaptive_drafts=rollout.adaptive_drafts,
        fp8=rollout.quantization == "fp8",
        vllm_optimizations=rollout.vllm_optimizations,
    )


def _place_transformers(
    rollout: RolloutConfig, source: HFCheckpoint, dtype: str, demand: Demand, *, is_served: bool
) -> Placement:
    has_low_precision = rollout.quantization or rollout.state_dtype != "float32"
    if rollout.tp > 1 or demand.routes or rollout.drafts or has_low_precision:
        raise UserError(
            "rollout.speculative_tokens, rollout.tp, rollout.quantization, rollout.state_dtype and "
            "train.replay_routes are for vLLM. Set rollout.engine=vllm, or remove them."
        )
    # This engine keeps its weights and frees only its batch's memory, which is not worth pausing asynchronous RL for.
    sleeps_by_default = torch.cuda.is_available() and not is_served and not rollout.max_staleness
    return Placement(
        _spec("transformers", rollout, source, dtype, demand, options={}),
        processes=rollout.engines_per_gpu if is_served and rollout.engines_per_gpu != "auto" else 1,
        sleeps=sleeps_by_default if rollout.sleep == "auto" else rollout.sleep,
    )


def _place_vllm(
    rollout: RolloutConfig, source: HFCheckpoint, dtype: str, demand: Demand, trainer: Footprint, served_gpus: int
) -> Placement:
    model = source.architecture
    on_gpu = torch.cuda.is_available()
    ranks = served_gpus or distributed.size()
    if importlib.util.find_spec("vllm") is None:
        raise UserError("vLLM is not installed. Run `pip install vllm`, or set rollout.engine=transformers.")
    problem = engine_tp_problem(rollout.tp, model, served_gpus or distributed.local_size(), ranks)
    if problem:
        raise UserError(problem)
    if rollout.quantization and not distributed.has_fp8():
        raise UserError("This GPU has no FP8; that came with Ada and Hopper. Remove rollout.quantization.")

    memory = engine_memory(rollout, model, demand, trainer, ranks, device_bytes())
    options: dict[str, Any] = {
        # vLLM's Gated DeltaNet kernels have no float32.
        "dtype": "bfloat16" if model.delta_net or rollout.quantization or not on_gpu else dtype,
        "tensor_parallel_size": rollout.tp,
        # At its limit vLLM leaves out the drafts, and a recurrent layer then forgets the last accepted ones.
        "max_model_len": min(demand.max_length + 3 * rollout.drafts, model.max_positions),
        "max_num_seqs": memory.sequences,
        "max_num_batched_tokens": 8192,
        "kv_cache_memory_bytes": int(memory.cache),
        # Given the cache's size, vLLM uses this only to check that as much is free.
        "gpu_memory_utilization": 0.01,
        "enable_prefix_caching": caches_prefixes(model, demand),
        # On a CPU, a sleeping vLLM pauses and drops its cache, but frees no memory.
        "enable_sleep_mode": memory.sleeps and on_gpu,
    }
    if model.delta_net:
        options["mamba_ssm_cache_dtype"] = rollout.state_dtype
    if on_gpu and replayssm_length(model, rollout):
        options["use_replayssm"] = True
        options["replayssm_buffer_len"] = replayssm_length(model, rollout)
    if rollout.max_staleness:
        options["scheduling_policy"] = "priority"
    if model.experts:
        if on_gpu:
            # The other backends rearrange the experts after loading, which a second load would corrupt.
            options["moe_backend"] = "triton"
        options["enable_return_routed_experts"] = demand.routes
        options["enable_expert_parallel"] = rollout.expert_parallel
    spec = _spec("vllm", rollout, source, dtype, demand, options=options | rollout.vllm)
    return Placement(spec, tp=rollout.tp, processes=memory.processes, sleeps=memory.sleeps)
