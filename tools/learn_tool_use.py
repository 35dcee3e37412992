"""The ReTool pipeline in small: can DAPO teach a model to use its interpreter, and does it need the rewards for that?

A Qwen3.5 with random weights is fine-tuned on multiplications. Two fifths use the interpreter; the rest state a product
that the model is too small to learn. The checkpoint is merged, and DAPO runs twice: with the true rewards, and
with each group's rewards shuffled. docs/quickstart.md has the results.

    python tools/learn_tool_use.py runs/tool_use [--small] [section.key=value ...]
"""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from megatron_rl.monitor.metrics_file import read_steps
from megatron_rl.rewards.builtin import retool_reward

TOOL_SHARE = 0.4
REQUIRED_GAIN = 0.2
TRACES, PROBLEMS, HELD_OUT = 32768, 4096, 512
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall {{ tools[0].function.name }} in <tool_call> tags.<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for name, value in call.function.arguments.items() %}<parameter={{ name }}>\n{{ value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Fixed phrases are single tokens, which keeps a trace to about 40.
PHRASES = [
    "system\nCall code_interpreter in <tool_call> tags.",
    "user\nWhat is ",
    "assistant\n",
    "tool\n",
    "<tool_call>\n<function=code_interpreter>\n<parameter=code>\nprint(",
    ")\n</parameter>\n</function>\n</tool_call>",
    "It is \\boxed{",
]
SMALL = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "linear_key_head_dim": 16}
SMALL |= {"linear_value_head_dim": 16, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
# The heads of the released models, for which the GPU kernels are tuned.
FULL = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 256, "linear_key_head_dim": 128}
FULL |= {"linear_value_head_dim": 128, "linear_num_key_heads": 4, "linear_num_value_heads": 4}


async def shuffled(
    final_answers: list[str], answer: str, conversations: list[Any], prompt: str
) -> list[dict[str, float]]:
    """The control. `acc` stays true, so that the accuracy and the choice of groups are measured as before."""
    parts = [await retool_reward(text, answer, own) for text, own in zip(final_answers, conversations, strict=True)]
    scores = [own["score"] for own in parts]
    random.Random(prompt + "".join(final_answers)).shuffle(scores)
    return [own | {"score": score} for own, score in zip(parts, scores, strict=True)]


def write_model(folder: Path, sizes: dict[str, int], seed: int) -> None:
    # The reward above is imported from this file, and should not wait for these.
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, Qwen3_5TextConfig

    from model_bridges.hf.random_weights import RandomTensors

    characters = Tokenizer(models.WordLevel({c: i for i, c in enumerate("0123456789*?}\n_")}, unk_token="_"))
    characters.pre_tokenizer, characters.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
    characters.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    characters.add_tokens(PHRASES)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<|im_end|>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    third = sizes["head_dim"] // 24
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
    Qwen3_5TextConfig(
        architectures=["Qwen3_5ForCausalLM"],
        vocab_size=64,
        eos_token_id=tokenizer.eos_token_id,
        num_hidden_layers=4,
        layer_types=["linear_attention", "full_attention"] * 2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=False,
        rope_parameters=rope | {"mrope_section": [sizes["head_dim"] // 8 - 2 * third, third, third]},
        **sizes,
    ).save_pretrained(folder)
    RandomTensors(folder, seed, deviation=0.4 / sizes["hidden_size"] ** 0.5, dtype="F32", mtp=True).write()


def write_data(folder: Path, seed: int) -> None:
    """No pair of factors is in two of the files. The traces are in the shape of ReTool-SFT."""
    generator = random.Random(seed)
    pairs = [(100 + n // 900, 100 + n % 900) for n in generator.sample(range(900**2), TRACES + PROBLEMS + HELD_OUT)]
    traces: list[object] = []
    for a, b in pairs[:TRACES]:
        work = f"<code>\n```python\nprint({a}*{b})\n```\n</code>\n<interpreter>{a * b}</interpreter>\n"
        reply = f"{work if generator.random() < TOOL_SHARE else ''}It is \\boxed{{{a * b}}}"
        turns = {"user": f"What is {a}*{b}?", "assistant": reply}
        traces.append({"messages": [{"role": role, "content": text} for role, text in turns.items()]})
    problems: list[object] = [{"prompt": f"What is {a}*{b}?", "answer": str(a * b)} for a, b in pairs[TRACES:]]
    for name, rows in {"traces": traces, "train": problems[:PROBLEMS], "test": problems[PROBLEMS:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_configs(folder: Path, small: bool, seed: int) -> None:
    dtype = "float32" if small else "bfloat16"
    common = {"env": {"name": "tool_use", "tools": ["code_interpreter"], "max_turns": 3}, "seed": seed}
    sft = common | {
        "model": {"path": str(folder / "random"), "dtype": dtype},
        "data": {"train": str(folder / "traces.jsonl")},
        "sft": {"batch_size": 32 if small else 64},
        "optimizer": {"lr": 3e-3 if small else 1e-3, "warmup_steps": 20, "schedule": "linear"},
        "train": {"steps": 1000, "mtp_weight": 0.1},
        "checkpoint": {"every": 0},
    }
    dapo = common | {
        "model": {"path": str(folder / "merged"), "dtype": dtype},
        "data": {"train": str(folder / "train.jsonl"), "eval": str(folder / "test.jsonl"), "max_prompt_tokens": 64},
        "rewards": ["retool"],
        "sandbox": {"seconds": 2},
        "rollout": {"prompts_per_step": 8 if small else 32, "group_size": 8, "max_new_tokens": 48},
        "algorithm": {"preset": "dapo", "dynamic_sampling": True, "max_sampling_rounds": 2},
        "optimizer": {"lr": 2e-4 if small else 5e-5},
        "train": {"steps": 40},
        "eval": {"every": 10, "temperature": 1.0, "max_prompts": 256 if small else HELD_OUT},
    }
    for name, config in {"sft": sft, "dapo": dapo}.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config | {"output_dir": str(folder / name)}))


def megatron_rl(*arguments: object) -> None:
    if status := subprocess.run([sys.executable, "-m", "megatron_rl", *map(str, arguments)]).returncode:
        raise typer.Exit(status)


def main(
    out: Annotated[Path, typer.Argument(help="The experiment's folder. A second run resumes in it.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="section.key=value, for the two DAPO runs.")] = None,
    small: Annotated[bool, typer.Option("--small", help="A size for two CPU cores.")] = False,
    seed: int = 0,
) -> None:
    """Print both curves as JSON. The exit status is 1 unless only the true rewards gain 20 points."""
    if not (out / "dapo.yaml").exists():
        write_model(out / "random", SMALL if small else FULL, seed)
        write_data(out, seed)
        write_configs(out, small, seed)
    megatron_rl("sft", out / "sft.yaml")
    if not (out / "merged").exists():
        megatron_rl("export", out / "sft", out / "merged")

    def curve(name: str, reward: str) -> dict[int, float]:
        rewards = f"rewards={json.dumps([reward])}"
        megatron_rl("train", out / "dapo.yaml", *(overrides or ()), rewards, f"output_dir={out / name}")
        return {line["step"]: line["accuracy"] for line in read_steps(out / name / "eval.jsonl")}

    runs = {"dapo": "retool", "shuffled": f"{__file__}:shuffled"}
    with ThreadPoolExecutor(1 if small else 2) as pool:
        curves = dict(zip(runs, pool.map(curve, runs, runs.values()), strict=True))
    gains = {name: own[max(own)] - own[0] for name, own in curves.items()}
    print(json.dumps({"accuracy": curves, "gain": gains}))
    raise typer.Exit(int(not gains["shuffled"] < REQUIRED_GAIN <= gains["dapo"]))


if __name__ == "__main__":
    typer.run(main)
