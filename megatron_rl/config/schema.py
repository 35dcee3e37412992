"""The whole config, and the sections that have no module of their own.

docs/config.md is generated from the docstrings of the sections and their keys, so write those for users.
"""

import posixpath
import zlib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from megatron_rl.config.algorithm import AlgorithmConfig, with_preset
from megatron_rl.config.critic import CriticConfig
from megatron_rl.config.data import DataConfig
from megatron_rl.config.data_sets import SetConfig, resolve_data_sets
from megatron_rl.config.endpoint import EndpointConfig
from megatron_rl.config.preference import PreferenceConfig
from megatron_rl.config.rollout import MAX_GROUP_SIZE, MAX_SEQUENCES, RolloutConfig
from megatron_rl.config.section import Auto, Probability, Section
from megatron_rl.config.tasks import EnvConfig, RewardConfig, SandboxConfig
from megatron_rl.config.teacher import ReferenceConfig, TeacherConfig
from megatron_rl.utils import plugins

Beta = Annotated[float, Field(ge=0, lt=1)]
type OutputHeadKind = Literal["lm", "score", "value"]
"""What a model predicts: the next token, a reward model's score, or a critic's value."""
AUTO_MICRO_BATCH_TOKENS = 16384
"""The value of `train.max_tokens_per_microbatch=auto` where memory is no limit."""


class ModelConfig(Section):
    """The model to train, which is also called the policy."""

    path: str = Field(min_length=1)
    """The model to start from: a Hugging Face folder or hub id, a megatron-rl checkpoint or run folder, or
    `builtin:tiny`."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """The data type that the model computes in. Master weights and gradients are always float32."""
    lora_rank: int = Field(default=0, ge=0, le=65536)
    """The rank of the LoRA adapters. 0 turns LoRA off and trains all weights."""
    lora_alpha: PositiveFloat | None = None
    """The adapters' output is scaled by `lora_alpha / lora_rank`. If unset, it is twice the rank."""
    lora_targets: Annotated[list[str], Field(min_length=1)] | None = None
    """The modules that get an adapter, as PEFT names them, such as `[q_proj, v_proj]`. If unset, every linear layer."""
    adapter: Annotated[str, Field(min_length=1)] | None = None
    """A LoRA adapter for `model.path` to continue from: a PEFT folder, or a LoRA run or checkpoint. The run takes its
    rank, alpha and targets."""
    linear: Literal["megatron", "transformer_engine"] = "megatron"
    """The library that implements the linear layers. Checkpoints are the same with both."""
    fp8: bool = False
    """Do the linear layers' matrix multiplications in FP8. The weights stay in bf16."""
    train_vision: bool = False
    """Train the vision encoder too. By default it is frozen."""
    trust_remote_code: bool = False
    """Allow a tokenizer that comes as Python code in the model's folder."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        has_lora = self.lora_rank or self.adapter
        if self.lora_targets and not has_lora:
            raise ValueError("model.lora_targets needs model.lora_rank")
        if self.fp8 and (self.dtype != "bfloat16" or has_lora):
            raise ValueError("model.fp8 needs model.dtype=bfloat16, and does not work with LoRA")
        if has_lora and self.linear != "megatron":
            raise ValueError("LoRA needs model.linear=megatron, which adds an adapter's term before rounding")
        return self


class OptimizerConfig(Section):
    """The AdamW optimizer and its learning rate schedule."""

    lr: NonNegativeFloat = 1e-6
    """The peak learning rate. If unset, it is 1e-6 for RL, 1e-5 for `sft` and `reward-model`, and 1e-6 for `dpo`.
    With LoRA, those are 5e-5, 1e-4 and 1e-5."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates for its first and second moments."""
    eps: PositiveFloat = 1e-8
    """The epsilon that AdamW adds to its denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decoupled weight decay. It does not apply to vectors, such as norms, biases and `A_log`."""
    clip_grad: NonNegativeFloat = 1.0
    """Gradients are clipped to this global norm. 0 turns clipping off."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps of linear warm-up. Step n of the warm-up uses `lr * n / warmup_steps`."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays after the warm-up."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate at which the `linear` and `cosine` schedules end."""
    mtp_lr: NonNegativeFloat | None = None
    """A constant learning rate for the multi-token prediction layer. If unset, the layer has the policy's rate. With
    `train.mtp_weight=auto` and without LoRA, it has ten times `optimizer.lr` instead, up to 3e-4."""
    offload: bool | Auto = "auto"
    """Keep the master weights and Adam's moments in host memory, which saves GPU memory. `auto` does so if the run fits
    only then, or is faster with the memory that this frees."""
    overlap: bool = True
    """Overlap the communication between data- and context-parallel ranks with computation. Gradients are then reduced
    during the last backward pass, and weights are gathered during the update."""
    kernel: Literal["torch", "megatron"] = "torch"
    """The library that implements fused AdamW. `megatron` uses Transformer Engine, or else Apex. Checkpoints are the
    same with both."""

    @property
    def is_offloaded(self) -> bool:
        """Whether the state is in host memory. An `auto` that no plan has replaced means no."""
        return self.offload is True


