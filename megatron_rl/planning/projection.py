"""Projections of a step's time, from rates measured on one GPU and an assumed bandwidth between nodes.

Times are in seconds. `prompt` and `response` are lengths in tokens, and `link` is the bytes per second from one GPU to
another node. docs/benchmarks.md says where each rate comes from.
"""

import math
from typing import NamedTuple

from megatron_rl.config import AlgorithmConfig, Config, RolloutConfig
from megatron_rl.config.schema import AUTO_MICRO_BATCH_TOKENS
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.planning import costs
from megatron_rl.planning.engine_memory import processes_per_gpu, replayssm_length
from megatron_rl.planning.layouts import NODE
from model_bridges.architecture import Architecture

# These are derived from benchmarks on one H200.
PEAK_FLOPS_PER_SECOND = 989e12
DENSE_MFU = 0.52
MOE_MFU = 0.31
FORWARD_PASSES_WITH_LORA = 2.3
"""How many forward passes take as long as a forward and a backward pass with LoRA. Without LoRA it is three."""
READ_BYTES_PER_SECOND = 3.9e12
"""The rate at which a decode step reads the weights, and its sequences' keys and values."""
STATE_BYTES_PER_SECOND = 1.8e12
"""The rate at which a decode step works through its sequences' recurrent states."""
DECODING_SECONDS_PER_BLOCK = 23e-6
"""The time that a decode step spends in one transformer block, however little it reads."""
MOE_SECONDS_PER_BLOCK = 38e-6
"""The time that a block with experts adds to that."""
FP8_SECONDS_PER_BLOCK = 15e-6
"""The time that an FP8 engine adds, to quantize the inputs of the block's matrix products."""
STATE_COST_WITHOUT_REPLAYSSM = 1.3
"""The factor by which a recurrent state costs more if every decode step writes it back."""
SAMPLING_OVERHEAD_SECONDS = 0.45
"""The part of a step's sampling that is neither prefill nor decoding."""
LOADING_BYTES_PER_SECOND = 46e9
"""The rate at which a sync loads weights into an engine on the same GPU."""
LOADING_BYTES_PER_SECOND_WITH_LORA = 40e9
"""The same with LoRA, whose adapters are merged into the weights on the way."""
OFFLOADED_WEIGHTS_PER_SECOND = 3e9
UPLOAD_BYTES_PER_SECOND = 50e9
"""The rate at which an offloaded model comes up from page-locked host memory."""

# This is assumed.
MICRO_BATCH_OVERHEAD_TOKENS = 1024
"""What a further micro-batch costs on a GPU, which waits for Python in a small one."""


class _Tree(NamedTuple):
    """The prefix tree of a made-up group, whose responses share their prompt and nothing else."""

    responses: int
    prompt: int
    response: int

    @property
    def tokens(self) -> int:
        return self.prompt + self.responses * self.response

    def flops(self, model: Architecture) -> float:
        """Count the FLOPs of a forward and a backward pass."""
        length = self.prompt + self.response
        pairs = (self.prompt**2 + self.responses * (length**2 - self.prompt**2)) / 2
        predictions = self.responses * self.response
        return costs.training_flops(model, tokens=self.tokens, predictions=predictions, attended_pairs=pairs)


def sampling(
    config: Config, model: Architecture, gpus: int, prompt: int, response: int, *, at_once: int | None = None
) -> float:
    """Return the seconds that `gpus` GPUs take to sample one step's responses.

    `at_once` is the most sequences that one engine decodes together, by default all of its own. An engine that has
    more decodes them in rounds, and each round reads the weights again for every token.
    """
    rollout = config.rollout
    # Engines that share a GPU take turns on it.
    engines_per_gpu = processes_per_gpu(rollout)
    engines = gpus / rollout.tp * engines_per_gpu
    sequences = math.ceil(rollout.prompts_per_step * rollout.group_size / engines)
    batch = min(sequences, at_once or sequences)
    full_rounds, remainder = divmod(sequences, batch)

    mean_length = prompt + response / 2
    seconds_per_token = full_rounds * decode_step(rollout, model, sequences=batch, length=mean_length)
    if remainder:
        seconds_per_token += decode_step(rollout, model, sequences=remainder, length=mean_length)
    decoding = engines_per_gpu * response * seconds_per_token

    # A group's prompt is prefilled once. That is a forward pass, which is a third of what `flops` counts.
    prefill_flops = rollout.prompts_per_step * _Tree(1, prompt=prompt, response=0).flops(model) / 3
    prefill = prefill_flops / gpus / _flops_per_second(model)
    return SAMPLING_OVERHEAD_SECONDS + prefill + decoding


