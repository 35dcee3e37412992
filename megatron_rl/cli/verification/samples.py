"""The made-up samples on which `verify` compares the two models."""

from dataclasses import replace

import numpy as np

from megatron_rl.algorithms.samples import Sample
from megatron_rl.data.pictures import placed
from megatron_rl.records import PlacedImage, Trajectory
from model_bridges.architecture import VisionShape


def make_samples(vocab: int, seed: int) -> list[Sample]:
    """Return two groups of random text. Their lengths are on both sides of the delta rule's chunk of 64 tokens."""
    random = np.random.default_rng(seed)
    samples = []
    for group, (prompt_length, response_lengths) in enumerate([(70, (67, 9, 1)), (2, (81, 20))]):
        prompt = random.integers(vocab, size=prompt_length)
        for length in response_lengths:
            token_ids = np.concatenate([prompt, random.integers(vocab, size=length)]).astype(np.int32)
            trajectory = Trajectory(token_ids, np.arange(len(token_ids)) >= prompt_length)
            samples.append(Sample(trajectory, advantage=random.normal(), group=group))
    return samples


def make_image_samples(vocab: int, shape: VisionShape, seed: int) -> list[Sample]:
    """Return two groups whose prompts each have a wide image, a tall one and a video.

    The prompts have the same tokens and differ only in the tall image, so prefix sharing must tell them apart.
    """
    random = np.random.default_rng([seed, 1])

    def random_image(*, start: int, rows: int, columns: int, frames: tuple[int, ...] = ()) -> PlacedImage:
        pixels = random.integers(256, size=(*frames, rows * shape.cell, columns * shape.cell, 3), dtype=np.uint8)
        return replace(placed(pixels, shape.cell), start=start)

    wide = random_image(start=3, rows=3, columns=7)
    tall_images = [random_image(start=30, rows=5, columns=2) for _ in range(2)]
    video = [random_image(start=start, rows=2, columns=3, frames=(shape.frames,)) for start in (44, 54)]
    prompt = random.integers(vocab, size=65)
    for pair in video:
        prompt[pair.start : pair.stop] = shape.video_placeholder
    for image in (wide, tall_images[0]):
        prompt[image.start : image.stop] = shape.placeholder

    samples = []
    for group, tall in enumerate(tall_images, start=2):  # Groups 0 and 1 are those of `make_samples`.
        for length in (25, 4):
            token_ids = np.concatenate([prompt, random.integers(vocab, size=length)]).astype(np.int32)
            # A policy may sample the placeholder, which is then a token like any other.
            token_ids[-2] = shape.placeholder
            trajectory = Trajectory(token_ids, np.arange(len(token_ids)) >= len(prompt), images=(wide, tall, *video))
            samples.append(Sample(trajectory, advantage=random.normal(), group=group))
    return samples
