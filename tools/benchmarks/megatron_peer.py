"""Stock Megatron-Core with Transformer Engine, on which verl, NeMo-RL and ms-swift train, with all of its fusions.

It needs transformer-engine and causal-conv1d, and takes only dense models.
"""

import contextlib
import copy
import functools
import gc
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from megatron.core import tensor_parallel
from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from benchmarks.peers import prepare_fla
from benchmarks.workload import Figures, Setting, Turn, profiled, timed
from model_bridges.model.layout import Layout
from model_bridges.model.stages import arrange_ranks

LOSS_TOLERANCE = 0.05
"""Of the tokens' losses from transformers', on average. Both are in bf16."""
DELTA_NET = ("linear_key_head_dim", "linear_value_head_dim", "linear_num_key_heads", "linear_num_value_heads")


def forward_backward(setting: Setting, turn: Turn) -> Figures:
    """At the best of the micro-batch sizes that fit. If none does, it recomputes as few layers as it can."""
    for package in ("transformer_engine.pytorch", "causal_conv1d"):
        importlib.import_module(package)
    prepare_fla()
    arrange_ranks(Layout())
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    workload, text = setting.workload, transformers.AutoConfig.from_pretrained(setting.folder).text_config
    if (error := _loss_error(text)) > LOSS_TOLERANCE:
        sys.exit(f"Megatron's losses differ from transformers' by {error:.3f}, so it is not the same model.")
    model, results = _build(text), {}
    ids = torch.randint(10, 900, (workload.prompts, workload.prompt_tokens + workload.new_tokens), device="cuda")
    _differentiate(model, [ids[:1, :1024]])
    turn()
    for batch in (size for size in (1, 2, 4, 8) if size <= len(ids)):
        for layers in range(0, model.config.num_layers + 1, 8) if batch == 1 else [0]:
            _recompute(model.config, layers)
            with contextlib.suppress(torch.OutOfMemoryError):
                work = functools.partial(_differentiate, model, ids.split(batch))
                results[batch] = timed(work, 2 * setting.repeats) | {"layers": layers}
                if setting.profile:
                    with profiled(results[batch]):
                        work()
                break
            gc.collect()  # The error's traceback holds the pass's activations.
    batch, best = min(results.items(), key=lambda item: item[1]["seconds"])
    return best | {"tokens_per_second": ids.numel() / best["seconds"], "batch": batch, "loss_error": error}


def _recompute(config: Any, layers: int) -> None:
    config.recompute_granularity = "full" if layers else None
    config.recompute_method, config.recompute_num_layers = "block", layers


def _build(text: Any) -> Any:
    fusions = ("bias_activation", "bias_dropout", "apply_rope", "cross_entropy_loss", "gdn_gated_output_norm")
    config = TransformerConfig(
        num_layers=2 * text.num_hidden_layers,
        hidden_size=text.hidden_size,
        ffn_hidden_size=text.intermediate_size,
        num_attention_heads=text.num_attention_heads,
        num_query_groups=text.num_key_value_heads,
        kv_channels=text.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=text.rms_norm_eps,
        layernorm_zero_centered_gamma=True,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        qk_layernorm=True,
        attention_output_gate=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=torch.bfloat16,
        bf16=True,
        experimental_attention_variant="gdn",
        linear_attention_freq=4,
        cross_entropy_fusion_impl="te",
        **{name: getattr(text, name) for name in DELTA_NET},
        **{f"{name}_fusion": True for name in (*fusions, "gdn_pre_gated_delta_rule")},
    )
    model = HybridModel(
        config,
        hybrid_stack_spec,
        text.vocab_size,
        text.max_position_embeddings,
        hybrid_layer_pattern="".join("*-" if kind == "full_attention" else "G-" for kind in text.layer_types),
        position_embedding_type="rope",
        rotary_percent=text.rope_parameters["partial_rotary_factor"],
        rotary_base=text.rope_parameters["rope_theta"],
        share_embeddings_and_output_weights=text.tie_word_embeddings,
    ).to("cuda", torch.bfloat16)
    # What Megatron's DDP would set up: float32 gradients, which Transformer Engine adds to in its products.
    for module in (module for module in model.modules() if hasattr(module, "fuse_wgrad_accumulation")):
        module.fuse_wgrad_accumulation = True
    for parameter in model.parameters():
        vars(parameter).update(
            main_grad=torch.zeros_like(parameter, dtype=torch.float32), grad_added_to_main_grad=False
        )
        parameter.register_post_accumulate_grad_hook(_move_gradient)
    return model