def decode_step(rollout: RolloutConfig, model: Architecture, *, sequences: int, length: float) -> float:
    """Return the seconds in which an engine adds one token to each of `sequences` sequences of `length` tokens."""
    experts_read = None
    if model.experts:
        # The expected number of a layer's experts to which at least one of the sequences is routed.
        unused_share = (1 - model.experts.top_k / model.experts.count) ** sequences
        experts_read = model.experts.count * (1 - unused_share)
    layer_weights = costs.layer_weights(model, costs.all_layers(model), experts=experts_read).total
    layer_bytes = layer_weights if rollout.quantization else 2 * layer_weights
    # The output head is read whole, in bf16. Of the embedding, only a few rows are.
    head_bytes = 2 * model.vocab * model.hidden
    weight_seconds = (layer_bytes + head_bytes) / rollout.tp / READ_BYTES_PER_SECOND

    state_bytes = 0.0
    if model.delta_net:
        itemsize = 4 if rollout.state_dtype == "float32" else 2
        state_bytes = itemsize * model.delta_net.value_rows * model.delta_net.key_dim * model.mixers.count("G")
        if not replayssm_length(model, rollout):
            state_bytes *= STATE_COST_WITHOUT_REPLAYSSM
    # A token has a key and a value in bf16. Heads are replicated if there are more GPUs than heads.
    kv_heads = max(model.attention.kv_heads, rollout.tp)
    kv_bytes = length * 4 * model.attention.head_dim * kv_heads * model.mixers.count("*")
    seconds_per_sequence = state_bytes / STATE_BYTES_PER_SECOND + kv_bytes / READ_BYTES_PER_SECOND
    cache_seconds = sequences * seconds_per_sequence / rollout.tp

    seconds_per_block = DECODING_SECONDS_PER_BLOCK
    if model.experts:
        seconds_per_block += MOE_SECONDS_PER_BLOCK
    if rollout.quantization:
        seconds_per_block += FP8_SECONDS_PER_BLOCK
    return model.blocks * seconds_per_block + weight_seconds + cache_seconds


def update(
    config: Config, model: Architecture, gpus: int, prompt: int, response: int, link: float, *, recomputed: float = 0
) -> dict[str, float]:
    """Return the seconds that each part of one RL step's training takes on `gpus` GPUs.

    The parts are the forward and backward `passes`, the `routing` of tokens to experts on other nodes, the `reduction`
    of gradients, and the `offload`ed optimizer's update. `recomputed` is the fraction of the forward pass that the
    backward pass repeats.
    """
    rollout = config.rollout
    # Responses share the computation of their prompt only within a micro-batch.
    per_tree = 1
    if config.train.share_prefixes:
        per_micro_batch = (config.train.micro_batch_tokens - prompt) // response
        per_tree = max(1, min(rollout.group_size, per_micro_batch))
    tree = _Tree(per_tree, prompt=prompt, response=response)
    trees = rollout.prompts_per_step * rollout.group_size / per_tree
    updates = config.train.updates_per_step
    return _training(config, model, tree, trees=trees, updates=updates, gpus=gpus, link=link, recomputed=recomputed)


def critic_update(
    config: Config, critic: Architecture, gpus: int, *, prompt: int, response: int, link: float, recomputed: float
) -> float:
    """Return the seconds that a critic takes in one step: a forward pass for its values, and then its updates."""
    # The critic has no reference model, and its own number of updates.
    its_config = config.model_copy(
        update={"algorithm": AlgorithmConfig(), "train": TrainerSettings.of_critic(config).train}
    )
    parts = update(its_config, critic, gpus, prompt, response, link, recomputed=recomputed)
    forward_pass = parts["passes"] / (_forward_passes(its_config) + recomputed)
    return forward_pass + config.critic.epochs * sum(parts.values())


