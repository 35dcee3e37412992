"""`ChatSession` talks to a model in this process, for the `chat` command. It shows each reply as it is sampled.

The engines' processes return only whole replies. So this uses the transformers backend directly, also on a GPU.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

import torch

from megatron_rl.chat.replies import THINK
from megatron_rl.chat.turns import ContextFull, LimitReached, Limits, TurnTree
from megatron_rl.config import Config
from megatron_rl.config.secrets import register_secrets
from megatron_rl.engines.protocol import EngineSpec
from megatron_rl.engines.transformers.backend import TransformersBackend
from megatron_rl.envs.episode import Episode, Transcript
from megatron_rl.envs.tools import Toolbox
from megatron_rl.records import Generation, Message, PlacedImage, Request, Task
from megatron_rl.run import lora
from megatron_rl.run.collecting import make_renderer
from megatron_rl.sandbox.services import Services
from megatron_rl.utils.progress import phase
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.weights import StoredWeights

_INCOMPLETE_CHARACTER = "\N{REPLACEMENT CHARACTER}"
"""What a tokenizer decodes the first tokens of a character to, until its last one comes."""


class ChatSession:
    """The messages so far, and the model that answers the next one. `show` gets each new piece of text."""

    def __init__(self, config: Config, model: HFCheckpoint, *, show: Callable[[str], None]) -> None:
        if config.data.rendered_prompts:
            raise UserError(
                "With data.rendered_prompts, the prompts' template is in the data, and chat cannot know it. To use "
                "the model's own, add data.rendered_prompts=false."
            )
        self._config = config
        self._show = show
        self._renderer = make_renderer(config, model)
        self._renderer.context([{"role": "user", "content": "?"}], ())  # Refuses a model without a chat template.
        register_secrets(config.env, [])
        self._tools = Toolbox(config.env, Services(config.sandbox))
        if self._tools.image_tool_names:
            raise UserError(
                f"The tool `{self._tools.image_tool_names[0]}` returns images, and chat has only text. Name the other "
                "tools in env.tools, or add 'env.tools=[]'."
            )
        self._renderer.check_tools(self._tools.schemas)
        self.tool_names = self._tools.names

        positions = model.architecture.max_positions
        self._limits = Limits(
            turns=config.env.max_turns,
            turn_tokens=config.env.max_turn_tokens,
            prompt_tokens=positions - 1,
            new_tokens=config.rollout.max_new_tokens,
            length=positions,
            length_name="the model's context",
        )
        adapter = lora.adapter_to_sample_with(config, model)
        with phase("Loading the weights"):
            self._backend = _load_backend(adapter.merged_into(model) if adapter else model, config.model.dtype)
        self._reply_numbers = itertools.count()
        self._messages: list[Message] = []
        self.clear()

    def clear(self) -> None:
        """Forget all messages but the system prompt."""
        system_prompt = self._config.data.system_prompt
        self._messages = [{"role": "system", "content": system_prompt}] if system_prompt else []

    async def say(self, text: str) -> str | None:
        """Show the reply to a user's message, with any tool calls and their results.

        Return the name of the limit that cut it off, if one did. After an error, the conversation is as it was.
        """
        task = Task("your message", [*self._messages, {"role": "user", "content": text}])
        tree = TurnTree(self._sample, self._renderer, self._limits)
        try:
            prompt = tree.render(None, task.messages, self._tools.schemas)
            tree.check_room(None, len(prompt))
        except ContextFull:
            raise UserError(
                f"The conversation no longer fits into the model's {self._limits.length:,} tokens. Shorten the "
                "message, or start again with /clear."
            ) from None

        episode = Episode(task, prompt, self._tools, Transcript(tree=tree, open_session=_no_gateway))
        try:
            await episode.generate()
            while self.tool_names:
                results = await episode.call_tools()
                if not results:
                    break
                for result in results:
                    self._show(f"[tool] {result}\n")
                await episode.generate()
            limit = tree.turns[-1].cut_by
        except LimitReached as reached:
            limit = str(reached)
        self._messages = episode.messages
        return limit

    async def _sample(
        self,
        prompt: list[int],
        max_tokens: int,
        turn_number: int,
        /,
        *images: PlacedImage,
        stop: tuple[str, ...] = (),
        answer_stop: tuple[str, ...] = (),
    ) -> Generation:
        """Sample one reply, and show its text as it grows. This is the episode's `Sampler`."""
        config = self._config
        request = Request(
            prompt=prompt,
            max_new_tokens=max_tokens,
            temperature=config.eval.temperature,
            top_p=config.eval.top_p,
            top_k=config.eval.top_k,
            stop_tokens=self._renderer.stop_tokens,
            seed=config.seed + (next(self._reply_numbers) << 32),
        )
        if self._renderer.opens_reasoning(prompt):
            self._show(f"{THINK}\n")
        shown_chars = 0
        with contextlib.closing(self._backend.stream(request)) as stream:
            for generation in stream:
                text = self._renderer.tagged(generation.token_ids.tolist())
                complete = text.rstrip(_INCOMPLETE_CHARACTER)
                self._show(complete[shown_chars:])
                shown_chars = max(shown_chars, len(complete))
                if any(stop_text in text for stop_text in config.rollout.stop):
                    generation = replace(generation, truncated=False)
                    break
                await asyncio.sleep(0)  # Ctrl-C cancels the task here.
        self._show(text[shown_chars:] + "\n")
        return generation


def _load_backend(model: HFCheckpoint, dtype: str) -> TransformersBackend:
    spec = EngineSpec(
        kind="transformers",
        files={},
        dtype=dtype,
        temperature=1.0,
        raw_logprobs=False,
        max_length=model.architecture.max_positions,
        reports_routes=False,
        options={},
    )
    try:
        backend = TransformersBackend(spec, model.folder)
        backend.read_weights(StoredWeights(model, getattr(torch, dtype)))
    except torch.OutOfMemoryError:
        raise UserError(
            "The model does not fit into the free memory of one GPU. Choose a free GPU with CUDA_VISIBLE_DEVICES, or "
            "export the model and serve it with vLLM."
        ) from None
    return backend


async def _no_gateway(_: TurnTree) -> NoReturn:
    raise AssertionError("Only an environment asks for an endpoint, and chat runs none.")
