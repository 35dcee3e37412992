"""Messages -> prompt tokens, and sampled tokens -> text, by the model's own tokenizer and chat template."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from megatron_rl.config import Config
from megatron_rl.data.rows import message_text
from megatron_rl.records import Message, Task
from model_bridges.errors import UserError
from model_bridges.tensor_files import read_json

type Schemas = Sequence[dict[str, Any]]

# Unicode keeps these code points for a program's own use.
_REPLY, _BREAK = "\ufdd0", "\ufdd1"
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
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self.stop_tokens = _stop_tokens(folder, self._tokenizer.eos_token_id)
        if not self._tokenizer.chat_template:
            logger.warning("%s has no chat template, so prompts are given to the model as plain text.", folder)

    def prompt(self, task: Task, tools: Schemas = ()) -> list[int]:
        if self._tokenizer.chat_template:
            tokens = self._encode(self._render(task.messages, tools, task.origin))
        else:
            tokens = self._tokenizer.encode("\n\n".join(map(message_text, task.messages)))
        if not tokens or max(tokens) >= self._vocab:
            raise UserError(f"{task.origin} gives no tokens, or one that the model lacks. Is this its own tokenizer?")
        return tokens

    def context(self, messages: Sequence[Message], tools: Schemas) -> list[int]:
        """A prompt that an environment has built."""
        return self._encode(self._render(self._defused(messages), tools, "an environment's messages"))

    def bridge(self, last_token: int, messages: Sequence[Message]) -> list[int]:
        """The tokens between a reply that ended in `last_token` and the next one, around these messages.

        Rendering the real conversation again would change it: templates drop earlier reasoning, and text does not
        tokenise back into what was sampled. So the messages are rendered after a stand-in for the reply.
        """
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
        _, found, text = self._render([*before, *self._defused(messages)], (), "an observation").partition(_REPLY)
        if not found:
            raise UserError("The model's chat template leaves out earlier replies, so it cannot hold several turns.")
        tokens = self._encode(text)
        return tokens[1:] if tokens[:1] == [last_token] else tokens

    def reply(self, messages: Sequence[Message], tools: Schemas, origin: str) -> list[int]:
        """What the model would have to sample to give the last of these messages, up to its stop token."""
        prompt, whole = self._render(messages[:-1], tools, origin), self._render(messages, tools, origin, reply=False)
        if not whole.startswith(prompt):
            raise UserError(
                f"{origin} has a reply that does not go on from the chat template's prompt, which ends in "
                f"{prompt[-40:]!r}. If the reply has reasoning, set data.enable_thinking=true."
            )
        tokens = self._encode(whole[len(prompt) :])
        stops = [index for index, token in enumerate(tokens) if token in self.stop_tokens]
        if not stops:
            raise UserError(
                f"The chat template ends a reply in {origin} with none of the model's stop tokens, so the model would "
                "never learn to stop. Set eos_token in its tokenizer_config.json to the token that ends a turn."
            )
        return tokens[: stops[-1] + 1]

    def check_tools(self, tools: Schemas) -> None:
        question = [{"role": "user", "content": "?"}]
        if tools and "<tool_call>" not in self._render(question, tools, "env.tools"):
            raise UserError(
                "env.tools is set, but the model's chat template does not ask for calls in <tool_call> tags, as "
                "Qwen's do. Use such a template, or an environment that reads the model's own syntax."
            )

    def text(self, tokens: Sequence[int]) -> str:
        """The embedding has more rows than the tokenizer has tokens; those read as nothing."""
        known = [token for token in tokens if token not in self.stop_tokens]
        return self._tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _render(self, messages: Sequence[Message], tools: Schemas, origin: str, reply: bool = True) -> str:
        if not self._tokenizer.chat_template:
            raise UserError(
                "Tools, several turns and `sft` need a chat template. Add chat_template.jinja to the model."
            )
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tools=list(tools) or None, add_generation_prompt=reply, tokenize=False, **self._options
            )
        except Exception as error:
            raise UserError(f"The model's chat template refuses {origin}: {error}") from None

    def _encode(self, text: str) -> list[int]:
        pieces = text.encode(errors="replace").decode().split(_BREAK)
        return [token for piece in pieces for token in self._tokenizer.encode(piece, add_special_tokens=False)]

    def _defused(self, messages: Sequence[Message]) -> list[Message]:
        """A program that prints `<|im_end|>` must not end a turn, so such text is tokenised in two pieces."""

        def defuse(text: str) -> str:
            return self._special.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text)

        return [m | {"content": defuse(m["content"])} if isinstance(m.get("content"), str) else m for m in messages]


def _stop_tokens(folder: Path, tokenizers_own: int | None) -> tuple[int, ...]:
    """All that any of the model's files names: Qwen3.5's config and tokenizer name different ones."""
    config, generation = read_json(folder / "config.json"), folder / "generation_config.json"
    places = [config, config.get("text_config") or {}, read_json(generation) if generation.exists() else {}]
    named = [tokenizers_own, *(place.get("eos_token_id") for place in places)]
    return tuple(sorted({t for ids in named for t in (ids if isinstance(ids, list) else [ids]) if t is not None}))
