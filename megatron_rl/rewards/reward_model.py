"""The `reward_model` reward, which scores replies with a Hugging Face sequence classifier in a worker process.

torch and transformers are imported inside the functions, so that commands that need neither start quickly.
"""

import functools
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveInt

from megatron_rl.chat.escaping import Escaper, control_tokens, encode_escaped
from megatron_rl.config import RewardConfig
from megatron_rl.config.section import Section
from megatron_rl.config.tasks import read_options
from megatron_rl.data.rows import message_text
from megatron_rl.records import Message, Task
from megatron_rl.rewards.worker import Workers
from model_bridges.errors import UserError
from model_bridges.hf import hub

CONFIG_AND_TOKENIZER = ["*.json", "*.jinja", "*.model", "*.txt"]
"""Patterns for a model's files other than its weights."""


class RewardModelOptions(Section):
    """The `options` of the `reward_model` reward. docs/rewards.md describes them."""

    path: Annotated[str, AfterValidator(os.path.expanduser)]
    label: str | None = None
    device: str = Field(default="cpu", pattern=r"^(cpu|cuda(:\d+)?)$")
    max_tokens: PositiveInt | None = None
    overlong: Literal["drop", "truncate"] = "drop"


class RewardModel:
    """The `reward_model` reward. It sends each group to a worker process, which holds the model."""

    def __init__(self, config: RewardConfig) -> None:
        import torch

        self._options = checked_options(config)
        device = self._options.device
        if device != "cpu" and not torch.cuda.is_available():
            raise UserError(f"The reward model's `device` is {device}, but there is no GPU. Set it to cpu.")
        # `Rewards` looks for this attribute, to allow the key `workers` on an async reward.
        self.workers = Workers(f"{__name__}:score_responses", config.workers)

    async def __call__(self, responses: list[str], task: Task) -> list[Any]:
        prompt = [{"role": message["role"], "content": message_text(message)} for message in task.messages]
        return await self.workers(prompt=prompt, responses=responses, options=self._options)


def checked_options(config: RewardConfig) -> RewardModelOptions:
    """Read the reward's options, and check them against the model's config. No weights are downloaded."""
    from transformers import AutoConfig

    options = read_options(RewardModelOptions, config.options, "The reward `reward_model`")
    try:
        folder = _locate(options.path, CONFIG_AND_TOKENIZER)
        model_config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, UserError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"The reward model {options.path} cannot be opened: {cause}") from None

    architectures = model_config.architectures
    if not any(name.endswith("ForSequenceClassification") for name in architectures or []):
        raise UserError(
            f"The reward model {options.path} is not a sequence classifier. Its architectures are {architectures}."
        )
    labels = list(model_config.id2label.values())
    needs_label = bool(options.label) or len(labels) > 1
    if needs_label and options.label not in labels:
        raise UserError(f"Set the option `label` of the reward model {options.path} to one of {', '.join(labels)}.")
    return options


def download(path: str) -> Path:
    """Return the model's folder, after downloading it if `path` is a hub id."""
    folder = _locate(path, [*CONFIG_AND_TOKENIZER, "model*.safetensors"])
    if any(folder.glob("model*.safetensors")):
        return folder
    # Many classifiers have only PyTorch's `.bin` files.
    return _locate(path, [*CONFIG_AND_TOKENIZER, "pytorch_model*.bin"])


def _locate(path: str, files: list[str]) -> Path:
    if hub.is_hub_id(path):
        return hub.download_model(path, only=files)
    return hub.locate(path)


def score_responses(prompt: list[Message], responses: list[str], options: RewardModelOptions) -> list[Any]:
    """Score a group's responses. This runs in the worker process.

    Each distinct response gets a forward pass to itself, so that padding cannot change a score.
    """
    scores = {response: _score_response(prompt, response, options) for response in dict.fromkeys(responses)}
    return [scores[response] for response in responses]


def _score_response(prompt: list[Message], response: str, options: RewardModelOptions) -> float | dict[str, Any]:
    """Return the model's only logit, or the probability of `options.label`. Return no score for too long a text."""
    import torch

    tokenizer, model = _load_model(options)
    max_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    max_tokens = min(limit for limit in (options.max_tokens, tokenizer.model_max_length, max_positions) if limit)
    truncate_to = max_tokens if options.overlong == "truncate" else None
    inputs = _tokenize(tokenizer, prompt, response, truncate_to=truncate_to)
    num_tokens = inputs["input_ids"].shape[1]
    if num_tokens > max_tokens:
        error = f"{num_tokens} tokens are over the model's limit of {max_tokens}; see the option `overlong`."
        return {"score": None, "error": error}

    with torch.inference_mode():
        inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
        logits = model(**inputs).logits[0].float()  # [labels]
    if len(logits) == 1:
        return float(logits[0])
    label_ids = {label: index for index, label in model.config.id2label.items()}
    return float(logits.softmax(dim=0)[label_ids[options.label]])


def _tokenize(tokenizer: Any, prompt: list[Message], response: str, *, truncate_to: int | None) -> Any:
    """Return the model's inputs, each of shape [1, tokens]. Truncation drops tokens from the start."""
    import torch

    if not tokenizer.chat_template:
        question = "\n\n".join(map(message_text, prompt))
        # `verbose=False` silences the warning about a long text, which the caller reports itself.
        length_options = {"truncation": True, "max_length": truncate_to} if truncate_to else {"verbose": False}
        return tokenizer([question], [response], return_tensors="pt", split_special_tokens=True, **length_options)

    # Escaping keeps a reply that spells out a control token from ending its turn with it.
    escaper = Escaper(control_tokens(tokenizer.added_tokens_decoder, str(tokenizer.chat_template)))
    messages = escaper.messages([*prompt, {"role": "assistant", "content": response}])
    token_ids = encode_escaped(tokenizer, tokenizer.apply_chat_template(messages, tokenize=False))
    if truncate_to:
        token_ids = token_ids[-truncate_to:]
    return {"input_ids": torch.tensor([token_ids])}


@functools.cache
def _load_model(options: RewardModelOptions) -> tuple[Any, Any]:
    """Return the tokenizer and the model, which are loaded once per process."""
    from model_bridges.runtime.optional import hide_unusable_packages

    hide_unusable_packages()
    import torch
    import transformers

    from megatron_rl.chat.tokenizer import load_tokenizer
    from model_bridges.hf import patches

    transformers.logging.disable_progress_bar()
    folder = download(options.path)
    device = options.device
    if device == "cuda":  # Without an index, use this rank's GPU.
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        device = f"cuda:{local_rank % torch.cuda.device_count()}"
    dtype = "float32" if device == "cpu" else "auto"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype)
    patches.apply_output_gate_type(model)
    tokenizer = load_tokenizer(folder)
    tokenizer.truncation_side = "left"
    return tokenizer, model.to(device).eval()
