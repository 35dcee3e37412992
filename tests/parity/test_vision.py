"""Packed samples with images and videos against transformers, which sees one sample at a time."""

import json

import pytest
from support import models, pictures
from support.ranks import cli

from model_bridges.families import qwen3_5_vision
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.mapping import source_shapes

TRAINED = "model.train_vision=true"
SMALL = "train.max_tokens_per_microbatch=100"
LORA = "model.lora_rank=4"
CASES = [
    *[(1, "seeing", encoder) for encoder in ("", TRAINED)],
    (1, "released", f"{TRAINED} train.share_prefixes=false"),
    (1, "moe", f"{TRAINED} train.recompute=true"),
    *[
        (2, "seeing", f"{layout} {encoder}")
        for layout in ("parallel.tp=2", f"parallel.pp=2 {SMALL}", SMALL, "parallel.cp=2")
        for encoder in ("", TRAINED)
    ],
    (2, "seeing", f"parallel.tp=2 parallel.sequence=false {SMALL} {TRAINED}"),
    (2, "untied", f"parallel.pp=2 parallel.interleave=2 {SMALL} {TRAINED}"),
    *[(2, "seeing", f"{layout} {LORA} {SMALL} {TRAINED}") for layout in ("parallel.tp=2", "parallel.cp=2")],
    (2, "moe", f"parallel.ep=2 {SMALL} {TRAINED}"),
    (4, "seeing", f"parallel.tp=2 parallel.cp=2 {SMALL} {TRAINED}"),
    (4, "seeing", f"parallel.pp=2 {LORA} {SMALL} {TRAINED}"),
]


@pytest.mark.parametrize(("ranks", "model", "settings"), CASES)
def test_matches_transformers(on_ranks, model_folder, ranks, model, settings):
    logprob_error, errors, norm_ratio, counts = on_ranks(ranks, pictures.parity, model_folder(model), settings)
    print(f"log-probs {logprob_error:.1e}, gradients {max(errors.values()):.1e}")
    assert logprob_error < 1e-4
    assert max(errors.values()) < 1e-3, max(errors, key=errors.get)
    assert ("visual.patch_embed.proj.weight" in errors) == (TRAINED in settings)
    assert LORA in settings or norm_ratio == pytest.approx(1, abs=1e-4)
    assert SMALL not in settings or any(0 in own for own in counts), "no micro-batch was without an image"


def test_a_shared_image_is_encoded_once_and_another_shares_nothing_from_there_on(on_ranks, model_folder):
    folder = model_folder("seeing")
    lengths = [len(sample.trajectory.token_ids) for sample in pictures.samples_for(folder)]
    assert on_ranks(1, pictures.encoded_images, folder, "train.share_prefixes=false") == (24, sum(lengths))
    # Five more samples open with the 9 tokens of the first. Two of them go on with its image and 5 tokens, one of those
    # with 10 more; the two with other images do not. Another pair has a prompt of 86.
    # Two samples share a prompt of 46 with a video. A third shares its first pair of frames, up to token 18.
    saved = 5 * 9 + 2 * 15 + 10 + 86 + 46 + 18
    assert on_ranks(1, pictures.encoded_images, folder, "") == (16, sum(lengths) - saved)


@pytest.mark.parametrize("size", ["0.8B", "35B-A3B"])
def test_the_table_covers_a_released_encoder(size):
    folder = models.shared(f"qwen35/Qwen3.5-{size}")
    listed = json.loads((folder / "tensors.derived.json").read_text())
    wanted = {name: tuple(entry["shape"]) for name, entry in listed.items() if name.startswith("model.visual.")}
    assert source_shapes(qwen3_5_vision.table(HFModelConfig.read(folder).architecture.vision)) == wanted


def transpose_patches():
    from model_bridges.hf.images import ImageFormat

    patches = ImageFormat.patches
    ImageFormat.patches = lambda self, pixels: patches(self, pixels).unflatten(1, (-1, 4, 4)).mT.flatten(1)


def test_verify_shows_images_and_names_the_encoder_when_it_differs(model_folder):
    finished = cli("verify", model_folder("seeing"), TRAINED, "model.dtype=bfloat16")
    assert "text, images and video" in finished.succeeded().output
    cli("verify", model_folder("seeing"), prepare=transpose_patches).refused("FAIL", "the vision encoder", status=1)
    cli("verify", model_folder("text"), TRAINED).refused("model.train_vision", "no vision encoder")
