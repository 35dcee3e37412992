"""The models, adapters, rows and environments of the matrix."""

import json
import shutil
import zlib

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import models, pictures
from support.agents import xml_call
from support.ranks import write_lines
from support.videos import write_video

from matrix.factors import VIDEO_TOKENS
from megatron_rl.run import tiny

MODELS = {
    "qwen3_5": "seeing_mtp",
    "qwen3_5_moe": "moe_mtp",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3_moe_mixed",
    "qwen3_next": "next_mtp",
}
"""Their names in `support.models`."""
OTHER_MODELS = {
    "qwen3_5": "seeing",
    "qwen3_5_moe": "untied",
    "qwen3": "qwen3_moe",
    "qwen3_moe": "qwen3_moe_mixed",
    "qwen3_next": "qwen3",
}
"""For each policy, a model with other weights to be its reference, teacher or critic. Most have another shape."""
CALLS = 50
END_TOKENS = 12
ROWS = 8


def write_model(name, folder, seed):
    """Write a model in whose tokenizer many tokens are whole tool calls or end a reply, so random weights do both."""
    models.write(name, folder)
    torch.manual_seed(seed)
    weights = load_file(folder / "model.safetensors")
    weights = {key: weight + 0.01 * torch.randn_like(weight) for key, weight in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    tiny.write_tokenizer(folder, [], "{% if tools %}<tool_call>{% endif %}" + tiny.VISION_TEMPLATE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([xml_call("look", number=number) for number in range(CALLS)])
    letters = models.PLACEHOLDERS["image_token_id"] - len(tokenizer)
    tokenizer.add_tokens([chr(ord("一") + index) for index in range(letters)])
    ends = [tokenizer.eos_token_id, *range(len(tokenizer) - END_TOKENS, len(tokenizer))]
    tokenizer.add_tokens(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"], special_tokens=True)
    assert len(tokenizer) == models.VOCAB
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))

    vision = getattr(transformers.AutoConfig.from_pretrained(folder), "vision_config", None)
    if vision:
        pixels = (2 * vision.patch_size) ** 2
        settings = {"patch_size": vision.patch_size, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        sizes = {
            "preprocessor_config.json": {"shortest_edge": pixels, "longest_edge": 64 * pixels},
            "video_preprocessor_config.json": {"shortest_edge": 2 * pixels, "longest_edge": 2 * pixels * VIDEO_TOKENS},
        }
        for file, size in sizes.items():
            (folder / file).write_text(json.dumps(settings | {"size": size}))


def write_adapter(base, folder, merged):
    """Write an adapter that PEFT has made, and the model into which PEFT has merged it."""
    has_encoder = hasattr(transformers.AutoConfig.from_pretrained(base), "vision_config")
    loader = transformers.AutoModelForImageTextToText if has_encoder else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    options = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj", "v_proj", "o_proj", "out_proj"])
    model = peft.get_peft_model(loader.from_pretrained(base, dtype=torch.float32), options)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    shutil.copytree(base, merged)
    model.merge_and_unload().save_pretrained(merged)


def write_rows(folder, media, *, pairs):
    """Write rows of which every third has only text. The prompts are long enough to be shared."""
    rows = []
    for index in range(ROWS):
        row = {"prompt": str(7 ** (12 + 2 * index))}
        if pairs:
            row |= {"chosen": str(3**index), "rejected": str(5 ** (ROWS - index))}
        else:
            row["answer"] = str(11 ** (index % 4))
        if media != "text" and index % 3:
            pictures.noise(32 * (1 + index % 2), 32, seed=index).save(folder / f"{index}.png")
            row["images"] = [f"{index}.png"]
        if media == "video" and index % 3:
            row["videos"] = [write_video(folder / f"{index}.mp4", 10 + 3 * index).name]
        rows.append(row)
    return write_lines(folder / "rows.jsonl", rows)


class Inputs:
    """Writes each model and adapter when a case first needs it."""

    def __init__(self, folder):
        self._folder = folder

    def of(self, case, folder):
        """Return the paths that a case's settings name. `start` is the model that it begins as."""
        name = case["model"]
        paths = {role: self._folder / name / role for role in ("model", "other_model", "adapter", "merged")}
        if not paths["merged"].exists():
            write_model(MODELS[name], paths["model"], seed=1)
            write_model(OTHER_MODELS[name], paths["other_model"], seed=2)
            write_adapter(paths["model"], paths["adapter"], paths["merged"])
        paths["start"] = paths["merged" if case["weights"] == "adapter" else "model"]
        paths["rows"] = write_rows(folder, case["media"], pairs=case.get("command", "sft") != "sft")
        return paths


async def reward(response):
    return zlib.crc32(response.encode()) / 2**32


async def game(episode):
    """Two agents share a conversation, after a host that has its own and is not trained."""
    await episode.generate([{"role": "user", "content": "0"}], agent="host", train=False)
    for agent in ("a", "b", "a"):
        reply = await episode.generate(agent=agent)
        episode.add_reward(await reward(reply), agent=agent)
        episode.observe("+")


def look(number: int) -> str:
    """Look a number up."""
    return str(number**2)
