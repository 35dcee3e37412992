"""`doctor CONFIG`: check the job's ranks, and then train a miniature of the config's model for two steps."""

import asyncio
import json
import math
import shutil
import uuid
from pathlib import Path
from typing import Any

from megatron_rl.cli.doctor import cluster
from megatron_rl.cli.doctor.findings import failure_error, print_finding
from megatron_rl.config import Config
from megatron_rl.config.keys import with_values
from megatron_rl.config.loading import validate
from megatron_rl.loops import rl
from megatron_rl.run import tiny
from megatron_rl.run.starting import checked_layout, frozen_paths, without_weights
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.hf.random_weights import RandomTensors
from model_bridges.runtime import distributed


def check_job(config: Config) -> None:
    """Run the cluster's checks and the trial run, and print the results. This is collective.

    The files go into a new folder inside `output_dir`. It is kept only if the trial run fails, for the engines' logs.
    """
    nccl_log = cluster.join_and_read_nccl_log()
    folder_name = distributed.broadcast(f"doctor_{uuid.uuid4().hex[:8]}")  # All ranks use the name of rank 0.
    folder = config.output_dir / folder_name
    broken = []
    slow = []
    for name, finding in cluster.findings(folder, nccl_log):
        if distributed.rank() == 0:
            print_finding(name, finding)
        if finding.status == "broken":
            broken.append(name)
        elif finding.status == "slow":
            slow.append(name)
    if broken:
        shutil.rmtree(folder, ignore_errors=True)
        raise failure_error(broken)

    config = _with_policy_layout(config)
    with distributed.raise_on_all_ranks():
        if distributed.rank() == 0:
            _write_miniature(config, folder / "model")
    asyncio.run(rl.train(_trial_config(config, folder)))
    distributed.barrier()

    if distributed.rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        summary = "Two steps ran under this layout, and each weight sync passed its check."
        if slow:
            summary += f" Slow: {', '.join(slow)}."
        print(f"\n{summary}")


def _with_policy_layout(config: Config) -> Config:
    """Turn expert parallelism off if it is only for a teacher or a reference, because the trial run has neither."""
    if config.parallel.ep == 1 or not frozen_paths(config):
        return config
    with without_weights(config.model.path) as source:
        policy = HFModelConfig.read(source).architecture
    if policy.experts:
        return config
    return with_values(config, {"parallel.ep": 1})


def _write_miniature(config: Config, folder: Path) -> None:
    """Write a small version of the config's language model into `folder`, with random weights.

    It keeps the number and the size of the heads, so it is sharded like the real model and uses the same kernels.
    """
    with without_weights(config.model.path) as source:
        spec = HFModelConfig.read(source)
    model = spec.architecture
    checked_layout(config, model, distributed.size())

    parallel = config.parallel
    hf_config = spec.config.get_text_config().to_dict()
    blocks = max(4, parallel.pp * parallel.interleave)
    # The trainer and the engine must both be able to shard the MLPs and the experts.
    mlp_width = 64 * math.lcm(parallel.tp, config.rollout.tp, 2)
    repeated_layer_types = (hf_config.get("layer_types") or []) * blocks
    changes: dict[str, Any] = {
        "hidden_size": 256,
        "vocab_size": 256,
        "num_hidden_layers": blocks,
        "layer_types": repeated_layer_types[:blocks] or None,
        "intermediate_size": mlp_width,
        "moe_intermediate_size": mlp_width,
        "shared_expert_intermediate_size": mlp_width,
        "bos_token_id": None,
        "pad_token_id": None,
    }
    if model.experts:
        expert_multiple = math.lcm(parallel.ep, config.rollout.tp)
        experts = expert_multiple * math.ceil(2 * model.experts.top_k / expert_multiple)
        # The model's first blocks may all be dense, and the miniature must have both kinds.
        changes["mlp_only_layers"] = [0] if model.experts.dense_blocks else []
        changes["decoder_sparse_step"] = 1
        changes["num_experts"] = experts
        changes["num_local_experts"] = experts
    # Each model family has only some of these keys.
    hf_config |= {key: value for key, value in changes.items() if key in hf_config}
    hf_config["head_dim"] = model.attention.head_dim
    hf_config["tie_word_embeddings"] = model.tied
    hf_config["eos_token_id"] = tiny.TEXT["eos_token_id"]

    tiny.write_tokenizer(folder, [], tiny.TEMPLATE)
    (folder / "config.json").write_text(json.dumps(hf_config))
    # No weights have been read, so a Qwen3.5 is assumed to have an MTP layer, as all released ones do.
    needs_mtp = model.delta_net is not None or config.rollout.drafts > 0 or config.train.always_trains_mtp
    RandomTensors(folder, config.seed, mtp=needs_mtp).write()


def _trial_config(config: Config, folder: Path) -> Config:
    """Return a config for two short steps of the miniature, with the user's layout, precision and engine settings.

    The engines run on the trainer's GPUs, even if the user's config samples from servers or replays a recording.
    """
    changes: dict[str, dict[str, Any]] = {
        "model": {"path": str(folder / "model"), "train_vision": False, "adapter": None, "lora_targets": None},
        "parallel": {"stage_layers": None},
        "rollout": {
            "engine": config.rollout.engine if config.rollout.engine in ("vllm", "transformers") else "auto",
            "replay_path": None,
            "servers": [],
            "prompts_per_step": max(4, distributed.size()),
            "group_size": 4,
            "max_new_tokens": 4,
        },
        "optimizer": {"lr": 1e-3, "min_lr": 0, "warmup_steps": 0},
        "train": {"steps": 2},
    }
    user_values = config.model_dump(mode="json", exclude_unset=True)
    values: dict[str, Any] = {section: user_values.get(section, {}) | keys for section, keys in changes.items()}
    values |= {
        # The entropy bonus changes the weights whatever the rewards are, so the weight sync has something to send.
        "algorithm": {"entropy_coef": 0.1, "kl_coef": config.algorithm.kl_coef},
        "rewards": ["similarity"],
        "data": {"train": "builtin:last_digit"},
        "output_dir": str(folder / "run"),
    }
    return validate(Config, values, (), "The trial's config")
