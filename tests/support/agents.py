"""Chat models and a scripted sampler, for tests of what happens around the engine."""

import asyncio
import functools
import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from megatron_rl.chat.renderer import Renderer
from megatron_rl.config import Config
from megatron_rl.config.loading import validate
from megatron_rl.envs.environment import Environment
from megatron_rl.records import Generation, Task
from megatron_rl.sandbox.services import Services
from support.models import shared

TASK = Task("a.jsonl line 7", [{"role": "user", "content": "What is 6 * 7?"}], "42", {"level": 3})
HERMES = (
    "{% if tools %}<|im_start|>system\nCall these in <tool_call> tags: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
EFFORT = (
    "{% if reasoning_effort == 'high' %}{{ raise_exception('Too high.') }}{% endif %}"
    "Effort: {{ reasoning_effort | default('xhigh') }}\n" + HERMES
)
TEMPLATES = {"hermes": HERMES, "effort": EFFORT}


def write_tokenizer(folder, template="hermes"):
    """Byte-level with merges, so a text has many tokenisations.

    `template` is one of `TEMPLATES`, a size of Qwen3.5 such as `4B`, or another release such as `Qwen3.8-27B`.
    """
    release = template if template.startswith("Qwen") else f"Qwen3.5-{template}"
    text = TEMPLATES.get(template) or shared(f"qwen35/{release}/chat_template.jinja").read_text()
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    bpe.train_from_iterator([HERMES, "\n\n", "The answer is the function of the parameter."] * 3, trainer)
    bpe.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    bpe.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|im_end|>", chat_template=text)
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"eos_token_id": bpe.token_to_id("<|endoftext|>")}))
    return folder


def make_config(folder, **sections):
    values = {"model": {"path": str(folder)}, "output_dir": "unused", "data": {"train": "unused"}}
    return validate(Config, values | sections, (), "test")


class Stage:
    """An environment whose model says its lines, a character at a time, which is not how text is tokenised."""

    def __init__(self, folder, thinking=None, data=None, **sections):
        self.config = make_config(
            folder, data={"train": "unused", "enable_thinking": thinking, **(data or {})}, **sections
        )
        self.tokenizer, self.renderer = AutoTokenizer.from_pretrained(folder), Renderer(folder, self.config.data, 1000)
        self.environment = make_environment(self.config, self.renderer)
        self.requests, self.replies = [], []

    def play(self, *scripts, task=TASK):
        """A script is one episode's replies."""
        prompt = self.renderer.prompt(task, self.environment.tools.schemas)
        return asyncio.run(self.environment.rollout(task, prompt, [functools.partial(self._say, s) for s in scripts]))

    async def _say(self, script, prompt, most, turn):
        line = script[turn] + ("" if script[turn].endswith("<|endoftext|>") else "<|im_end|>")
        ids = []
        for token in self.tokenizer.encode(line):
            whole = token in self.tokenizer.added_tokens_decoder
            ids += (
                [token]
                if whole
                else self.tokenizer.convert_tokens_to_ids([*self.tokenizer.convert_ids_to_tokens(token)])
            )
        self.requests.append(prompt)
        self.replies.append(ids[:most])
        sampled = np.array(ids[:most], np.int32)
        routes = np.array([turn] * (len(prompt) + len(sampled) - 1) + [-1], np.int16)[:, None, None]
        return Generation(sampled, -sampled.astype(np.float32), len(ids) > most, routes, engine=f"engine {turn}")


def xml_call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def json_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def make_environment(config, renderer):
    return Environment(
        *(config.data_sets[0], renderer, Services(config.sandbox)),
        new_tokens=config.rollout.max_new_tokens,
        max_positions=100_000,
        each_turn=config.algorithm.step_advantage == "per_step",
    )
