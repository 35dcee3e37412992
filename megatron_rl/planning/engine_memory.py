"""Estimates of a vLLM engine's GPU memory, and the choice of its cache size, its batch size and whether it sleeps.

Sizes are in bytes on one GPU, unless a docstring says otherwise.
"""

import math
from dataclasses import dataclass

import torch

from megatron_rl.config import RolloutConfig
from megatron_rl.planning.costs import GIB, encoder_parameters, mtp_parameters, parameters, vocabulary_weights
from megatron_rl.planning.memory import COMMUNICATOR_BYTES, USABLE, Footprint
from model_bridges.architecture import Architecture
from model_bridges.runtime import distributed

PROCESS_BYTES = 1.25 * GIB
"""The CUDA context and the workspaces of one vLLM process. They stay allocated while it sleeps, as its graphs do."""
GRAPH_BYTES_PER_TOKEN = 2.75 * (1 << 20)
"""The memory of all CUDA graphs, for each token in the largest one. It was the same for the 2B, the 4B and the 9B."""
MAX_GRAPH_TOKENS = 512
"""vLLM's default limit on `max_cudagraph_capture_size`."""
DRAFT_GRAPHS_FACTOR = 1.75
"""How many times as much memory the graphs take if those of the draft model are among them."""
ACTIVATION_BYTES = 0.8 * GIB
"""The activations of a vLLM process while it samples without draft tokens."""
MAX_SEQUENCES = 256
"""The most sequences that one engine decodes at once."""
SMALL_MODEL_BYTES = 5 * GIB
"""An engine whose bf16 weights are smaller than this decodes twice as many sequences."""
MIN_CACHE_BYTES = GIB / 8
REPLAYSSM_LENGTH = 16
"""The tokens that vLLM's ReplaySSM buffers between two writes of a recurrent state."""
REPLAYSSM_MAX_DRAFTS = 7
"""ReplaySSM is on by default with up to this many draft tokens."""


@dataclass(frozen=True)
class Demand:
    """The sampling work that all engines together must be able to do."""

    sequences: int
    """The most sequences that are sampled at once."""
    prompt_tokens: int
    """The tokens in the longest prompt that is known."""
    max_length: int
    """The most tokens in a sequence, with its prompt."""
    images: bool = False
    """Whether the engines need the vision encoder."""
    routes: bool = False
    """Whether the engines report each token's experts, for router replay."""
    turns: int = 1
    """The most replies in an episode."""


@dataclass(frozen=True, kw_only=True)
class EngineMemory:
    """The vLLM processes on one GPU, and their memory. `EngineMemory()` stands for a GPU without an engine."""

    processes: int = 0
    sequences: int = 0
    """The sequences that each process decodes at once."""
    weights: float = 0
    """The bytes of each process's weights."""
    cache: float = 0
    """The bytes of each process's cache, for keys, values and recurrent states."""
    cache_share: float = 1
    """The cache's size as a fraction of what all sequences would take at their full length."""
    sequences_in_cache: int = 0
    """The sequences of full length that each process's cache holds."""
    sleeps: bool = False
    """Whether the processes free their weights and cache during training."""
    overhead: float = 0
    """The bytes of each process that stay allocated while it sleeps, such as its CUDA graphs and NCCL's buffers."""
    activations: float = 0
    """The bytes of each process's activations while it samples."""

    @property
    def total(self) -> float:
        """The bytes of all processes while they sample."""
        return self.processes * (self.overhead + self.weights + self.cache + self.activations)

    @property
    def while_syncing(self) -> float:
        """The bytes of all processes when they have woken for a sync, and have no cache yet."""
        return self.processes * (self.overhead + self.weights)

    @property
    def while_training(self) -> float:
        """The bytes of all processes while the trainer runs."""
        if self.sleeps:
            return self.processes * self.overhead
        return self.total


