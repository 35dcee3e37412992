"""`Renderer`, which converts between messages and tokens with the model's tokenizer and chat template."""

import copy
import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_rl.chat.escaping import BREAK, Escaper, control_tokens, encode_escaped
from megatron_rl.chat.images import ImageProcessor
from megatron_rl.chat.replies import CALL, END_THINK, TAGS, THINK, answer_start, split_reply
from megatron_rl.chat.template import MARKER, PROBE_QUESTION, PROBE_REPLY, ChatTemplate, Schemas
from megatron_rl.chat.tokenizer import load_model_tokenizer
from megatron_rl.config import DataConfig
from megatron_rl.data.pictures import Picture
from megatron_rl.data.rows import message_text
from megatron_rl.data.videos import Video
from megatron_rl.records import Message, PlacedImage, Reply, Task, media_parts
from model_bridges.errors import UserError
from model_bridges.hf.images import ImageFormat
from model_bridges.hf.tensor_files import read_json

type GetImageFormat = Callable[[str], ImageFormat]
"""Return the model's image format, or raise `UserError` if it takes no images. The argument says what needs them."""

_THINK_SEARCH_TOKENS = 16
"""How many of a prompt's last tokens are searched for `<think>`. That is enough even at one token per character."""
logger = logging.getLogger(__name__)


