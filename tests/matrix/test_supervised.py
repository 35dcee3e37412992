"""`sft`, `dpo` and `reward-model` with every pair of features, against transformers and a plain run on one rank."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from support import runs
from support.ranks import read_lines
from transformers.video_utils import load_video

from matrix import commands, factors, plain_models, twins
from matrix.commands import STEPS

pytestmark = pytest.mark.slow
BETA = 0.1
BATCH_SIZE = 5
EVALUATED_ROWS = 2


@pytest.mark.parametrize("case", factors.supervised_cases(), ids=factors.name_of)
def test_a_combination(case, inputs, tmp_path):
    paths = inputs.of(case, tmp_path)
    run, twin = tmp_path / "run", tmp_path / "twin"
    commands.train(case, paths, run, "data.shuffle=false")
    commands.train(commands.plain(case), paths, twin, "data.shuffle=false")
    twins.assert_same_training(run, twin, case["dtype"])
    twins.assert_same_evaluation(run, twin, case["dtype"])

    loaded = plain_models.Models(paths, run)
    rows = read_lines(paths["rows"])
    tolerance = 1e-4 if case["dtype"] == "float32" else 0.05
    for step, metrics in enumerate(runs.metrics(run)):
        # A reward model's head starts at random.
        if step or case["command"] != "reward-model":
            batch = (rows * STEPS)[step * BATCH_SIZE :][:BATCH_SIZE]
            assert metrics["loss"] == pytest.approx(loss_of(case, paths, loaded, step, batch), abs=tolerance)
    held_out = read_lines(run / "eval.jsonl")[-1]["loss"]
    assert held_out == pytest.approx(loss_of(case, paths, loaded, STEPS, rows[:EVALUATED_ROWS]), abs=tolerance)


@torch.no_grad()
def loss_of(case, paths, loaded, step, rows):
    """Return the loss on `rows` of the weights after `step`."""
    if case["command"] == "sft":
        return -float(torch.cat([logprobs(loaded.after(step), paths, row, "answer") for row in rows]).mean())

    if case["command"] == "reward-model":
        classifier = transformers.AutoModelForSequenceClassification.from_pretrained(loaded.export(step))

        def score(row, side):
            return classifier.float()(**inputs_of(paths, row, side), use_cache=False).logits[0, 0]
    else:
        reference = loaded.named("start" if case["command"] == "dpo" else "other_model")

        def score(row, side):
            return BETA * (logprobs(loaded.after(step), paths, row, side) - logprobs(reference, paths, row, side)).sum()

    margins = torch.stack([score(row, "chosen") - score(row, "rejected") for row in rows])
    return -float(F.logsigmoid(margins).mean())


def logprobs(model, paths, row, column):
    """Return the log-probs of the reply in a row's `column`, and of the token that ends it."""
    inputs = inputs_of(paths, row, column)
    every = model.model(**inputs, use_cache=False).logits[0, :-1].log_softmax(-1)
    return every.gather(1, inputs["input_ids"][0, 1:, None])[-len(row[column]) - 1 :, 0]


def inputs_of(paths, row, column):
    """Return a conversation as transformers' own processor and video decoder make it."""
    model = paths["model"]
    folder = paths["rows"].parent
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    media = "".join(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video") if f"{kind}s" in row)
    text = f"<|user|>{media}{row['prompt']}<|assistant|>{row[column]}<|end|>"
    if not media:
        return {"input_ids": tokenizer(text, return_tensors="pt")["input_ids"]}
    for_images = transformers.Qwen2VLImageProcessorPil.from_pretrained(model)
    for_videos = transformers.Qwen3VLVideoProcessor.from_pretrained(model, cap_pixels_per_frame=False)
    arguments = {"images": [Image.open(folder / name) for name in row["images"]]}
    if "videos" in row:
        frames, metadata = load_video(str(folder / row["videos"][0]), backend="pyav")
        arguments |= {"videos": [frames], "video_metadata": [metadata]}
    processor = transformers.Qwen3VLProcessor(for_images, tokenizer, for_videos)
    return processor(text=[text], return_tensors="pt", **arguments)