class ParallelConfig(Section):
    """How the trainer divides the model over its ranks. The ranks that `tp x pp x cp` leaves over are data parallel."""

    tp: PositiveInt = 1
    """The tensor-parallel size. It may exceed the number of key-value heads."""
    pp: PositiveInt = 1
    """The pipeline-parallel size."""
    cp: PositiveInt = 1
    """The context-parallel size, which is the number of ranks that each sequence is split over."""
    ep: PositiveInt = 1
    """The expert-parallel size, for MoE models."""
    sequence: bool | Auto = "auto"
    """Whether to use sequence parallelism. `auto` turns it on whenever `parallel.tp` is above 1."""
    interleave: PositiveInt = 1
    """The number of pipeline stages on each rank. Megatron calls this the virtual pipeline size."""
    stage_layers: list[PositiveInt] | None = None
    """The number of layers in each of the `pp * interleave` pipeline stages. If unset, the layers are divided as evenly
    as possible."""
    timeout: PositiveFloat = 1500
    """If a rank is silent for N seconds, or no rank makes progress for that long, the job ends with an error that names
    the rank."""


class TrainConfig(Section):
    """How long to train, and how the trainer computes a step."""

    steps: PositiveInt | None = None
    """The number of steps to train for. If neither this nor `train.epochs` is set, RL takes 100 steps and `sft` takes
    one epoch."""
    epochs: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """The number of epochs to train for. If `train.steps` is set too, the run ends at whichever comes first."""
    updates_per_step: PositiveInt = 1
    """The number of mini-batches that a step's samples are divided into. Each mini-batch is one optimizer update."""
    max_tokens_per_microbatch: PositiveInt | Auto = "auto"
    """The most tokens in one micro-batch. A longer sample gets a micro-batch to itself. `auto` is 16,384, or less if
    GPU memory is short."""
    share_prefixes: bool = True
    """Compute a prefix that several samples have in common, such as a group's prompt, only once."""
    recompute: bool | Auto = "auto"
    """Save memory by recomputing activations in the backward pass (activation checkpointing). `auto` recomputes only as
    much as memory requires: first the cheap operations, then whole layers, and last of all each layer twice."""
    replay_routes: bool = False
    """Router replay: the trainer sends each token to the experts that vLLM chose for it. If unset, it is on for an MoE
    model that samples with vLLM."""
    max_idle_steps: NonNegativeInt = 10
    """Save a checkpoint and stop after N steps in a row that teach the model nothing. If that is because every response
    was correct, the run counts as finished. 0 never stops."""
    mtp_weight: NonNegativeFloat | Auto = "auto"
    """The weight of the loss of the model's multi-token prediction (MTP) layer. Above 0, every step trains that layer
    too, which does not change the policy's update. 0 freezes it. With speculative decoding, `auto` trains it in those
    steps in which that saves time, if memory allows."""
    stream_groups: bool | Auto = "auto"
    """Compute the gradients of finished groups while the other groups are still being sampled. `auto` does so with
    `rollout.engine: remote`."""
    offload_reference: bool | Auto = "auto"
    """Keep the reference model in host memory between its forward passes. `auto` does so if the run fits only then, or
    is faster with the memory that this frees."""
    offload_weights: bool | Auto = "auto"
    """Keep the trainer's weights in host memory while the engine samples, so that the GPU holds only one copy of the
    model. The engine then sleeps during the update. `auto` does so if the run fits only then, or is clearly faster with
    the larger cache."""

    @property
    def micro_batch_tokens(self) -> int:
        """The most tokens in a micro-batch. An `auto` that no plan has replaced means its largest value."""
        tokens = self.max_tokens_per_microbatch
        return AUTO_MICRO_BATCH_TOKENS if tokens == "auto" else tokens

    @property
    def always_trains_mtp(self) -> bool:
        """Whether the user has asked for the MTP layer to be trained in every step."""
        return self.mtp_weight not in ("auto", 0)

    def trains_mtp(self, *, engines_draft: bool) -> bool:
        """Return whether the MTP layer has gradients and optimizer state, in a run with or without draft tokens."""
        return engines_draft if self.mtp_weight == "auto" else self.mtp_weight > 0

    @property
    def is_reference_offloaded(self) -> bool:
        """Whether the reference waits in host memory. An `auto` that no plan has replaced means no."""
        return self.offload_reference is True

    @property
    def are_weights_offloaded(self) -> bool:
        """Whether the weights wait in host memory during sampling. An `auto` that no plan has replaced means no."""
        return self.offload_weights is True