class Renderer:
    """Converts messages to tokens, and sampled tokens to text.

    - `prompt` and `context` tokenize the start of a conversation, and `bridge` the messages between two replies.
    - `served_prompts` and `reply` tokenize a complete conversation for SFT, and `classified` for a reward model.
    - `read`, `text`, `tagged` and `spelled` decode.

    Text that spells a special token stays plain text; see `escaping`. Where a method takes an `origin`, that names the
    row or the request in errors.
    """

    def __init__(
        self,
        folder: Path,
        data: DataConfig,
        vocab: int,
        get_image_format: GetImageFormat | None = None,
        trust_code: bool = False,
    ) -> None:
        """Load the tokenizer from a model's folder. `vocab` is the number of rows in the model's embedding."""
        self._data = data
        self._vocab_size = vocab
        self._get_image_format = get_image_format
        self._image_processor: ImageProcessor | None = None
        self._tokenizer = load_model_tokenizer(folder, trust_remote_code=trust_code)
        self._template = ChatTemplate(self._tokenizer, data)

        added_tokens = self._tokenizer.added_tokens_decoder
        self._escaper = Escaper(control_tokens(added_tokens, self._template.text))
        special_ids = {token.content: token_id for token_id, token in added_tokens.items() if token.special}
        self._special_tag_ids = {special_ids[tag] for tag in TAGS if tag in special_ids}
        self._other_special_ids = set(special_ids.values()) - self._special_tag_ids
        self._end_of_turn = self._find_end_of_turn_token()
        self.stop_tokens = _stop_tokens(folder, [self._tokenizer.eos_token_id, self._end_of_turn])
        """The tokens that end a reply."""

        if not self._template.text and not data.rendered_prompts:
            logger.warning("%s has no chat template, so prompts are given to the model as plain text.", folder)

    # From messages to tokens.

    @property
    def takes_rendered_prompts(self) -> bool:
        """Whether prompts and replies are tokenized as they are, without the chat template."""
        return self._data.rendered_prompts

    def takes_reasoning_effort(self, effort: str) -> bool:
        """Return whether the template reads the variable `reasoning_effort`, and accepts this value of it."""
        return self._template.with_reasoning_effort(effort) is not None

    def with_reasoning_effort(self, effort: str | None) -> "Renderer":
        """Return a renderer that gives the template this `reasoning_effort`, if it takes it. Otherwise return this."""
        template = self._template.with_reasoning_effort(effort) if effort else None
        if template is None:
            return self
        renderer = copy.copy(self)
        renderer._template = template
        return renderer

    def prompt(self, task: Task, tools: Schemas = ()) -> list[int]:
        """Return the tokens that the model reads before its first reply to a task. `tools` replace the task's."""
        if self._data.rendered_prompts:
            tokens = self._encode_rendered_prompt(task)
        elif self._template.text or media_parts(task.messages):
            tokens = self._tokenize_prompt(task.messages, tools or task.tools, task.origin)
        else:
            tokens = self._encode_plain_prompt(task)
        self._check_vocabulary(tokens, task.origin)
        return tokens

    def context(self, messages: Sequence[Message], tools: Schemas) -> list[int]:
        """Return the tokens of a prompt that an environment has built."""
        return self._tokenize_prompt(messages, tools, "an environment's messages")

    def bridge(self, last_token: int, messages: Sequence[Message]) -> list[int]:
        """Return the tokens between a reply that ended in `last_token` and the next reply, with `messages` in them.

        Rendering the whole conversation again would change it: templates drop earlier reasoning, and text does not
        always tokenize back into what was sampled. So the messages are rendered after a stand-in for the reply.
        """
        origin = "an observation"
        rendered = self._render([PROBE_QUESTION, PROBE_REPLY, *messages], (), origin)
        _, marker, after_reply = rendered.partition(MARKER)
        if not marker:
            raise UserError(f"{self._template.name} leaves out earlier replies, so it cannot hold several turns.")
        tokens = self._expand_images(self.encode(after_reply), messages, origin)
        # The template starts by ending the reply's turn, which the model has already done unless it was cut off.
        if tokens and tokens[0] == last_token:
            return tokens[1:]
        return tokens

    def served_prompts(
        self, messages: Sequence[Message], replies: Iterable[int], tools: Schemas, origin: str
    ) -> Iterator[list[int]]:
        """Yield the prompt that an inference server would build for each reply. `replies` are indices of `messages`."""
        if self._data.rendered_prompts:
            for reply in replies:
                yield self.prompt(Task(origin, list(messages[:reply])))
            return
        # The prompts repeat each other's turns, so the cache lets each turn be tokenized only once.
        encode_turn = functools.cache(self.encode)
        for reply in replies:
            history = messages[:reply]
            text = self._render(history, tools, origin)
            tokens = [token for turn in self._split_turns(text) for token in encode_turn(turn)]
            self._check_vocabulary(tokens, origin)
            yield self._expand_images(tokens, history, origin)

    def reply(self, messages: Sequence[Message], tools: Schemas, origin: str) -> list[int]:
        """Return the tokens that the model would have to sample to give the last message, with its stop token."""
        if self._data.rendered_prompts:
            return self._encode_rendered_reply(messages[-1], origin)
        prompt = self._render(messages[:-1], tools, origin)
        whole = self._render(messages, tools, origin, add_generation_prompt=False)
        if not whole.startswith(prompt):
            raise UserError(
                f"{origin} has a reply that does not continue the chat template's prompt, which ends in "
                f"{prompt[-40:]!r}. If the reply has reasoning, set data.enable_thinking=true."
            )
        tokens = self.encode(whole.removeprefix(prompt))
        stop_positions = [position for position, token in enumerate(tokens) if token in self.stop_tokens]
        if not stop_positions:
            raise UserError(
                f"The chat template ends a reply in {origin} with none of the model's stop tokens, so the model would "
                "never learn to stop. Set eos_token in its tokenizer_config.json to the token that ends a turn."
            )
        return tokens[: stop_positions[-1] + 1]

    def classified(self, messages: Sequence[Message], tools: Schemas, origin: str) -> list[int]:
        """Return the tokens of a whole conversation, up to the one at which a sequence classifier scores it.

        In transformers that is the last token that is not the padding token.
        """
        tokens = self.encode(self._render(messages, tools, origin, add_generation_prompt=False))
        while tokens and tokens[-1] == self._tokenizer.pad_token_id:
            tokens.pop()
        self._check_vocabulary(tokens, origin)
        return self._expand_images(tokens, messages, origin)

    def encode(self, text: str) -> list[int]:
        """Tokenize text in which each special token that is not escaped becomes that token."""
        return encode_escaped(self._tokenizer, text)

    # From tokens to text. The embedding has more rows than the tokenizer has tokens, and those decode to nothing.

    def read(self, given: Sequence[int], sampled: Sequence[int]) -> tuple[str, Reply]:
        """Return a sampled reply as text, and split into its parts. `given` are the tokens just before it."""
        text = self.text(sampled)
        text_with_tags = self.tagged(sampled) if self._special_tag_ids else text
        return text, split_reply(text_with_tags, opened=self.opens_reasoning(given))

    def text(self, tokens: Sequence[int]) -> str:
        """Decode tokens without any special or stop tokens."""
        kept = [token for token in tokens if token not in self.stop_tokens]
        return self._tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def tagged(self, sampled: Sequence[int]) -> str:
        """Decode like `text`, but keep the tags for reasoning and tool calls even if they are special tokens."""
        kept = [token for token in sampled if token not in self._other_special_ids and token not in self.stop_tokens]
        return self.spelled(kept)

    def spelled(self, tokens: Sequence[int]) -> str:
        """Decode tokens with all special tokens spelled out."""
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def opens_reasoning(self, prompt: Sequence[int]) -> bool:
        """Return whether a prompt ends in `<think>`, so that the reply starts as reasoning."""
        return self.spelled(prompt[-_THINK_SEARCH_TOKENS:]).rstrip().endswith(THINK)

    # Tools.

    def check_tools(self, tools: Schemas, need: str = "env.tools is set") -> None:
        """Refuse tools if the template does not ask for calls in the syntax that we parse. `need` starts the error."""
        if tools and CALL not in self._render([PROBE_QUESTION], tools, "the tools"):
            raise _tool_calls_unsupported(need)

    def shows_tools(self, tools: Schemas) -> bool:
        """Return whether the template tells the model about these tools."""
        with_tools = self._render([PROBE_QUESTION], tools, "the tools")
        without_tools = self._render([PROBE_QUESTION], (), "the tools")
        return with_tools != without_tools

    # Images and videos.

    @property
    def expects_images(self) -> bool:
        return self._image_processor is not None

    def expect_images(self, need: str) -> None:
        """Turn images on. `need` says what has them, for the error if the model takes none.

        A run reads `expects_images` once its data is checked, to decide whether its models have a vision encoder.
        """
        assert self._get_image_format is not None
        if self._image_processor is None:
            self._image_processor = ImageProcessor(self._get_image_format(need), self._data)

    def picture(self, image: Any, origin: str) -> Picture:
        """Wrap an image from an environment or a tool. It is copied, because its owner may go on drawing on it."""
        if isinstance(image, Picture):
            return image
        return Picture(copy.copy(image), origin, self._data)

    def video(self, part: dict[str, Any], origin: str) -> Video:
        """Wrap the video in a part of an environment's message."""
        if isinstance(part.get("video"), Video):
            return part["video"]
        return Video(copy.deepcopy(part), origin, self._data)

    def images(self, tokens: list[int], messages: Sequence[Message], offset: int = 0) -> tuple[PlacedImage, ...]:
        """Decode the messages' media, and return each image and pair of frames with its position in the sequence.

        `tokens` are what `prompt`, `context` or `bridge` returned for these messages, and start at position `offset`.
        """
        if self._image_processor is None:
            return ()
        return self._image_processor.locate(tokens, messages, offset)

    def recorded(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages as they are written to `rollouts/`, with file names instead of pixels."""
        if self._image_processor is None:
            return list(messages)
        return self._image_processor.with_file_names(messages)

    def _expand_images(self, tokens: list[int], messages: Sequence[Message], origin: str) -> list[int]:
        if not media_parts(messages):
            return tokens
        if self._image_processor is None:
            raise UserError(
                f"There is an image or video in {origin}, but the run began without any. Set env.images=true."
            )
        return self._image_processor.expand_placeholders(tokens, messages, origin)

    # Tokenizing with the chat template.

    def _tokenize_prompt(self, messages: Sequence[Message], tools: Schemas, origin: str) -> list[int]:
        tokens = self.encode(self._render(messages, tools, origin))
        return self._expand_images(tokens, messages, origin)

    def _render(
        self, messages: Sequence[Message], tools: Schemas, origin: str, *, add_generation_prompt: bool = True
    ) -> str:
        """Check and escape the messages and tools, and apply the template to them.

        With `add_generation_prompt`, the text ends where a new reply starts. Without it, the last message is a reply
        to train on.
        """
        if not self._template.text:
            raise UserError(
                "Tools, images, several turns and `sft` need a chat template, and the model has none. "
                "Name a Jinja file in data.chat_template."
            )
        if any(message.get("tool_calls") for message in messages) and self._template.drops_tool_calls:
            raise _tool_calls_unsupported(f"There are tool calls in {origin}")
        if any(message["role"] == "tool" for message in messages) and self._template.drops_tool_results:
            raise _tool_calls_unsupported(f"There is a tool's result in {origin}")
        try:
            escaped = self._escaper.messages(messages)
            schemas = self._escaper.tools(tools)
        except RecursionError:
            raise UserError(f"There is a value in {origin} that is nested too deeply.") from None
        for index, message in enumerate(escaped):
            if message["role"] == "assistant":
                is_trained = not add_generation_prompt and index == len(escaped) - 1
                escaped[index] = self._move_reasoning(message, is_trained=is_trained)
        text = self._template.apply(escaped, schemas, origin, add_generation_prompt=add_generation_prompt)
        if self._image_processor is None:
            return text
        return self._image_processor.add_timestamps(text, messages, origin)

    def _move_reasoning(self, reply: Message, *, is_trained: bool) -> Message:
        """Return a reply with its reasoning where this template looks for it: in `reasoning_content` or in the text."""
        content = reply.get("content")
        if not isinstance(content, str):
            return reply
        reasoning = reply.get("reasoning_content")
        start = answer_start(content, opened=False)
        if start:  # The text contains reasoning that has ended.
            if not self._template.reads_reasoning_key:
                return reply
            return reply | {
                "reasoning_content": reasoning or split_reply(content).reasoning,
                "content": content[start:].lstrip("\n"),
            }
        if reasoning and is_trained and not self._template.reads_reasoning_key:
            return reply | {"content": f"{THINK}\n{reasoning}\n{END_THINK}\n\n{content}"}
        return reply

    def _find_end_of_turn_token(self) -> int | None:
        """Return the added token that the chat template puts after a reply, or None if it puts none there.

        A base model's files may name only `<|endoftext|>`, although its template ends each turn with `<|im_end|>`.
        """
        tokens = self.encode(self._template.text_after_reply().lstrip())
        if tokens and tokens[0] in self._tokenizer.added_tokens_decoder:
            return tokens[0]
        return None

    def _split_turns(self, text: str) -> list[str]:
        """Cut rendered text before each end-of-turn token. The pieces give the same tokens as the whole."""
        if self._end_of_turn is None:
            return [text]
        return self._turn_boundary.split(text)

    @functools.cached_property
    def _turn_boundary(self) -> re.Pattern[str]:
        """Matches before an end-of-turn token, except after whitespace, which a token with `lstrip` would absorb."""
        token = self._tokenizer.added_tokens_decoder[self._end_of_turn]
        return re.compile(rf"(?<!\s)(?={re.escape(token.content)})")

    def _check_vocabulary(self, tokens: list[int], origin: str) -> None:
        if not tokens or max(tokens) >= self._vocab_size:
            raise UserError(f"{origin} gives no tokens, or one that the model lacks. Is this its own tokenizer?")

    # Tokenizing without the chat template.

    def _encode_plain_prompt(self, task: Task) -> list[int]:
        """Tokenize the joined texts of a task's messages, for a model that has no chat template."""
        text = self._escaper.prompt_text("\n\n".join(map(message_text, task.messages)))
        # Only the first piece gets the special tokens that the tokenizer adds, such as BOS.
        first_piece, _, rest = text.partition(BREAK)
        return self._tokenizer.encode(first_piece) + self.encode(rest)

    def _encode_rendered_prompt(self, task: Task) -> list[int]:
        """Tokenize a prompt that already holds a template's text, under `data.rendered_prompts`."""
        if len(task.messages) > 1 or media_parts(task.messages):
            raise UserError(
                f"{task.origin} has several messages, an image or a video, and data.rendered_prompts takes one text. "
                "Put all of the prompt in that text, or unset the key."
            )
        text = message_text(task.messages[0])
        # A template writes the BOS token itself. For a model without a template, the tokenizer adds it.
        return self.encode(text) if self._template.text else self._tokenizer.encode(text)

    def _encode_rendered_reply(self, reply: Message, origin: str) -> list[int]:
        """Tokenize the text that continues a rendered prompt, and end it with a stop token."""
        if reply.get("tool_calls") or reply.get("reasoning_content"):
            raise UserError(f"{origin} has reasoning or tool calls outside its text. Unset data.rendered_prompts.")
        tokens = self.encode(message_text(reply))
        if tokens and tokens[-1] in self.stop_tokens:
            return tokens
        if not self.stop_tokens:
            raise UserError("The model has no stop token. Set eos_token in its tokenizer_config.json.")
        stop_token = self.stop_tokens[-1] if self._end_of_turn is None else self._end_of_turn
        return [*tokens, stop_token]


def _stop_tokens(folder: Path, from_tokenizer: Sequence[int | None]) -> tuple[int, ...]:
    """Collect the end tokens that any of the model's files names. Qwen3.5's config and tokenizer differ in theirs."""
    model_config = read_json(folder / "config.json")
    configs = [model_config, model_config.get("text_config") or {}]
    generation_config = folder / "generation_config.json"
    if generation_config.exists():
        configs.append(read_json(generation_config))
    tokens = set(from_tokenizer)
    for config in configs:
        ids = config.get("eos_token_id")
        tokens.update(ids if isinstance(ids, list) else [ids])
    return tuple(sorted(token for token in tokens if token is not None))


def _tool_calls_unsupported(need: str) -> UserError:
    return UserError(
        f"{need}, but the model's chat template does not ask for calls in <tool_call> tags, as Qwen's do. "
        "Name such a template in data.chat_template, or use an environment that reads the model's own syntax."
    )
