"""The `rollout` section: how responses are sampled, and by which inference engines."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from megatron_rl.config.section import Auto, Probability, Section, ServerAddress

MAX_GROUP_SIZE = 1 << 16
MAX_SEQUENCES = 1 << 22
"""The most sequences in a step. There is a limit because every rank holds the metadata of all of them."""

DEFAULT_MASK_TOKENS = 256
"""The top-k that bounds a sampling mask if only top-p is set. vLLM's top-k kernel is fastest up to this size."""
MAX_MASK_TOKENS = 1024


class RolloutConfig(Section):
    """How responses are sampled, and the inference engines that sample them."""

    engine: Literal["auto", "vllm", "remote", "transformers", "replay"] = "auto"
    """What samples the responses. `auto` is vLLM on a GPU, and transformers elsewhere. `remote` uses the servers that
    `megatron-rl serve` runs. `replay` samples nothing, and reads `rollout.replay_path`."""
    prompts_per_step: PositiveInt = 32
    """The number of prompts in one training step, over all ranks."""
    group_size: int = Field(default=8, gt=0, le=MAX_GROUP_SIZE)
    """The number of responses that are sampled for each prompt. Together they are the prompt's group."""
    max_new_tokens: int = Field(default=4096, gt=0, le=1 << 24)
    """The most tokens in a response. In a multi-turn episode, this covers all replies and observations in one context.
    If unset, it is 16,384 with thinking and 4,096 without, or less if the model's context is too short for that."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature. The trainer computes its log-probs at the same temperature."""
    top_p: Probability = 1.0
    """The threshold of nucleus (top-p) sampling. 1 turns it off."""
    top_k: NonNegativeInt = 0
    """Sample only among the N likeliest tokens. 0 turns this off."""
    sampling_mask: bool = True
    """With `rollout.top_p` or `rollout.top_k`, the engine records the tokens that they keep, and the trainer normalises
    its probabilities over those. If `rollout.top_k` is 0, training then samples with a top-k of 256, which bounds the
    record."""
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default=[])
    """Strings that end a reply. The token that completes such a string is the last one that is sampled and trained
    on."""
    speculative_tokens: NonNegativeInt | Auto = "auto"
    """The most draft tokens per decode step in speculative decoding, which vLLM does with the model's multi-token
    prediction (MTP) layer. 0 turns it off. `auto` is 3 for vLLM on GPUs, if the model has that layer and memory
    allows. Otherwise `auto` is 0."""
    adaptive_drafts: bool = True
    """Whether each decode step has the number of draft tokens that is fastest, by the times and acceptance that the
    engine measures. With `false`, every step has `rollout.speculative_tokens`."""
    quantization: Literal["fp8"] | None = None
    """With `fp8`, vLLM computes in FP8, and the weights are quantized at every weight sync. `algorithm.correction` then
    defaults to `truncate`."""
    state_dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    """The data type in which vLLM stores the recurrent state of the Gated DeltaNet layers."""
    ignore_eos: bool = False
    """Keep sampling past the end-of-sequence token, up to `rollout.max_new_tokens`. This is for benchmarks."""
    max_staleness: NonNegativeInt = 0
    """Asynchronous RL: sampling may run N steps ahead of training, so a token may come from weights that are N steps
    old. 0 is on-policy."""
    replay_path: Path | None = None
    """For `engine: replay`, a JSONL file of recorded trajectories, or a folder of such files, like a run's
    `rollouts/`."""
    max_logprob_gap: PositiveFloat | None = 0.2
    """Stop the run if an engine's log-probs differ from the trainer's by more than this on average. The run also stops
    if the gap is far larger than that of other engines or earlier steps. `null` turns both checks off."""
    tp: PositiveInt = 1
    """vLLM's tensor-parallel size. It is independent of `parallel.tp`."""
    expert_parallel: bool = False
    """For an MoE model, give each of an engine's GPUs some whole experts instead of a slice of every expert."""
    engines_per_gpu: Annotated[int, Field(gt=0, le=64)] | Auto = "auto"
    """The number of vLLM processes that share one GPU. `auto` is 1."""
    sleep: bool | Auto = "auto"
    """Free the engine's GPU memory while the trainer runs. `auto` does so unless both fit on the GPU at once."""
    vllm: dict[str, Any] = Field(default={})
    """More arguments for vLLM's `EngineArgs`. They override those that megatron-rl sets."""
    vllm_optimizations: bool = True
    """Set this to `false` to debug with all of megatron-rl's optimizations of vLLM turned off. Sampling is then several
    times slower."""
    servers: list[ServerAddress] = Field(default=[])
    """For `engine: remote`, the rollout servers, each as `host:port`. If empty, the run uses those that `megatron-rl
    serve` has registered in `output_dir`."""
    transport: Literal["auto", "broadcast", "folder"] = "auto"
    """How new weights reach the rollout servers. `broadcast` sends them over the network, and `folder` writes them into
    `output_dir`. `auto` is an NCCL broadcast between GPUs, and `folder` otherwise."""
    engine_timeout: PositiveFloat = 1200
    """The seconds that an engine may take to start, or stay silent, before it counts as lost."""
    max_retries: NonNegativeInt = 3
    """How many times a request or a weight sync is retried after an engine is lost."""

    def uses_vllm(self, *, on_gpus: bool) -> bool:
        """Return whether vLLM samples. The servers of a `remote` run choose their engine as `auto` does."""
        return self.engine == "vllm" or (self.engine in ("auto", "remote") and on_gpus)

    @property
    def is_colocated(self) -> bool:
        """Whether the run starts engines of its own, on its ranks' devices."""
        return self.engine not in ("remote", "replay")

    @property
    def drafts(self) -> int:
        """The draft tokens per decode step. `auto` counts as 0 until it has been replaced."""
        return 0 if self.speculative_tokens == "auto" else self.speculative_tokens

    @property
    def truncates(self) -> bool:
        """Whether top-p or top-k is on."""
        return self.top_p < 1 or self.top_k > 0

    @property
    def records_masks(self) -> bool:
        """Whether the responses that are trained on have sampling masks."""
        return self.truncates and self.sampling_mask

    @property
    def training_top_k(self) -> int:
        """The top-k of the responses that are trained on."""
        return self.top_k or (DEFAULT_MASK_TOKENS if self.records_masks else 0)

    @property
    def sequences_in_flight(self) -> int:
        """The most sequences that are being sampled at once, over all engines."""
        return self.prompts_per_step * self.group_size * (1 + self.max_staleness)

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if self.sequences_in_flight > MAX_SEQUENCES:
            raise ValueError(
                f"prompts_per_step x group_size x (1 + max_staleness) is {self.sequences_in_flight:,} sequences at "
                f"once, over the limit of {MAX_SEQUENCES:,}; lower one of them"
            )
        if self.sampling_mask and self.top_k > MAX_MASK_TOKENS:
            raise ValueError(
                f"a sampling mask holds at most {MAX_MASK_TOKENS:,} tokens; lower top_k, or set sampling_mask=false"
            )
        if self.records_masks and self.vllm.get("logprobs_mode", "processed_logprobs") != "processed_logprobs":
            raise ValueError("sampling masks need processed log-probs; remove vllm.logprobs_mode")
        return self
