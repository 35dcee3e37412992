"""The default peers, at the best settings that we found for them.

For the `pass` rows the peer is transformers with FLA. For the step rows it is TRL's GRPOTrainer with colocated vLLM.
"""

import importlib
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
import triton
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.workload import GIB, Figures, Setting, WaitForGpu, medians, peak_gib, timed
from megatron_rl.chat.tokenizer import load_tokenizer
from model_bridges.kernels import patches
from model_bridges.runtime import distributed

SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<think>",
    "</think>",
    "<|video_pad|>",
    "<|image_pad|>",
]
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.content }} {% endfor %}{% if add_generation_prompt %} {% endif %}"
)
"""A chat template that adds no tokens, so that a prompt keeps its length."""


def forward_backward(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time transformers' forward and backward passes of the language-modelling loss."""
    workload = setting.workload
    model = random_model(setting)
    shape = (workload.prompts, workload.prompt_tokens + workload.new_tokens)
    ids = torch.randint(low=10, high=900, size=shape, device=distributed.device())
    _run_passes(model, ids[:1, :1024])  # This compiles the kernels.
    wait_for_gpu()
    figures = timed(lambda: _run_passes(model, *ids.split(workload.batch)), repeats=2 * setting.repeats)
    return figures | {"tokens_per_second": ids.numel() / figures["seconds"]}


def steps(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time whole GRPO steps of TRL."""
    import datasets
    import trl

    workload = setting.workload
    model = random_model(setting)
    measured: list[Figures] = []
    warm_up_ids = torch.randint(low=10, high=900, size=(1, 1024), device=distributed.device())
    _run_passes(model, warm_up_ids)
    model.zero_grad()
    _configure_vllm(setting, measured)

    arguments = trl.GRPOConfig(
        **trainer_arguments(setting),
        num_generations=workload.group,
        max_completion_length=workload.new_tokens,
        per_device_train_batch_size=workload.batch,
        gradient_accumulation_steps=workload.prompts * workload.group // workload.batch,
        generation_kwargs={"ignore_eos": True},
        use_vllm=True,
        vllm_max_model_length=workload.prompt_tokens + workload.new_tokens,
        vllm_gpu_memory_utilization=0.01,
        # Each of these two would cost a forward pass that our defaults do not make.
        vllm_importance_sampling_correction=False,
        gradient_checkpointing=False,
    )
    prompts = workload.prompt_texts(setting.repeats + 1)
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=lambda completions, **_: [random.random() for _ in completions],
        args=arguments,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=load_tokenizer(setting.folder),
        callbacks=[Clock(measured)],
        peft_config=_adapters(workload.lora_rank) if workload.lora_rank else None,
    )
    wait_for_gpu()
    trainer.train()
    return medians(measured) | {"peak_gib": peak_gib()}


def trainer_arguments(setting: Setting) -> dict[str, Any]:
    """Return the arguments that all of TRL's trainers get."""
    return {
        "output_dir": str(setting.folder / "trl"),
        "max_steps": setting.repeats + 1,
        "bf16": True,
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


class Clock(transformers.TrainerCallback):
    """Adds an entry to `measured` for each step. Its seconds are the end time minus the start time."""

    def __init__(self, measured: list[Figures], before_second_step: WaitForGpu | None = None) -> None:
        self._measured = measured
        self._before_second_step = before_second_step

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if len(self._measured) == 1 and self._before_second_step:
            self._before_second_step()
        self._measured.append({"seconds": -time.perf_counter()})

    def on_step_end(self, *_: Any, **__: Any) -> None:
        distributed.synchronize()
        self._measured[-1]["seconds"] += time.perf_counter()


def _adapters(rank: int) -> Any:
    """Return PEFT's config for adapters on all of the language model's linear layers, as ours are."""
    import peft

    return peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=r".*language_model.*(_proj|in_proj_(qkv|z|a|b))")


def _configure_vllm(setting: Setting, measured: list[Figures]) -> None:
    """Replace the `LLM` class that TRL uses, because TRL passes on no engine options and has one response length.

    The replacement also records each rollout's seconds and tokens in the last entry of `measured`.
    """
    import vllm
    from trl.generation import vllm_generation

    from megatron_rl.engines.vllm.options import DEVICE_ARGUMENTS

    workload = setting.workload
    lengths = workload.lengths()

    class Engine(vllm.LLM):
        def __init__(self, **arguments: Any) -> None:
            options = {
                "load_format": "dummy",
                "language_model_only": True,
                "max_num_batched_tokens": 8192,
                "kv_cache_memory_bytes": 16 * GIB if torch.cuda.is_available() else GIB,
                "enable_prefix_caching": workload.prompt_tokens > workload.new_tokens,
            }
            super().__init__(**(arguments | DEVICE_ARGUMENTS[distributed.accelerator()] | options | setting.vllm))
            # vLLM tunes its kernels on its first prompt.
            super().generate({"prompt_token_ids": [10] * workload.prompt_tokens}, use_tqdm=False)

        def generate(self, prompts: list[Any], sampling_params: Any, use_tqdm: bool) -> Any:
            """Sample a response of the workload's next length for each prompt, and record the time and the tokens."""
            start = time.perf_counter()
            params_per_prompt = [sampling_params.clone() for _ in prompts]
            for params in params_per_prompt:
                params.max_tokens = next(lengths)
            outputs = super().generate(prompts, params_per_prompt, use_tqdm=use_tqdm)
            tokens = 0
            for output in outputs:
                for completion in output.outputs:
                    tokens += len(output.prompt_token_ids) + len(completion.token_ids)
            measured[-1].update(time_rollout=time.perf_counter() - start, tokens=tokens)
            return outputs

    vllm_generation.LLM = Engine


def random_model(setting: Setting) -> Any:
    """Build the workload's model in transformers, with random bf16 weights, in training mode."""
    if torch.cuda.is_available():
        prepare_fla()
    config = transformers.AutoConfig.from_pretrained(setting.folder)
    experts = {"experts_implementation": "grouped_mm"} if "moe" in config.model_type else {}
    with distributed.device():
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16, **experts).train()


def write_whole_model(setting: Setting, folder: Path, *, more_tokens: Sequence[str] = ()) -> None:
    """Write what the peers that read files need: a whole checkpoint, with a processor and Qwen's special tokens."""
    model = random_model(setting)
    model.save_pretrained(folder)
    special_tokens = [*more_tokens, *SPECIAL_TOKENS]
    ordinary_tokens = model.config.text_config.vocab_size - len(special_tokens)
    words = [str(token) for token in range(ordinary_tokens)] + special_tokens
    backend = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token="0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", extra_special_tokens=special_tokens
    )
    image_processor = transformers.Qwen2VLImageProcessor(patch_size=16)
    video_processor = transformers.Qwen3VLVideoProcessor()
    tokenizer.chat_template = PLAIN_TEMPLATE
    processor = transformers.Qwen3VLProcessor(image_processor, tokenizer, video_processor, chat_template=PLAIN_TEMPLATE)
    processor.save_pretrained(folder)


def prepare_fla() -> None:
    """Give the peer's FLA kernels our launch settings, so that they are not tuned again at each new batch size."""
    patches.tune_in_parallel()
    if patches.is_hopper():
        importlib.import_module("fla.ops.gated_delta_rule")
        norm_settings = {
            name: triton.Config({"BT": 16}, num_warps=4) for name in ("l2norm_fwd_kernel", "l2norm_bwd_kernel")
        }
        patches.fix_settings(patches.SETTINGS | norm_settings)


def _run_passes(model: Any, *batches: torch.Tensor) -> None:
    """Run a forward and a backward pass on each micro-batch of token ids."""
    for ids in batches:
        model(ids, labels=ids, use_cache=False).loss.backward()