def _move_gradient(parameter: Any) -> None:
    if not parameter.grad_added_to_main_grad:
        parameter.main_grad += parameter.grad
    parameter.grad = None


def _losses(model: Any, ids: Tensor) -> Tensor:
    positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    return model(ids, positions, None, labels=ids.roll(-1, 1))


def _differentiate(model: Any, batches: Sequence[Tensor]) -> None:
    for ids in batches:
        _losses(model, ids).mean().backward()


@torch.no_grad()
def _loss_error(text: Any) -> float:
    """On the first four layers, with transformers' weights."""
    text = copy.deepcopy(text)
    text.num_hidden_layers, text.layer_types, text.vocab_size = 4, text.layer_types[:4], 1024
    with torch.device("cuda"):
        reference = transformers.AutoModelForCausalLM.from_config(text, dtype=torch.bfloat16)
        ids = torch.randint(1024, (1, 1024))
    model, weights = _build(text), in_megatron_form(reference.state_dict(), text)
    for name, parameter in model.named_parameters():
        parameter.copy_(weights[name])
    expected = F.cross_entropy(reference(ids).logits[0].float(), ids[0].roll(-1), reduction="none")
    return float((_losses(model, ids)[0] - expected).abs().mean())


def in_megatron_form(state: dict[str, Tensor], text: Any) -> dict[str, Tensor]:
    weights = {
        "embedding.word_embeddings.weight": state["model.embed_tokens.weight"],
        "decoder.final_norm.weight": state["model.norm.weight"],
        "output_layer.weight": state["lm_head.weight"],
    }
    for index, kind in enumerate(text.layer_types):
        start = f"model.layers.{index}."
        block = {name.removeprefix(start).removesuffix(".weight"): x for name, x in state.items() if start in name}
        mixer = _attention(block, text) if kind == "full_attention" else _delta_net(block)
        mlp = {
            "linear_fc1.layer_norm_weight": block["post_attention_layernorm"],
            "linear_fc1.weight": torch.cat([block["mlp.gate_proj"], block["mlp.up_proj"]]),
            "linear_fc2.weight": block["mlp.down_proj"],
        }
        weights |= {f"decoder.layers.{2 * index}.self_attention.{name}": x for name, x in mixer.items()}
        weights |= {f"decoder.layers.{2 * index + 1}.mlp.{name}": x for name, x in mlp.items()}
    return weights


def _attention(block: dict[str, Tensor], text: Any) -> dict[str, Tensor]:
    """Megatron keeps each key-value head's queries, gates, key and value together."""
    groups, hidden = text.num_key_value_heads, text.hidden_size
    queries, gates = block["self_attn.q_proj"].view(-1, 2, text.head_dim, hidden).unbind(1)
    parts = (queries, gates, block["self_attn.k_proj"], block["self_attn.v_proj"])
    return {
        "linear_qkv.layer_norm_weight": block["input_layernorm"],
        "linear_qkv.weight": torch.cat([x.reshape(groups, -1, hidden) for x in parts], 1).flatten(0, 1),
        "q_layernorm.weight": block["self_attn.q_norm"],
        "k_layernorm.weight": block["self_attn.k_norm"],
        "linear_proj.weight": block["self_attn.o_proj"],
    }


def _delta_net(block: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        "in_proj.layer_norm_weight": block["input_layernorm"],
        "in_proj.weight": torch.cat([block[f"linear_attn.in_proj_{part}"] for part in ("qkv", "z", "b", "a")]),
        "out_norm.weight": block["linear_attn.norm"] - 1,
        **{f"{name}.weight": block[f"linear_attn.{name}"] for name in ("conv1d", "out_proj")},
        **{name: block[f"linear_attn.{name}"] for name in ("dt_bias", "A_log")},
    }
