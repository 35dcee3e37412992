"""Images, samples that hold them, and a model whose tokenizer has a whole call of `zoom` as one token."""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from benchmarks.updating import train_on
from PIL import Image
from transformers import AutoTokenizer

from megatron_rl.algorithms.samples import Sample
from megatron_rl.checkpoint.reader import open_model
from megatron_rl.cli.verification import comparison
from megatron_rl.cli.verification.reference import Reference
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.data.pictures import placed
from megatron_rl.records import Trajectory
from megatron_rl.run import tiny
from megatron_rl.run.starting import checked_layout
from megatron_rl.training.model_spec import resolve_model_spec
from megatron_rl.training.trainer import Trainer
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.runtime import distributed
from support import models, trainers
from support.agents import xml_call
from support.trainers import make_config

PLACEHOLDER = models.PLACEHOLDERS["image_token_id"]
VIDEO_PLACEHOLDER = models.PLACEHOLDERS["video_token_id"]
ZOOM = xml_call("zoom", box=[0, 0, 500, 1000])


class Pair(NamedTuple):
    """A pair of frames, by the seeds of their noise."""

    rows: int
    columns: int
    first: int
    second: int


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def sequence(cell, *pieces):
    """Tokens and images from runs of tokens and from `(rows, columns, seed)`. `Pair` has two frames of a video."""
    ids, images = [], []
    for piece in pieces:
        if isinstance(piece, Pair):
            frames = [noise(piece.columns * cell, piece.rows * cell, seed) for seed in (piece.first, piece.second)]
            images.append(replace(placed(np.stack(frames), cell), start=len(ids)))
            piece = [VIDEO_PLACEHOLDER] * (piece.rows * piece.columns)
        elif isinstance(piece, tuple):
            rows, columns, seed = piece
            images.append(replace(placed(np.array(noise(columns * cell, rows * cell, seed)), cell), start=len(ids)))
            piece = [PLACEHOLDER] * (rows * columns)
        ids += map(int, piece)
    return ids, tuple(images)


def image_samples(cell):
    """Equal tokens with other images, or with one turned; a tool's image; a sampled placeholder; and plain text.

    Then a video, the same with two frames swapped, and videos beside an image of the same size.
    """
    random = np.random.default_rng(0)
    a, b, c, d, e = (random.integers(120, size=n) for n in (9, 5, 20, 3, 40))
    wide, other, turned, large = (2, 5, 1), (2, 5, 2), (5, 2, 1), (7, 10, 3)
    rows = [
        ([a, wide, b], [c], 0),
        ([a, wide, b], [d, [PLACEHOLDER], d], 0),
        ([a, wide, b], [c[:10], d, (3, 1, 4), d, (3, 1, 5), b], 0),
        ([a, other, b], [c], 1),
        ([a, turned, b], [c], 2),
        ([large, d, wide, d], [b], 3),
        ([large, d, wide, d], [d], 3),
        ([a], [e], 4),
        ([e, c], [e], 5),
        ([b, Pair(2, 5, 1, 2), d, Pair(2, 5, 3, 4), d, Pair(2, 5, 5, 5), b], [c], 6),
        ([b, Pair(2, 5, 1, 2), d, Pair(2, 5, 3, 4), d, Pair(2, 5, 5, 5), b], [d, [VIDEO_PLACEHOLDER], d], 6),
        ([b, Pair(2, 5, 1, 2), d, Pair(2, 5, 4, 3), d, Pair(2, 5, 5, 5), b], [c], 7),
        ([d, Pair(2, 5, 6, 7), d, wide, d, Pair(4, 1, 8, 9), d, Pair(4, 1, 8, 9), d], [b], 8),
    ]
    samples = []
    for prompt, response, group in rows:
        ids, images = sequence(cell, *prompt, *response)
        mask = np.arange(len(ids)) >= len(sequence(cell, *prompt)[0])
        for image in images:
            mask[image.start : image.stop] = False
        samples.append(Sample(Trajectory(np.array(ids, np.int32), mask, images=images), float(random.normal()), group))
    return samples


def samples_for(folder):
    return image_samples(HFModelConfig.read(folder).architecture.vision.cell)


def make_trainer(folder, settings=""):
    distributed.join()
    config, source = make_config(folder, settings), open_model(str(folder))
    reference = open_model(str(folder)) if config.algorithm.kl_coef else None
    layout = checked_layout(config, source.architecture, distributed.size())
    spec = resolve_model_spec(TrainerSettings.of(config), source, has_images=True)
    return Trainer(TrainerSettings.of(config), layout, source, reference, spec=spec)


@functools.cache
def expected(folder, train_vision):
    return Reference(folder, torch.float32, torch.device("cpu"), train_vision).differentiate(samples_for(folder), 1.0)


def parity(folder, settings):
    """The largest log-prob difference, each tensor's gradient error, the norm over the true one, and the images in
    each micro-batch of each rank. Under LoRA, whose adapters start at nothing, only the encoder is compared."""
    trainer, samples = make_trainer(folder, settings), samples_for(folder)
    model = trainer.model
    wanted = expected(folder, model.spec.train_vision) if distributed.rank() == 0 else None
    if model.spec.lora:
        model.trained_shapes = {name: shape for name, shape in model.trained_shapes.items() if "lora" not in name}
    errors = comparison.measure(trainer, samples, wanted)
    norm = float(trainer.optimizer._megatron.get_grad_norm())
    true_norm = wanted and float(torch.cat([x.flatten() for x in wanted.gradients.values()]).double().norm())
    counts = distributed.gather([len(batch.images) for batch in trainer.prepare(samples).batches])
    by_tensor = {name: errors.relative([name]) for name in errors.gradients}
    return float(errors.logprobs.max()), by_tensor, wanted and norm / true_norm, counts


def encoded_images(folder, settings):
    """How many images an update gives to the encoder, and the tokens that it computes."""
    trainer, seen = make_trainer(folder, settings), []
    trainer.model.stages[0].vision_encoder.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0]))
    tokens = train_on(trainer, samples_for(folder), 0.0)["tokens_computed"]
    return len(seen), tokens


def write_zooming_model(folder):
    """The token for `+` becomes a call, which random weights then make often enough."""
    tiny.write_tiny_vision_model(folder, seed=0)
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace('"+"', '"' + ZOOM.replace("\n", "\\n") + '"'))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = "{% if tools %}<tool_call>{% endif %}" + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    return folder


def has_encoder_for_text(folder):
    trainer = trainers.make_trainer(folder)
    names = [*trainer.weights.shapes, *dict(trainer.model.stages[0].named_parameters())]
    return any("visual" in name or "encoder" in name for name in names)
