"""Models at the released Qwen3.5 shapes, without their weights."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SIZES: dict[str, dict[str, Any]] = {
    name: dict(zip(FIELDS, sizes, strict=True), linear_num_value_heads=value_heads, tie_word_embeddings=tied)
    for name, sizes, value_heads, tied in [
        ("2B", (2048, 6144, 24, 8, 2), 16, True),
        ("4B", (2560, 9216, 32, 16, 4), 32, True),
        ("9B", (4096, 12288, 32, 16, 4), 32, False),
    ]
}
SIZES["35B-A3B, four layers"] = {
    **{"hidden_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 2},
    **{"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
    **{"shared_expert_intermediate_size": 512, "linear_num_value_heads": 32},
    # So small a head takes no time.
    **{"vocab_size": 1024, "tie_word_embeddings": True},
}
SIZES["tiny"] = dict(zip(FIELDS, (64, 128, 4, 4, 2), strict=True), linear_num_key_heads=1, linear_num_value_heads=2)
SIZES["tiny"] |= {"vocab_size": 1000, "tie_word_embeddings": True}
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
"""The 2B's and the 4B's."""


def write_config(folder: Path, size: str, real_encoder: bool = False, **changes: Any) -> None:
    """The released wrapper. Measurements on text get only a token of a vision encoder."""
    text = COMMON | SIZES[size] | changes
    vision = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}
    vision = VISION_ENCODER if real_encoder and size != "tiny" else vision
    AutoConfig.for_model(
        "qwen3_5_moe" if "num_experts" in text else "qwen3_5",
        architectures=[f"Qwen3_5{'Moe' * ('num_experts' in text)}ForConditionalGeneration"],
        text_config=text,
        vision_config=vision | {"out_hidden_size": text["hidden_size"]},
        image_token_id=min(248056, text["vocab_size"] - 2),
        tie_word_embeddings=text["tie_word_embeddings"],
    ).save_pretrained(folder)


def write_tokenizer(folder: Path, size: str) -> None:
    """Token n is the word `n`, so a prompt has an exact length and every sampled token decodes."""
    vocab = {str(token): token for token in range((COMMON | SIZES[size])["vocab_size"] - 1)}
    words = Tokenizer(models.WordLevel(vocab | {"<end>": len(vocab)}, unk_token="<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>").save_pretrained(folder)