def sft_update(
    config: Config,
    model: Architecture,
    *,
    gpus: int,
    conversations: int,
    tokens: int,
    link: float,
    recomputed: float = 0,
) -> dict[str, float]:
    """Return `update`'s parts for one supervised step, whose conversations have `tokens` tokens, all with a loss."""
    conversation = _Tree(1, prompt=0, response=tokens)
    return _training(
        config, model, conversation, trees=conversations, updates=1, gpus=gpus, link=link, recomputed=recomputed
    )


def _training(
    config: Config,
    model: Architecture,
    tree: _Tree,
    *,
    trees: float,
    updates: int,
    gpus: int,
    link: float,
    recomputed: float,
) -> dict[str, float]:
    """Return the seconds of each part of training on `trees` prefix trees like `tree`, in `updates` updates."""
    parallel = config.parallel
    step_tokens = trees * tree.tokens

    further_passes = recomputed
    if config.needs_reference:
        further_passes += 1
    # `flops` counts a forward and a backward pass with all gradients, which cost three forward passes.
    step_flops = trees * tree.flops(model) / 3 * (_forward_passes(config) + further_passes)
    micro_batch_tokens = max(tree.tokens, config.train.micro_batch_tokens)
    micro_batches = math.ceil(step_tokens / micro_batch_tokens)
    # The measured rates include the overhead of micro-batches of the default size.
    further_per_token = max(0, 1 / micro_batch_tokens - 1 / AUTO_MICRO_BATCH_TOKENS)
    step_flops *= 1 + MICRO_BATCH_OVERHEAD_TOKENS * further_per_token
    # Each data-parallel replica's pipeline idles for `pp - 1` micro-batches.
    idle_micro_batches = (parallel.pp - 1) * gpus / (parallel.tp * parallel.pp * parallel.cp)
    bubble_factor = 1 + idle_micro_batches / micro_batches
    seconds = {"passes": step_flops / gpus / _flops_per_second(model) * bubble_factor}

    if model.experts and parallel.ep > NODE:
        # A token's bf16 hidden state goes to its experts and back in every pass. The backward pass is one trip.
        moe_layers = costs.all_layers(model).count("E")
        one_way_bytes = step_tokens / gpus * moe_layers * model.experts.top_k * 2 * model.hidden
        round_trips = 2 + further_passes
        fraction_on_other_nodes = 1 - NODE / parallel.ep
        seconds["routing"] = one_way_bytes * 2 * round_trips * fraction_on_other_nodes / link

    lora_rank = config.model.lora_rank
    trained = costs.layer_weights(model, costs.all_layers(model), lora_rank=lora_rank)
    dense_weights = trained.dense if lora_rank else trained.dense + costs.vocabulary_weights(model)
    reduced_weights = dense_weights / parallel.tp / parallel.pp
    if gpus > parallel.ep * parallel.pp:  # Otherwise only one rank holds each expert.
        reduced_weights += trained.routed / parallel.ep / parallel.pp
    # A float32 gradient is reduced, and a bf16 weight is gathered.
    seconds["reduction"] = (4 + 2) * reduced_weights / link

    if config.optimizer.is_offloaded:
        seconds["offload"] = updates * (dense_weights + trained.routed) / gpus / OFFLOADED_WEIGHTS_PER_SECOND
    return seconds


def _forward_passes(config: Config) -> float:
    """Return how many forward passes take as long as a forward and a backward pass."""
    return FORWARD_PASSES_WITH_LORA if config.model.lora_rank else 3


def _flops_per_second(model: Architecture) -> float:
    """Return the rate at which one GPU computes the model's forward and backward passes."""
    return PEAK_FLOPS_PER_SECOND * (MOE_MFU if model.experts else DENSE_MFU)


def sync(config: Config, model: Architecture, link: float, *, is_remote: bool = False) -> float:
    """Return the seconds that a weight sync takes.

    A worker's shard crosses its link at most once, and is then loaded. For a server it crosses a second link, because
    a trainer rank gathers it first.
    """
    shard_bytes = 2 * costs.parameters(model) / config.rollout.tp
    links = 2 if is_remote else 1
    loading_rate = LOADING_BYTES_PER_SECOND_WITH_LORA if config.model.lora_rank else LOADING_BYTES_PER_SECOND
    return links * shard_bytes / link + shard_bytes / loading_rate
