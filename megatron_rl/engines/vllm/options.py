"""Builds vLLM's config from an `EngineSpec`."""

import dataclasses
import difflib
import hashlib
import json
import uuid
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from vllm import EngineArgs, envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from megatron_rl.engines.protocol import EngineSpec
from megatron_rl.engines.vllm import fp8, patches
from megatron_rl.engines.vllm.settings import Settings
from model_bridges.errors import UserError
from model_bridges.hf.model_config import HFModelConfig, read_config
from model_bridges.runtime import distributed

WORKER = "megatron_rl.engines.vllm.worker.create_worker"
SCHEDULER = "megatron_rl.engines.vllm.scheduler.RolloutScheduler"
DRAFT_TABLE = "num_speculative_tokens_per_batch_size"
"""vLLM's setting with rows of a first batch size, a last one and their draft length."""
COMMON_ARGUMENTS = {
    "skip_tokenizer_init": True,
    # The model's generation_config.json would add its own top-p, top-k and penalties.
    "generation_config": "vllm",
    "language_model_only": True,
    "disable_log_stats": True,
    "max_logprobs": -1,
}
DEVICE_ARGUMENTS: dict[str, dict[str, Any]] = {
    "cpu": {
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
    },
    # FlashInfer's kernels are built when an engine starts. Some take `nvcc` and minutes, and others are never cached.
    "cuda": {
        "gdn_prefill_backend": "triton",
        "kernel_config": {"enable_flashinfer_autotune": False},
        "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
    },
}
IMAGE_ARGUMENTS = {
    "language_model_only": False,
    "limit_mm_per_prompt": {"image": 1 << 16, "video": 0},
    "skip_mm_profiling": True,
    "mm_processor_cache_gb": 0,
    # The patches that we send are normalized already.
    "mm_device_do_normalize": False,
}


def create_vllm_config(spec: EngineSpec, folder: Path) -> VllmConfig:
    """Patch vLLM in this process, and return its config for the model whose `config.json` is in `folder`."""
    settings = Settings(
        optimize=spec.vllm_optimizations, images=spec.images, fp8=spec.fp8, adaptive_drafts=_adapts_drafts(spec)
    )
    patches.apply(settings)
    _check_names(spec.options)
    arguments = _merge(_default_arguments(spec, folder, settings), spec.options)
    config = EngineArgs(**arguments).create_engine_config(headless=spec.kind == "vllm_follower")
    patches.log_applied()

    # Only now is it known which worker class vLLM would use.
    settings = dataclasses.replace(settings, base_worker=config.parallel_config.worker_cls)
    config.additional_config |= settings.as_additional_config()
    config.parallel_config.worker_cls = WORKER
    return config


def _adapts_drafts(spec: EngineSpec) -> bool:
    """Return whether our scheduler chooses the draft lengths. A user's own table of them comes first."""
    has_own_table = DRAFT_TABLE in (spec.options.get("speculative_config") or {})
    return spec.drafts > 0 and spec.adaptive_drafts and spec.vllm_optimizations and not has_own_table


def _speculative_defaults(spec: EngineSpec, settings: Settings) -> dict[str, Any]:
    """Return our defaults for vLLM's `speculative_config`."""
    defaults: dict[str, Any] = {"method": "mtp", "num_speculative_tokens": spec.drafts}
    if settings.optimize and current_platform.is_cuda() and distributed.has_fp8():
        # The draft model reads the head once for each draft token. The policy still verifies with its own head.
        defaults["draft_lm_head_quantization"] = "fp8"
    if settings.adaptive_drafts:
        # Our scheduler ignores this table, but vLLM captures the draft model's CUDA graphs for the lengths in it. The
        # longest come first, since an engine for very few requests drops the later rows.
        lengths = range(spec.drafts, -1, -1)
        defaults[DRAFT_TABLE] = [(batch, batch, length) for batch, length in enumerate(lengths, start=1)]
    return defaults


def _check_names(options: dict[str, Any]) -> None:
    known = [field.name for field in dataclasses.fields(EngineArgs)]
    unknown = [name for name in options if name not in known]
    if unknown:
        (nearest,) = difflib.get_close_matches(unknown[0], known, n=1, cutoff=0)
        raise UserError(f"rollout.vllm.{unknown[0]}: vLLM has no such argument; the nearest is {nearest}.")


def _default_arguments(spec: EngineSpec, folder: Path, settings: Settings) -> dict[str, Any]:
    """Return the arguments of `EngineArgs` that `spec.options` may override."""
    arguments = COMMON_ARGUMENTS | DEVICE_ARGUMENTS.get(distributed.device().type, {})
    arguments["model"] = str(_stable_model_folder(folder))
    # The weights come from the first sync.
    arguments["load_format"] = fp8.LOAD_FORMAT if spec.fp8 else "dummy"
    # Processed log-probs include top-p and top-k. To avoid that, the backend scales the logits and takes raw ones.
    arguments["logprobs_mode"] = "raw_logprobs" if spec.raw_logprobs else "processed_logprobs"
    arguments["additional_config"] = settings.as_additional_config()
    if spec.images:
        arguments |= IMAGE_ARGUMENTS
    if settings.optimize:
        arguments["scheduler_cls"] = SCHEDULER
    if spec.drafts:
        arguments["speculative_config"] = _speculative_defaults(spec, settings)
        arguments["per_request_spec_decode_metrics"] = "summary"
    if "enable_flashinfer_autotune" in spec.options:
        # vLLM refuses to be given this setting twice.
        arguments.pop("kernel_config", None)
    return arguments


def _merge(default: Any, override: Any) -> Any:
    """Return `override`, with the keys of `default` that it lacks at any depth."""
    if not (isinstance(default, dict) and isinstance(override, dict)):
        return override
    return default | {name: _merge(default.get(name), value) for name, value in override.items()}


def _stable_model_folder(folder: Path) -> Path:
    """Return a folder with only the model's config, whose path is the same for the same model, GPU and versions.

    The model's path is part of the key of vLLM's compile cache, and `folder` is a temporary one.
    """
    config = json.dumps(_model_config(folder), sort_keys=True)
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    key = hashlib.sha256(f"{config} {gpu} {version('torch')} {version('triton')}".encode()).hexdigest()[:16]
    path = Path(envs.VLLM_CACHE_ROOT, "megatron_rl", key, "config.json")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Other engines may be starting too, so the file appears whole or not at all.
        partial = path.with_name(uuid.uuid4().hex)
        partial.write_text(config)
        partial.replace(path)
    return path.parent


def _model_config(folder: Path) -> dict[str, Any]:
    """Return the model's `config.json` in the form that vLLM needs."""
    config = read_config(folder)
    model_type = config["model_type"]
    model = HFModelConfig.read(folder)
    if model.family.engine_class and model_type.endswith("_text"):
        # A text-only checkpoint runs in the released models' class, so that there is one path to test.
        text_config = {key: value for key, value in config.items() if key != "architectures"}
        config = {
            "architectures": [model.family.engine_class],
            "model_type": model_type.removesuffix("_text"),
            "text_config": text_config,
        }
    # transformers reads this key at the top level, and vLLM in the text model's config.
    config["tie_word_embeddings"] = model.architecture.tied
    if "text_config" in config:
        config["text_config"]["tie_word_embeddings"] = config["tie_word_embeddings"]
        # vLLM's draft model needs this count, and transformers leaves it out.
        config["text_config"].setdefault("mtp_num_hidden_layers", 1)
    return config