class SftConfig(Section):
    """Supervised fine-tuning, with the `sft` command."""

    batch_size: int = Field(default=32, gt=0, le=MAX_SEQUENCES)
    """The number of conversations in one step, over all ranks."""
    max_tokens: PositiveInt = 16384
    """The most tokens that a conversation may have, also in `dpo` and `reward-model`. `data.overlong_prompts` says
    what happens to a longer one."""


class EvalConfig(Section):
    """Evaluation on the held-out data, both during training and with the `eval` command."""

    every: NonNegativeInt = 20
    """Evaluate every N steps, and after the last step. 0 evaluates only after the last step."""
    before_training: bool = True
    """Also evaluate the model before the first step."""
    samples: int = Field(default=1, gt=0, le=MAX_GROUP_SIZE)
    """The number of responses that are sampled for each prompt. This is the k of mean@k and pass@k."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature, where 0 is greedy decoding. If unset, it is 0.6 for a model that thinks. For another
    model it is `rollout.temperature` if `eval.samples` is above 1, and otherwise 0."""
    top_p: Probability = 1.0
    """The threshold of nucleus (top-p) sampling. 1 turns it off. If this and `eval.temperature` are unset, it is 0.95
    for a model that thinks."""
    top_k: NonNegativeInt = 0
    """Sample only among the N likeliest tokens. 0 turns this off. If this and `eval.temperature` are unset, it is 20
    for a model that thinks."""
    max_prompts: PositiveInt | None = None
    """Evaluate only on the first N prompts of each data set."""
    exclude_from_training: bool | None = None
    """Do not train on rows whose prompts are also in the held-out data, unless `data.train` and `data.eval` name the
    same source. If unset, it is on for a new run."""
    endpoints: dict[str, EndpointConfig] = Field(default={})
    """Models behind OpenAI-compatible APIs, by the names that `eval --models` takes for them."""


class CheckpointConfig(Section):
    """When checkpoints are saved, and which of them are kept."""

    every: NonNegativeInt = 50
    """Save every N steps, and after the last step. 0 saves only after the last step."""
    every_minutes: PositiveFloat | None = 30
    """Also save after any step that ends N minutes or more after the previous save. This limits the work that a crash
    can lose. `null` turns it off."""
    keep: NonNegativeInt = 3
    """Keep the newest N checkpoints, or all of them with 0. Lowering this value does not delete older checkpoints
    early: each is kept by the value that it was saved with."""
    keep_best: str | None = None
    """The name of a metric in `eval.jsonl`, such as `accuracy`. The step with its best value is saved, kept, and
    exported to `hf_best/`."""
    best_is: Literal["auto", "highest", "lowest"] = "auto"
    """Whether the best value of `checkpoint.keep_best` is the highest or the lowest. `auto` takes the lowest `loss` or
    `teacher_kl`, and the highest of any other metric."""
    background: bool = True
    """Copy a checkpoint to host memory, and write it from there while training continues."""


class LoggingConfig(Section):
    """Where metrics and sampled trajectories are logged."""

    wandb_project: str | None = None
    """The Weights & Biases (wandb) project to log to. If unset, wandb is not used."""
    wandb_entity: str | None = None
    """The team or user that owns the project. If unset, wandb's default applies."""
    wandb_name: str | None = None
    """The run's name in wandb. If unset, it is the name of `output_dir`."""
    wandb_group: str | None = None
    """The wandb group of the run, which can join the seeds of one experiment, for example."""
    wandb_tags: list[str] = Field(default=[])
    """The run's tags in wandb."""
    tensorboard: bool = False
    """Write TensorBoard events to `output_dir/tensorboard`."""
    rollouts_every: NonNegativeInt | Auto = "auto"
    """Write the trajectories of every Nth step to `output_dir/rollouts`. 0 writes none. `auto` writes as many steps as
    fit into about 4 GiB, spread over the run."""


