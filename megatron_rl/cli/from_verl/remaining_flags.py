"""Explain the flags that no translator has used. A flag is called harmless only if a table here says that it is.

The tables' keys are regular expressions that must match a flag's whole short name. The first match counts.
"""

import re

from megatron_rl.cli.from_verl.draft import Draft

_HARMLESS = {
    r"(actor|ref|rollout)\.\w*(micro_batch_size|log_prob_)\w*": (
        "Micro-batches are filled to train.max_tokens_per_microbatch, and their size does not change the gradient."
    ),
    r"hybrid_engine|rollout\.(mode|free_cache_engine|layered_summon|load_format|checkpoint_engine\..*|\w*bucket\w*)": (
        "The engine runs on the trainer's GPUs, sleeps if memory is short, and gets the weights after each step."
    ),
    r"rollout\.name": "rollout.engine is `auto`, which is vLLM on a GPU.",
    r"rollout\.(gpu_memory_utilization|max_num_\w+|max_model_len|enable_(chunked_prefill|prefix_caching))": (
        "vLLM's cache and batches are sized from the step and the free memory. rollout.vllm can override that."
    ),
    r"rollout\.enforce_eager": "CUDA graphs are on here too.",
    r"rollout\.(calculate_log_probs|disable_log_stats)": "The engine's log-probs are always compared and logged.",
    r"rollout\.engine_kwargs\.(sglang|trtllm)\..*": "The engine is vLLM.",
    r"model\.use_remove_padding|actor\.use_remove_padding": "Samples are always packed without padding.",
    r"model\.(use_fused_kernels|use_liger|fused_kernel_\w+\..*)|\w+\.use_torch_compile": "Kernels are always fused.",
    r"(actor|ref)\.entropy_\w*(chunk|checkpoint)\w*": "Entropy is always taken in chunks; full logits never exist.",
    r"actor\.(param|grad)_offload|model\.enable_activation_offload": "The run chooses what to offload; see `plan`.",
    r"model_engine|(actor|ref)\.(strategy|ulysses\w+)|ref\.(fsdp_config|megatron)\..*"
    r"|actor\.fsdp_config\.(fsdp_size|wrap_policy\..*|offload_policy|reshard_after_forward|forward_prefetch"
    r"|use_orig_params|model_dtype|strategy|entropy_\w+|use_torch_compile)"
    r"|actor\.megatron\.(\w+_parallel_size|sequence_parallel|use_distributed_optimizer|use_mbridge|vanilla_mbridge|seed"
    r"|use_remove_padding|override_ddp_config\.overlap_\w+)": (
        "Megatron-Core trains, in the layout under `parallel`, and the reference shares it."
    ),
    r"actor\.megatron\.override_transformer_config\.(recompute_\w+|\w+_fusion|persist_layer_norm|attention_backend"
    r"|moe_(grouped_gemm|enable_deepep|token_dispatcher_type|shared_expert_overlap|router_dtype)|use_flash_attn"
    r"|num_layers_in_\w+|account_for_\w+|deallocate_pipeline_outputs)"
    r"|actor\.optim\.override_optimizer_config\.(optimizer_offload_fraction|overlap_\w+|use_precision_aware\w+)": (
        "It tunes speed or memory, which `plan`, train.recompute and optimizer.offload decide here."
    ),
    r"critic\.(\w*(micro_batch_size|max_token_len)\w*|use_dynamic_bsz|strategy|ulysses\w+|checkpoint\..*"
    r"|(model\.)?fsdp_config\.(\w+_offload|fsdp_size)|megatron\.(\w+_parallel_size|\w+_offload|use_mbridge)"
    r"|model\.(use_remove_padding|enable_gradient_checkpointing|enable_activation_offload))"
    r"|trainer\.max_critic_ckpt_to_keep": "The critic has the policy's layout, memory settings and checkpoints.",
    r"trainer\.(nnodes|n_gpus_per_node|device)": "The launcher decides this; see the commands above.",
    r"trainer\.experiment_name": "A run is named after its output_dir.",
    r"trainer\.resume_mode": "A run resumes by itself here too.",
    r"trainer\.default_hdfs_dir": "Checkpoints are written to output_dir only.",
    r"trainer\.(log_val_generations|(rollout|validation)_data_dir)": "Samples are written to output_dir/rollouts.",
    r"trainer\.balance_batch": "Work is always balanced over the ranks.",
    r"actor\.checkpoint\..*": "A checkpoint always holds all that a resume or an export needs.",
    r"data\.gen_batch_size": "Dynamic sampling decides how many prompts each round takes.",
    r"data\.(val_batch_size|\w*workers|use_shm|return_\w+|validation_shuffle)|model\.use_shm": (
        "It only tunes verl's data loader."
    ),
    r"overlong_buffer\.log|reward(_model)?\.reward_kwargs\.max_resp_len": "The buffer ends at rollout.max_new_tokens.",
    r"ray_\w+\..*|trainer\.ray_\w+|nccl_timeout|.*profiler\..*|rollout\.agent\.num_workers|reward\.num_workers": (
        "There is no Ray, and none of verl's workers or profilers."
    ),
}
"""Flags that do not change what is learned, such as `rollout.gpu_memory_utilization`, with the reason."""
_HARMLESS_VALUES = {
    r"actor\.ppo_epochs": ("1",),
    r"critic\.enable": ("true",),
    r"critic\.optim\.lr_warmup_steps(_ratio)?": ("0", "0.", "0.0", "-1"),
    r"actor\.shuffle|trainer\.val_only|reward_model\.enable": ("false",),
    r"rllm\.(disable_thinking|.*\.enable|workflow\.use_workflow)": ("false",),
    r"model\.target_modules": ("all-linear",),
    r"model\.override_config\.\w*drop\w*": ("0", "0.", "0.0"),
    r"rollout\.dtype|actor\.(megatron|fsdp_config)\.dtype": ("bfloat16",),
    r"actor\.megatron\.use_dist_checkpointing": ("false",),
    r"actor\.(megatron\.)?router_replay\.mode": ("disabled",),
    r"actor\.megatron\.override_transformer_config\.\w+_(loss_coeff|dropout)": ("0", "0.", "0.0"),
    r"data\.image_key": ("images",),
    r"data\.video_key": ("videos",),
    r"data\.reward_fn_key": ("data_source",),
    r"actor\.optim\.optimizer": ("adamw", "adam"),
}
"""Flags that are harmless with these values, because we do that anyway. An example is `actor.ppo_epochs=1`."""
_KNOWN_DIFFERENCES = {
    r"--config.*|.*@.*": "Hydra's config files and groups are not read. If you wrote one, give its settings as flags.",
    r"actor\.(megatron\.)?router_replay\..*": "train.replay_routes replays the engine's routes, as R3 does.",
    r"actor\.megatron\..*(loss_coeff|load_balancing_type)": "Experts are trained without an auxiliary loss.",
    r"actor\.megatron\.(use_)?dist_checkpointing\w*": "The run starts from model.path, not from verl's checkpoint.",
    r"model\.(lora\.)?(target|exclude)_modules": "Adapters go on every linear layer. Set model.lora_targets.",
    r"critic\.optim\.(\w*warmup\w*|lr_\w+|min_lr\w*)": "The critic's learning rate is constant.",
    r"rollout\.multi_turn\..*": "Tools are functions in env.tools, and both Qwen3.5's and Hermes' calls are read.",
    r"rllm\.\w*group_reward\..*": "Write it as a reward that takes `responses`, and so scores a whole group.",
    r"rllm\..*": "It has no key here. What it does belongs in your environment's function.",
}
"""Flags that change what is learned and have no key here, such as `model.exclude_modules`, with what to know."""
_UNKNOWN = "from-verl does not know this flag, and leaves it out. docs/config.md may have an equivalent key."


def explain_remaining(draft: Draft) -> None:
    """Record every flag that is left as dropped, or else as a difference."""
    for flag in draft.remaining_flags():
        harmless_reason = _look_up(_HARMLESS, flag)
        harmless_values = _look_up(_HARMLESS_VALUES, flag) or ()
        if harmless_reason:
            draft.drop(harmless_reason, flag)
        elif flag not in draft.flags:
            draft.drop("It is null.", flag)
        elif draft.flags.written[flag].text.lower() in harmless_values:
            draft.drop("This is always the case here.", flag)
        else:
            draft.note_difference(flag, _look_up(_KNOWN_DIFFERENCES, flag) or _UNKNOWN)


def _look_up[T](table: dict[str, T], flag: str) -> T | None:
    """Return the value of the first pattern in `table` that matches `flag`, or None."""
    for pattern, value in table.items():
        if re.fullmatch(pattern, flag):
            return value
    return None
