"""Small models that transformers builds, with nothing left at a value that would hide a wrong mapping."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_rl.algorithms.samples import Sample
from megatron_rl.checkpoint.reader import open_model
from megatron_rl.records import Trajectory
from megatron_rl.run import tiny
from model_bridges import slices
from support.mtp import MTP

SHARED = Path(__file__).parents[3] / "shared"
VOCAB = 131
"""No layout divides it."""
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "eos_token_id": 15,
    "bos_token_id": None,
}
HYBRID = SIZES | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 48}
PLACEHOLDERS = {"image_token_id": 127, "video_token_id": 128, "vision_start_token_id": 129, "vision_end_token_id": 130}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def _wrapped(tied, **vision):
    config = transformers.Qwen3_5Config(
        text_config=HYBRID, vision_config=VISION | vision, tie_word_embeddings=tied, **PLACEHOLDERS
    )
    return transformers.Qwen3_5ForConditionalGeneration(config)


EXPERTS = {key: value for key, value in HYBRID.items() if key != "intermediate_size"}
EXPERTS |= {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 40,
}


def _with_experts():
    config = transformers.Qwen3_5MoeConfig(
        text_config=EXPERTS, vision_config=VISION, tie_word_embeddings=False, **PLACEHOLDERS
    )
    return transformers.Qwen3_5MoeForConditionalGeneration(config)


ROUTED = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
NEXT = EXPERTS | {
    "intermediate_size": 80,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}


def _qwen3_moe(**changes):
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES | ROUTED | changes))


def _qwen3_next(**changes):
    return transformers.Qwen3NextForCausalLM(transformers.Qwen3NextConfig(**NEXT | changes))


BUILDERS = {
    "qwen3_moe": lambda: _qwen3_moe(norm_topk_prob=True),
    # Only its last block has experts: the step rules out blocks 0 and 2, and the list rules out block 1.
    "qwen3_moe_mixed": lambda: _qwen3_moe(norm_topk_prob=False, decoder_sparse_step=2, mlp_only_layers=[1]),
    "next": _qwen3_next,
    "next_mixed": lambda: _qwen3_next(mlp_only_layers=[2]),
    "next_mtp": _qwen3_next,
    "sigmoid": lambda: transformers.Qwen3_5ForCausalLM(
        transformers.Qwen3_5TextConfig(**HYBRID, output_gate_type="sigmoid")
    ),
    "moe": _with_experts,
    "moe_separate": _with_experts,
    "moe_text": lambda: transformers.Qwen3_5MoeForCausalLM(transformers.Qwen3_5MoeTextConfig(**EXPERTS)),
    "tied": lambda: _wrapped(True),
    "untied": lambda: _wrapped(False),
    "seeing": lambda: _wrapped(True, depth=2, patch_size=4, num_position_embeddings=25),
    "tied_mtp": lambda: _wrapped(True),
    "untied_mtp": lambda: _wrapped(False),
    "seeing_mtp": lambda: BUILDERS["seeing"](),
    "moe_mtp": _with_experts,
    "released": lambda: _wrapped(True),
    "text": lambda: transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**HYBRID)),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, attention_bias=True, rope_parameters=LLAMA3_ROPE)
    ),
    "qwen2": lambda: transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**SIZES, tie_word_embeddings=True)),
    # As in the released ones, the heads divide the hidden size.
    "qwen2_wide": lambda: transformers.Qwen2ForCausalLM(
        transformers.Qwen2Config(**SIZES | {"hidden_size": 64, "num_attention_heads": 2}, tie_word_embeddings=True)
    ),
    "qwen3": lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SIZES)),
}


def write(name, folder):
    """`released` is stored as the real ones are: in bf16 but for two kinds of tensor, in shards, with `mtp.*`."""
    torch.manual_seed(0)
    model = BUILDERS[name]()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (
            0.3 if parameter.ndim == 1 or parameter.shape[1] == 1 else 0.08
        )
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):
            # Slow enough that a state outlives a chunk.
            parameter.data = torch.randn_like(parameter) - 3
    folder.mkdir(parents=True)
    tiny.write_tiny_model(folder, seed=0)
    model.save_pretrained(folder)
    if name == "released":
        _as_released(folder)
    if name in ("moe", "moe_separate"):
        _store_experts(folder, model.state_dict(), separate=name == "moe_separate")
    if name.endswith("_mtp"):
        layer = MTP(model.config.get_text_config()).state_dict()
        layer = {f"mtp.{key}": torch.randn_like(x) * (0.3 if x.ndim == 1 else 0.08) for key, x in layer.items()}
        tensors = model.state_dict() if name == "moe_mtp" else load_file(folder / "model.safetensors")
        _store_experts(folder, tensors | layer, separate=False)


def _store_experts(folder, tensors, separate):
    """The MTP layer's experts are separate either way, as in the 35B."""
    if "mtp.fc.weight" not in tensors:
        tensors["mtp.layers.0.mlp.experts.0.down_proj.weight"] = torch.randn(48, 32)
    fused = [name for name, tensor in tensors.items() if ".experts." in name and tensor.ndim == 3]
    for name in [name for name in fused if separate or name.startswith("mtp.")]:
        stem, _, kind = name.rpartition(".")
        parts = kind.removesuffix("_proj").split("_")
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{stem}.{expert}.{part}_proj.weight"] = rows.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _as_released(folder):
    tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.randn(48, 96)}
    tensors = {k: v if k.endswith(("A_log", "linear_attn.norm.weight")) else v.bfloat16() for k, v in tensors.items()}
    files = {name: f"model-{3 if 'mtp' in name else i % 2 + 1}-of-3.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')


def stored_tensors(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def awkward_samples(seed=0):
    """Forks at several depths, a duplicate, a sample that is a prefix of another, gaps in masks, and short ones."""
    random = np.random.default_rng(seed)
    prompt, turn, a, b, c, d, e = (random.integers(VOCAB, size=n) for n in (67, 21, 66, 2, 1, 30, 9))
    rows = [
        ([prompt, a], 67, 0),
        ([prompt, a], 67, 0),
        ([prompt, a[:10]], 67, 0),
        ([prompt, turn, b], 67, 0),
        ([prompt, turn, c], 67, 0),
        ([c, d], 1, 1),
        ([c, e], 1, 1),
        ([b], 1, 2),
    ]
    samples = []
    for parts, start, group in rows:
        ids = np.concatenate(parts).astype(np.int32)
        mask = (np.arange(len(ids)) >= start) & ~np.isin(np.arange(len(ids)), range(72, 75))
        samples.append(Sample(Trajectory(ids, mask), float(random.normal()), group))
    return samples


def replay_rows(seed=0):
    return [
        {
            "group": str(sample.group),
            "token_ids": sample.trajectory.token_ids.tolist(),
            "loss_mask": sample.trajectory.loss_mask.astype(int).tolist(),
            "reward": sample.advantage,
        }
        for sample in awkward_samples(seed)
    ]


def shared(path):
    if not (SHARED / path).exists():
        pytest.skip(f"needs ../shared/{path}, which is not part of the repository")
    return SHARED / path


def master_weights(folder):
    """Of a model, or of a run's newest checkpoint."""
    source = open_model(str(folder))
    return {name: source.tensors.read(name, slices.whole(shape)).float() for name, shape in source.shapes.items()}
