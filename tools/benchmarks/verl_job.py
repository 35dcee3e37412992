"""Run verl 0.9.1 on one GPU, in a virtual environment of its own, with the versions that it pins.

The settings are those of its Qwen3.5-2B example, `run_qwen3_5_2b_openr1_fsdp.sh`, apart from `CHANGES`.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

TOOLS = Path(__file__).parents[1]
ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"

EXAMPLE = {
    "algorithm.adv_estimator": "grpo",
    "data.shuffle": False,
    f"{MODEL}.use_remove_padding": False,
    f"{MODEL}.enable_gradient_checkpointing": True,
    f"{ACTOR}.strategy": "fsdp2",
    f"{ACTOR}.optim.lr": 5e-7,
    f"{ACTOR}.use_dynamic_bsz": False,
    f"{ACTOR}.use_torch_compile": False,
    f"{ACTOR}.entropy_from_logits_with_chunking": True,
    f"{ACTOR}.fsdp_config.entropy_checkpointing": True,
    f"{ACTOR}.fsdp_config.reshard_after_forward": True,
    f"{ROLLOUT}.name": "vllm",
    f"{ROLLOUT}.gpu_memory_utilization": 0.3,
    f"{ROLLOUT}.enable_chunked_prefill": False,
    f"{ROLLOUT}.max_num_batched_tokens": 4096,
    f"{ROLLOUT}.free_cache_engine": True,
    f"{ROLLOUT}.enable_prefix_caching": False,
    f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 6144,
    "trainer.balance_batch": False,
    "trainer.val_before_train": False,
}
CHANGES = {
    # Our side has no KL loss.
    f"{ACTOR}.use_kl_loss": False,
    # The example keeps the weights and the optimizer on the host. One large GPU has room for them, and is faster so.
    f"{ACTOR}.fsdp_config.offload_policy": False,
    f"{ACTOR}.fsdp_config.param_offload": False,
    f"{ACTOR}.fsdp_config.optimizer_offload": False,
    # flash-attn would have to be built from source. The example pads its micro-batches, so torch's attention serves.
    f"+{MODEL}.override_config.attn_implementation": "sdpa",
    # As on our side. vLLM would first wait for nvcc to build FlashInfer's kernels.
    f"+{ROLLOUT}.engine_kwargs.vllm.gdn_prefill_backend": "triton",
    f"+{ROLLOUT}.engine_kwargs.vllm.kernel_config.enable_flashinfer_autotune": False,
    # The example has eight GPUs.
    "trainer.n_gpus_per_node": 1,
    f"{ROLLOUT}.tensor_model_parallel_size": 1,
}
"""Where we depart from the example. Its micro-batches of one sequence are also replaced, by `batch_settings`."""
PLUMBING = {
    "reward.custom_reward_function.path": "pkg://benchmarks.verl_plugin",
    "trainer.logger": ["console", "file"],
    "trainer.resume_mode": "disable",
    # Start a new Ray, even if one is running. verl's actors reserve more CPUs than they use, and would wait for them.
    "+ray_kwargs.ray_init.address": "local",
    "+ray_kwargs.ray_init.include_dashboard": False,
    "ray_kwargs.ray_init.num_cpus": 24,
}
VARIABLES = {
    # Ray and vLLM listen on the loopback address, and report to nobody.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    # These two would wait minutes for nvcc.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "FLA_TILELANG": "0",
    "TRITON_CACHE_AUTOTUNING": "1",
    "HYDRA_FULL_ERROR": "1",
}


def python_of(environment: Path) -> Path:
    """Return the interpreter of a virtual environment."""
    return environment.absolute() / "bin" / "python"


def batch_settings(*, prompts: int, group: int, prompt_tokens: int, new_tokens: int, batch: int) -> dict[str, Any]:
    """Return the settings for steps of one update, with `batch` sequences in a micro-batch."""
    return {
        "data.train_batch_size": prompts,
        "data.max_prompt_length": prompt_tokens,
        "data.max_response_length": new_tokens,
        f"{ACTOR}.ppo_mini_batch_size": prompts,
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": batch,
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": batch,
        f"{ROLLOUT}.n": group,
        f"{ROLLOUT}.max_model_len": prompt_tokens + new_tokens,
        f"{ROLLOUT}.max_num_seqs": max(256, prompts * group),
    }


def make_row(messages: Sequence[dict[str, Any]], answer: str = "", **extra_info: Any) -> dict[str, Any]:
    """Return a row in verl's format."""
    return {
        "prompt": list(messages),
        "data_source": "benchmark",
        "reward_model": {"ground_truth": answer},
        "extra_info": {"split": "train", **extra_info},
    }


def train(
    environment: Path, folder: Path, rows: Sequence[dict[str, Any]], settings: dict[str, Any], overrides: Sequence[str]
) -> list[dict[str, float]]:
    """Train on `rows` once, in their order, and return the metrics of each step.

    Args:
        environment: The virtual environment that has verl.
        folder: Gets the data, the metrics and any checkpoints.
        settings: Values by verl's keys.
        overrides: verl's own command-line arguments, which win over all settings.
    """
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    data = folder / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), data)
    metrics = folder / "metrics.jsonl"
    files = {"data.train_files": str(data), "data.val_files": str(data), "trainer.default_local_dir": str(folder)}
    values = EXAMPLE | CHANGES | PLUMBING | files | {"trainer.total_epochs": 1} | settings
    arguments = [f"{key}={json.dumps(value)}" for key, value in values.items()]

    python = python_of(environment)
    # Our own PYTHONPATH may hold other versions of torch and vLLM, so verl gets only this repository.
    paths = {"PYTHONPATH": f"{TOOLS}:{TOOLS.parent}", "PATH": f"{python.parent}:{os.environ['PATH']}"}
    variables = os.environ | VARIABLES | paths | {"VERL_FILE_LOGGER_PATH": str(metrics)}
    # verl imports these modules in each of its processes, and so also in vLLM's worker.
    modules = [os.environ.get("VERL_USE_EXTERNAL_MODULES"), "benchmarks.verl_kernels"]
    variables["VERL_USE_EXTERNAL_MODULES"] = ",".join(filter(None, modules))
    # verl's sleeping engine cannot use expandable segments, and it sets its trainer's allocator itself.
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        variables.pop(name, None)
    command = [str(python), "-m", "verl.trainer.main_ppo", *arguments, *overrides]
    status = subprocess.run(command, cwd=folder, env=variables, stdout=sys.stderr, check=False).returncode
    if status:
        raise RuntimeError(f"verl ended with status {status}. Its error is above.")
    return [json.loads(line)["data"] for line in metrics.read_text().splitlines()]