class Config(Section):
    """All settings of a run."""

    model: ModelConfig
    output_dir: Path
    """The folder for the run's checkpoints, metrics and exported model. If it already holds a checkpoint, the run
    resumes from the newest one."""
    seed: NonNegativeInt = 0
    """The random seed of the data order and of sampling."""
    data: DataConfig = DataConfig()
    env: EnvConfig = EnvConfig()
    rewards: list[RewardConfig] = Field(default=[RewardConfig(name="math")])
    """The reward functions, each as a name or as `{name, weight, options, workers}`. A response's reward is their
    weighted sum, plus any reward from the environment. With `algorithm.advantage: none`, as in the `distill` preset,
    the default is an empty list."""
    sandbox: SandboxConfig = SandboxConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = Field(default=AlgorithmConfig(), validate_default=True)
    critic: CriticConfig = CriticConfig()
    teacher: TeacherConfig = TeacherConfig()
    reference: ReferenceConfig = ReferenceConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    parallel: ParallelConfig = ParallelConfig()
    train: TrainConfig = TrainConfig()
    sft: SftConfig = SftConfig()
    preference: PreferenceConfig = PreferenceConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()

    @property
    def data_sets(self) -> list[SetConfig]:
        """The settings of each set of `data.mix`. Without a mix there is one set, whose name is empty."""
        return resolve_data_sets(self.data, self.env, self.rewards)

    @property
    def needs_reference(self) -> bool:
        """Whether the loss needs a reference model. A user's loss is imported, to see what it asks for."""
        if self.algorithm.kl_coef > 0:
            return True
        if ":" not in self.algorithm.loss:
            return False
        return "reference_logprobs" in plugins.parameters(plugins.resolve(self.algorithm.loss, "loss", {}))

    @property
    def critic_shares_base(self) -> bool:
        """Whether a critic would be a second LoRA adapter on the policy's frozen weights."""
        return self.model.lora_rank > 0 and self.critic.path is None

    @property
    def has_critic(self) -> bool:
        """Whether the advantage needs a critic. A user's advantage is imported, to see what it asks for."""
        advantage = self.algorithm.advantage
        if ":" not in advantage:
            return advantage == "gae"
        return "values" in plugins.parameters(plugins.resolve(advantage, "advantage", {}))

    @property
    def output_head(self) -> OutputHeadKind:
        """The head whose predictions the loss takes. The command decides this, and no key."""
        return "lm"

    @property
    def teachers(self) -> dict[str, TeacherConfig]:
        """The teachers, by the name of the data set that each teaches. The name "" is for all other sets."""
        teachers = {"": self.teacher} | {name: data_set.teacher for name, data_set in self.data.mix.items()}
        return {name: teacher for name, teacher in teachers.items() if teacher and teacher.path}

    @property
    def teacher_models(self) -> dict[str, TeacherConfig]:
        """The `teachers` that are models of their own, and not the policy."""
        return {name: teacher for name, teacher in self.teachers.items() if not teacher.is_self}

    @property
    def learns_from_start(self) -> bool:
        """Whether the weights that the run started from are a teacher. The trainer holds them as its reference."""
        return any(teacher.frozen for teacher in self.teachers.values())

    @property
    def has_held_out(self) -> bool:
        """Whether any data set has rows to evaluate on."""
        return bool(self.data.eval or self.data.holdout or any(entry.eval for entry in self.data.mix.values()))

    @property
    def precision_fingerprint(self) -> str:
        """A hash of the settings that change a healthy run's train-inference mismatch."""
        settings = self.model_dump_json(
            include={
                "model": {"dtype", "fp8"},
                "rollout": {"quantization", "state_dtype", "temperature", "vllm"},
                "train": {"replay_routes"},
            }
        )
        return f"{zlib.crc32(settings.encode()):08x}"

    @property
    def streams_groups(self) -> bool:
        """Whether the trainer computes the gradients of finished groups while the others are still being sampled."""
        if not self._can_stream:
            return False
        if self.train.stream_groups == "auto":
            return self.rollout.engine == "remote"
        return self.train.stream_groups

    @property
    def can_offload_weights(self) -> bool:
        """Whether the trainer shares its GPUs with an engine that may sleep, and so can take turns with it."""
        return self.rollout.is_colocated and self.rollout.sleep is not False and self.train.stream_groups is not True

    @property
    def _can_stream(self) -> bool:
        rollout = self.rollout
        is_on_policy = self.train.updates_per_step == 1 and not rollout.max_staleness
        stays_awake = rollout.engine == "remote" or (rollout.is_colocated and rollout.sleep is not True)
        return is_on_policy and stays_awake and not self.algorithm.needs_whole_batch

    @model_validator(mode="before")
    @classmethod
    def _no_rewards_without_advantage(cls, values: Any) -> Any:
        """Make `rewards` empty by default where nothing would learn from them, as in distillation."""
        algorithm = values.get("algorithm") if isinstance(values, dict) else None
        if isinstance(algorithm, dict) and with_preset(algorithm).get("advantage") == "none":
            return {"rewards": []} | values
        return values

    @field_validator("output_dir")
    @classmethod
    def _expand_home(cls, folder: Path) -> Path:
        return Path(posixpath.expanduser(folder))

    @field_validator("algorithm")
    @classmethod
    def _default_correction(cls, algorithm: AlgorithmConfig, info: ValidationInfo) -> AlgorithmConfig:
        """Turn truncated importance sampling on by default if the engine's weights are stale or quantized."""
        rollout = info.data.get("rollout")  # It is missing if that section has an error.
        if rollout is None or rollout.engine == "replay":
            return algorithm
        weights_differ = rollout.max_staleness or rollout.quantization
        if weights_differ and algorithm.old_policy == "trainer" and "correction" not in algorithm.model_fields_set:
            return algorithm.model_copy(update={"correction": "truncate"})
        return algorithm

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        self._check_data_source()
        self._check_sampling()
        self._check_teachers()
        return self

    def _check_data_source(self) -> None:
        data = self.data
        rollout = self.rollout
        if rollout.engine == "replay":
            if rollout.replay_path is None:
                raise ValueError("rollout.engine is replay, so set rollout.replay_path to a file of trajectories")
        elif rollout.replay_path is not None:
            raise ValueError("rollout.replay_path is set; also set rollout.engine=replay, or remove it")
        elif data.train is None and data.eval is None and not data.mix:
            raise ValueError("there is no data: set data.train to a file or a hub id")
        if data.mix and (data.train or data.eval):
            raise ValueError("data.mix replaces data.train and data.eval; move them into a set of data.mix")
        if data.holdout and data.eval:
            raise ValueError("data.holdout and data.eval both name the evaluation set; remove one")

    def _check_sampling(self) -> None:
        algorithm = self.algorithm
        rollout = self.rollout
        is_replay = rollout.engine == "replay"
        if not is_replay and self.train.updates_per_step > rollout.prompts_per_step * rollout.group_size:
            raise ValueError("train.updates_per_step exceeds the number of samples in a step; lower it")
        if algorithm.dynamic_sampling and (rollout.group_size == 1 or is_replay):
            raise ValueError("algorithm.dynamic_sampling needs an engine that samples, and rollout.group_size above 1")
        if algorithm.correction == "score_centering" and rollout.truncates and not rollout.sampling_mask:
            raise ValueError(
                "algorithm.correction=score_centering needs the distribution that was sampled; with rollout.top_p or "
                "rollout.top_k, set rollout.sampling_mask=true"
            )
        if self.train.stream_groups is True and not self._can_stream:
            raise ValueError(
                "train.stream_groups needs an engine that samples and stays awake, one update per step, and neither "
                "rollout.max_staleness nor an algorithm that looks at the whole batch (dynamic_sampling, "
                "top_entropy_quantile, a whitened advantage or your own advantage function)"
            )
        if self.train.are_weights_offloaded and not self.can_offload_weights:
            raise ValueError(
                "train.offload_weights needs an engine that shares the trainer's GPUs and may sleep; remove it, or "
                "remove rollout.sleep=false, train.stream_groups=true and a remote or replay rollout.engine"
            )
        if algorithm.discount < 1 and algorithm.step_advantage != "per_step" and not self.has_critic:
            raise ValueError("algorithm.discount only has an effect with a critic or algorithm.step_advantage=per_step")
        # An unset limit depends on the model's chat template, so it is chosen and checked later.
        if "max_new_tokens" in rollout.model_fields_set and algorithm.overlong_buffer > rollout.max_new_tokens:
            raise ValueError("algorithm.overlong_buffer exceeds rollout.max_new_tokens; lower it")

    def _check_teachers(self) -> None:
        teachers = self.teachers
        if self.algorithm.teacher_coef and not teachers:
            raise ValueError("distillation (algorithm.teacher_coef) needs a teacher: set teacher.path")
        if self.learns_from_start and self.reference.path:
            raise ValueError(
                "teacher.frozen uses the KL reference's weights, which reference.path changes; remove one of them, or "
                "name the starting model as teacher.path"
            )
        without_teacher = [name for name in self.data.mix if name not in teachers]
        if teachers and "" not in teachers and without_teacher:
            raise ValueError(f"data.mix.{without_teacher[0]} has no teacher: give it one, or set teacher.path")
