"""Configs and a tokenizer for models with the released Qwen3.5 shapes."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

SIZES: dict[str, dict[str, Any]] = {
    "2B": {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "4B": {
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
        "tie_word_embeddings": True,
    },
    "9B": {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
        "tie_word_embeddings": False,
    },
    "27B": {
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
        "tie_word_embeddings": False,
    },
    "35B-A3B": {
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "linear_num_value_heads": 32,
        "tie_word_embeddings": False,
    },
    "tiny": {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "vocab_size": 1000,
        "tie_word_embeddings": True,
    },
}
"""Each size's text config, where it adds to `COMMON` or differs from it."""
# With so small a vocabulary, the output head takes no time.
SIZES["35B-A3B, four layers"] = SIZES["35B-A3B"] | {
    "num_hidden_layers": 4,
    "vocab_size": 1024,
    "tie_word_embeddings": True,
}
SIZES["tiny MoE"] = SIZES["tiny"] | {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
COMMON: dict[str, Any] = {
    "vocab_size": 248320,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "mamba_ssm_dtype": "float32",
    "dtype": "bfloat16",
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
VISION_ENCODER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
"""The vision encoder of the 2B and the 4B."""
MINIMAL_VISION_ENCODER = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}


def write_config(folder: Path, size: str, real_encoder: bool = False, **changes: Any) -> None:
    """Write the `config.json` of a vision-language model, as released. `changes` override its text config.

    The vision encoder is minimal, which is enough for measurements on text, unless `real_encoder` is set.
    """
    text = COMMON | SIZES[size] | changes
    vision = VISION_ENCODER if real_encoder and not size.startswith("tiny") else MINIMAL_VISION_ENCODER
    is_moe = "num_experts" in text
    AutoConfig.for_model(
        "qwen3_5_moe" if is_moe else "qwen3_5",
        architectures=["Qwen3_5MoeForConditionalGeneration" if is_moe else "Qwen3_5ForConditionalGeneration"],
        text_config=text,
        vision_config=vision | {"out_hidden_size": text["hidden_size"]},
        image_token_id=min(248056, text["vocab_size"] - 2),
        video_token_id=min(248057, text["vocab_size"] - 3),
        tie_word_embeddings=text["tie_word_embeddings"],
    ).save_pretrained(folder)


def write_tokenizer(folder: Path, size: str) -> None:
    """Write a tokenizer in which token n is the word `n`, and the last token ends a sequence.

    So a prompt has an exact length, and every sampled token can be decoded.
    """
    end_token = (COMMON | SIZES[size])["vocab_size"] - 1
    vocab = {str(token): token for token in range(end_token)}
    vocab["<end>"] = end_token
    backend = Tokenizer(models.WordLevel(vocab, unk_token="<end>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>").save_pretrained(folder)