def engine_memory(
    rollout: RolloutConfig, model: Architecture, demand: Demand, trainer: Footprint, ranks: int, memory: float | None
) -> EngineMemory:
    """Size the engines that share a GPU with `trainer`. The cache gets what the sequences need, or what is left.

    `ranks` is the number of GPUs that run engines. `memory` is the bytes of one GPU, or None on a CPU.
    """
    processes = processes_per_gpu(rollout)
    weight_count = _weight_count(rollout, model, demand)
    weights = _weight_bytes(rollout, model, weight_count)

    # Every GPU of a tensor-parallel engine works on all of the engine's sequences.
    sequences_per_gpu = math.ceil(demand.sequences * rollout.tp / ranks)
    is_small = 2 * weight_count < SMALL_MODEL_BYTES
    max_sequences = 2 * MAX_SEQUENCES if is_small else MAX_SEQUENCES
    sequences = min(max_sequences, math.ceil(sequences_per_gpu / processes))

    communicators = COMMUNICATOR_BYTES * _communicator_count(rollout, model)
    overhead = PROCESS_BYTES + _graph_bytes(rollout, sequences) + communicators
    activations = _activation_bytes(rollout, model, sequences)
    prefix_cache = caches_prefixes(model, demand)

    def sequence_bytes(length: int) -> float:
        return _cache_bytes(model, rollout, length, prefix_cache=prefix_cache)

    min_cache = max(MIN_CACHE_BYTES, 2 * sequence_bytes(demand.max_length))
    full_sequence_bytes = sequence_bytes(demand.prompt_tokens + rollout.max_new_tokens)
    wanted_cache = max(min_cache, sequences * full_sequence_bytes)

    # `free` is the memory that is left for the caches of all processes.
    if memory:
        free = USABLE * memory - processes * (overhead + weights + activations)
        beside_trainer = free - max(trainer.peak, trainer.loading)
        sleeps = _sleeps(rollout, both_fit=beside_trainer >= processes * wanted_cache)
        free -= trainer.while_sampling if sleeps else max(trainer.min_peak, trainer.loading)
    else:
        free = processes * float(GIB)
        sleeps = _sleeps(rollout, both_fit=True)
    cache = rollout.vllm.get("kv_cache_memory_bytes") or max(min_cache, min(wanted_cache, free // processes))

    # vLLM refuses to run more sequences at once than it has recurrent states for.
    states_in_cache = int(cache / sequence_bytes(0))
    return EngineMemory(
        processes=processes,
        sequences=max(1, min(sequences, states_in_cache)),
        weights=weights,
        cache=cache,
        cache_share=min(1, cache / wanted_cache),
        sequences_in_cache=int(cache // full_sequence_bytes),
        sleeps=sleeps,
        overhead=overhead,
        activations=activations,
    )


def processes_per_gpu(rollout: RolloutConfig) -> int:
    """Return the number of engines that share each GPU."""
    return 1 if rollout.engines_per_gpu == "auto" else rollout.engines_per_gpu


def _weight_count(rollout: RolloutConfig, model: Architecture, demand: Demand) -> float:
    """Count the weights that an engine loads, over all of its GPUs."""
    count = parameters(model)
    if demand.images:
        count += encoder_parameters(model.vision)
    if rollout.drafts:
        count += mtp_parameters(model)
    return count


def _weight_bytes(rollout: RolloutConfig, model: Architecture, weight_count: float) -> float:
    """Return the bytes of an engine's weights on each of its GPUs."""
    size = 2 * weight_count  # In bf16.
    if rollout.quantization:
        # In FP8 the layers' matrices take one byte less per weight. The embedding and the output head stay in bf16.
        size -= parameters(model) - vocabulary_weights(model)
    if rollout.drafts:
        # Draft tokens come from a copy of the output head, at one byte per weight.
        size += model.vocab * model.hidden
    return size / rollout.tp


def _graph_bytes(rollout: RolloutConfig, sequences: int) -> float:
    """Return the bytes of a process's CUDA graphs. vLLM captures batches of up to twice a decode step's tokens."""
    tokens = min(MAX_GRAPH_TOKENS, 2 * sequences * (1 + rollout.drafts))
    size = GRAPH_BYTES_PER_TOKEN * tokens
    return DRAFT_GRAPHS_FACTOR * size if rollout.drafts else size


def _activation_bytes(rollout: RolloutConfig, model: Architecture, sequences: int) -> float:
    """Return the bytes of a process's activations. Checking draft tokens takes float32 logits for each position."""
    if not rollout.drafts:
        return ACTIVATION_BYTES
    return ACTIVATION_BYTES + 4 * model.vocab * sequences * (1 + rollout.drafts)


def _sleeps(rollout: RolloutConfig, *, both_fit: bool) -> bool:
    """Return whether the engine sleeps during training. `both_fit` says whether it fits beside the trainer's peak."""
    if rollout.sleep == "auto":
        return not both_fit
    return rollout.sleep


def _communicator_count(rollout: RolloutConfig, model: Architecture) -> int:
    """Count the NCCL communicators that each of an engine's workers opens.

    vLLM opens one for its tensor-parallel group. For an MoE model it opens another for the expert-parallel group,
    whether or not `rollout.expert_parallel` is set.
    """
    if rollout.tp == 1:
        return 0
    return 2 if model.experts else 1


def likely_processes(rollout: RolloutConfig) -> int:
    """Return the number of vLLM processes that this rank will start. This needs no knowledge of the model."""
    starts_vllm = rollout.is_colocated and rollout.uses_vllm(on_gpus=torch.cuda.is_available())
    is_first_rank_of_engine = distributed.rank() % rollout.tp == 0
    if starts_vllm and is_first_rank_of_engine:
        return processes_per_gpu(rollout)
    return 0


def engine_tp_problem(tp: int, model: Architecture, local_ranks: int, ranks: int) -> str | None:
    """Return why `rollout.tp=tp` cannot work with `local_ranks` ranks per node and `ranks` in all, or None."""
    counts = {"attention heads": model.attention.heads}
    # An engine takes either several whole nodes, or a part of one node.
    if tp % local_ranks == 0:
        counts["ranks"] = ranks
    else:
        counts["ranks on this node"] = local_ranks
    if model.delta_net:
        counts["Gated DeltaNet key heads"] = model.delta_net.key_heads
    for name, count in counts.items():
        if count % tp:
            return f"rollout.tp={tp} does not divide the {count} {name}. Choose a divisor."
    return None


def caches_prefixes(model: Architecture, demand: Demand) -> bool:
    """Return whether vLLM's prefix cache is turned on."""
    # vLLM stores the routes for router replay under the prefix cache's hashes.
    if demand.routes or model.delta_net is None:
        return True
    # A hybrid model's cache blocks are as large as a recurrent state, so short prompts never fill one. The cache also
    # shortens multi-step decoding, which costs about what one more prefill does.
    longest = demand.max_length if demand.turns > 2 else demand.prompt_tokens
    return longest >= 2 * _block_tokens(model, RolloutConfig(vllm_optimizations=False))


def replayssm_length(model: Architecture, rollout: RolloutConfig) -> int:
    """Return the length of ReplaySSM's buffers on a GPU, or 0 where it is not used.

    ReplaySSM is vLLM's Gated DeltaNet kernel that buffers each token's update, and writes the state back only when the
    buffer is full. Draft tokens then need no states of their own. It has run with the head size of all Qwen3.5 sizes.
    """
    shape = model.delta_net
    if shape is None:
        return 0
    has_tested_heads = shape.key_dim == shape.value_dim == 128
    is_usable = shape.has_replayssm and has_tested_heads
    by_default = rollout.vllm_optimizations and is_usable and rollout.drafts <= REPLAYSSM_MAX_DRAFTS
    if not rollout.vllm.get("use_replayssm", by_default):
        return 0
    return rollout.vllm.get("replayssm_buffer_len", REPLAYSSM_LENGTH)


def recurrent_state_bytes(model: Architecture, rollout: RolloutConfig) -> int:
    """Return the bytes that one Gated DeltaNet layer keeps for a sequence, over all of an engine's GPUs."""
    shape = model.delta_net
    assert shape is not None
    itemsize = getattr(torch, rollout.state_dtype).itemsize
    state = itemsize * shape.value_rows * shape.key_dim
    # The convolution's latest inputs, in bf16.
    convolution = 2 * (shape.conv_width - 1 + rollout.drafts) * (2 * shape.key_rows + shape.value_rows)
    buffered_tokens = replayssm_length(model, rollout)
    if not buffered_tokens:
        return state + convolution
    if rollout.drafts:
        buffered_tokens += 1 + rollout.drafts
    # A buffered token has a key and an update of the value, and a float32 decay for each head.
    token_bytes = itemsize * (shape.key_rows + shape.value_rows) + 4 * shape.value_heads
    buffer_position_bytes = 8
    return state + convolution + buffered_tokens * token_bytes + buffer_position_bytes


def _block_tokens(model: Architecture, rollout: RolloutConfig) -> int:
    """Return the tokens in a cache block. vLLM makes a hybrid model's blocks large enough for a recurrent state."""
    if model.delta_net is None:
        return 16
    state_tokens = recurrent_state_bytes(model, rollout) / _kv_bytes_per_token(model)
    return 128 * math.ceil(state_tokens / 128)


def _kv_bytes_per_token(model: Architecture) -> int:
    """Return the bytes of a token's bf16 key and value in one attention layer, over all of an engine's GPUs."""
    return 4 * model.attention.kv_rows


def _cache_bytes(model: Architecture, rollout: RolloutConfig, length: int, *, prefix_cache: bool) -> float:
    """Return the bytes of cache that one sequence of `length` tokens takes on one GPU."""
    block_tokens = _block_tokens(model, rollout)
    attention_layers = model.mixers.count("*")
    if rollout.drafts:
        attention_layers += 1  # The MTP layer's.
    attention_blocks = attention_layers * (length // block_tokens + 2)

    # Each recurrent state takes one block. The prefix cache keeps the state at the last block boundary, beside the
    # running one.
    states_per_layer = 2 if prefix_cache else 1
    if not replayssm_length(model, rollout):
        states_per_layer += rollout.drafts
    state_blocks = model.mixers.count("G") * states_per_layer

    # Key-value heads are replicated if there are more GPUs than heads.
    shards = min(rollout.tp, model.attention.kv_heads)
    return (attention_blocks + state_blocks) * block_tokens * _kv_bytes_per_token(model) / shards
