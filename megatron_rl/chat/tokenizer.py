"""Load a model's tokenizer."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from model_bridges.errors import UserError
from model_bridges.hf.tensor_files import read_json

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TOKENIZER_FILES)


def load_model_tokenizer(folder: Path, *, trust_remote_code: bool) -> Any:
    """Load the tokenizer of a model that the config names, and turn any failure into a `UserError`."""
    if not has_tokenizer(folder):
        raise UserError(f"{folder} has no tokenizer files. Copy the model's tokenizer.json and its config there.")
    try:
        return load_tokenizer(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise UserError(
            f"The tokenizer in {folder} cannot be loaded: {str(error).splitlines()[0]} "
            "If it is code that you trust, set model.trust_remote_code=true."
        ) from None


def load_tokenizer(folder: Path, *, trust_remote_code: bool = False) -> Any:
    """Load the tokenizer in `folder`. For a Qwen model, use exactly what its `tokenizer.json` describes.

    transformers' own classes for Qwen take only the vocabulary from that file, and split text by a built-in rule.
    Qwen3.5's tokenizer_config.json names Qwen2's class, whose rule cuts Hindi and Thai words at each vowel sign.
    """
    is_qwen = str(read_json(folder / "config.json").get("model_type")).startswith("qwen")
    config_file = folder / "tokenizer_config.json"
    has_custom_code = config_file.exists() and "auto_map" in read_json(config_file)
    if is_qwen and (folder / "tokenizer.json").exists() and not has_custom_code:
        return PreTrainedTokenizerFast.from_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
