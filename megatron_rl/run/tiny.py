"""`builtin:tiny` and its variants are Qwen3.5 with random weights and a few characters, built on the spot."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3_5Config, Qwen3_5TextConfig

from model_bridges.hf.random_weights import RandomTensors

TOKENS = [*"0123456789+?", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"]
TEMPLATE = (
    "{% for message in messages %}<|{{ 'user' if message.role == 'system' else message.role }}|>{{ message.content }}"
    "{% if message.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
VISION_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
VISION_TEMPLATE = TEMPLATE.replace(
    "{{ message.content }}",
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}",
)
TEXT: dict[str, Any] = {
    "eos_token_id": len(TOKENS) - 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "tie_word_embeddings": False,
}
VISION_ENCODER = {
    "depth": 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_heads": 2,
    "num_position_embeddings": 16,
}
PATCH = 4
"""So one token covers the 8 x 8 pixels of a digit from scikit-learn."""


def write_tiny_model(folder: Path, seed: int, mtp: bool = False) -> None:
    write_tokenizer(folder, [], TEMPLATE)
    Qwen3_5TextConfig(architectures=["Qwen3_5ForCausalLM"], vocab_size=len(TOKENS), **TEXT).save_pretrained(folder)
    RandomTensors(folder, seed, deviation=0.05, dtype="F32", mtp=mtp).write()


def write_tiny_vision_model(folder: Path, seed: int, **sizes: int) -> None:
    """Write the tiny model with a vision encoder. `sizes` replace those of the language model."""
    write_tokenizer(folder, VISION_TOKENS, VISION_TEMPLATE)
    text = TEXT | sizes | {"vocab_size": len(TOKENS) + len(VISION_TOKENS)}
    pairs = text["head_dim"] // 8
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
    roles = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    Qwen3_5Config(
        architectures=["Qwen3_5ForConditionalGeneration"],
        text_config=text | {"rope_parameters": rope | {"mrope_section": [(pairs + n) // 3 for n in (2, 1, 0)]}},
        vision_config=VISION_ENCODER | {"patch_size": PATCH, "out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=False,
        **{role: len(TOKENS) + index for index, role in enumerate(roles)},
    ).save_pretrained(folder)
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": PATCH}
    limits = {"size": {"shortest_edge": (2 * PATCH) ** 2, "longest_edge": 64 * (2 * PATCH) ** 2}}
    colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | limits | colours, indent=2) + "\n")
    processor = {"video_processor_type": "Qwen3VLVideoProcessor", "patch_size": PATCH}
    limits = {"size": {"shortest_edge": 2 * (2 * PATCH) ** 2, "longest_edge": 512 * (2 * PATCH) ** 2}}
    (folder / "video_preprocessor_config.json").write_text(json.dumps(processor | limits | colours, indent=2) + "\n")
    RandomTensors(folder, seed, deviation=0.4 / text["hidden_size"] ** 0.5, dtype="F32", encoder=True).write()


def write_tokenizer(folder: Path, special: list[str], template: str) -> None:
    characters = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, unk_token="?"))
    characters.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    characters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, eos_token=TOKENS[-1], chat_template=template)
    tokenizer.add_tokens(TOKENS[-4:-1])
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.save_pretrained(folder)


WRITERS: dict[str, Callable[[Path, int], None]] = {
    "builtin:tiny": write_tiny_model,
    "builtin:tiny_mtp": functools.partial(write_tiny_model, mtp=True),
    "builtin:tiny_vision": write_tiny_vision_model,
}
