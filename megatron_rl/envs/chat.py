"""Messages -> prompt tokens, and sampled tokens -> text, by the model's own tokenizer and chat template."""

import logging
from collections.abc import Sequence
from pathlib import Path

from transformers import AutoTokenizer

from megatron_rl.config import Config
from megatron_rl.data.rows import message_text
from megatron_rl.records import Task
from model_bridges.errors import UserError
from model_bridges.tensor_files import read_json

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
logger = logging.getLogger(__name__)


class Chat:
    def __init__(self, folder: Path, config: Config, vocab: int) -> None:
        if not any((folder / name).exists() for name in TOKENIZER_FILES):
            raise UserError(f"{folder} has no tokenizer files. Copy the model's tokenizer.json and its config there.")
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.model.trust_remote_code)
        except Exception as error:
            raise UserError(
                f"The tokenizer in {folder} cannot be loaded: {str(error).splitlines()[0]} "
                "If it is code that you trust, set model.trust_remote_code=true."
            ) from None
        thinking = config.data.enable_thinking
        self._options = {} if thinking is None else {"enable_thinking": thinking}
        self._vocab = vocab
        self.stop_tokens = _stop_tokens(folder, self._tokenizer.eos_token_id)
        if not self._tokenizer.chat_template:
            logger.warning("%s has no chat template, so prompts are given to the model as plain text.", folder)

    def prompt(self, task: Task) -> list[int]:
        if self._tokenizer.chat_template:
            try:
                text = self._tokenizer.apply_chat_template(
                    task.messages, add_generation_prompt=True, tokenize=False, **self._options
                )
            except Exception as error:
                raise UserError(f"The model's chat template refuses {task.origin}: {error}") from None
            tokens = self._tokenizer.encode(text, add_special_tokens=False)
        else:
            tokens = self._tokenizer.encode("\n\n".join(map(message_text, task.messages)))
        if not tokens or max(tokens) >= self._vocab:
            raise UserError(f"{task.origin} gives no tokens, or one that the model lacks. Is this its own tokenizer?")
        return tokens

    def text(self, tokens: Sequence[int]) -> str:
        """The embedding has more rows than the tokenizer has tokens; those read as nothing."""
        known = [token for token in tokens if token not in self.stop_tokens]
        return self._tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def _stop_tokens(folder: Path, tokenizers_own: int | None) -> tuple[int, ...]:
    """All that any of the model's files names: Qwen3.5's config and tokenizer name different ones."""
    config, generation = read_json(folder / "config.json"), folder / "generation_config.json"
    places = [config, config.get("text_config") or {}, read_json(generation) if generation.exists() else {}]
    named = [tokenizers_own, *(place.get("eos_token_id") for place in places)]
    return tuple(sorted({t for ids in named for t in (ids if isinstance(ids, list) else [ids]) if t is not None}))
