"""`builtin:tiny`: a Qwen3.5 with random weights and a tokenizer of a few characters, built on the spot."""

from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3_5TextConfig

from model_bridges.random_weights import RandomTensors

NAME = "builtin:tiny"
TOKENS = [*"0123456789+?", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"]
TEMPLATE = (
    "{% for message in messages %}<|{{ 'user' if message.role == 'system' else message.role }}|>{{ message.content }}"
    "{% if message.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def write_tiny_model(folder: Path, seed: int) -> None:
    characters = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, unk_token="?"))
    characters.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    characters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, eos_token=TOKENS[-1], chat_template=TEMPLATE)
    tokenizer.add_tokens(TOKENS[-4:-1])
    tokenizer.save_pretrained(folder)
    Qwen3_5TextConfig(
        architectures=["Qwen3_5ForCausalLM"],
        vocab_size=len(TOKENS),
        eos_token_id=len(TOKENS) - 1,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        linear_num_key_heads=4,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        tie_word_embeddings=False,
    ).save_pretrained(folder)
    RandomTensors(folder, seed, deviation=0.05, dtype="F32").write()
