"""Images in data: their forms, how they load, their size, and what is wrong with them."""

import base64
import http.server
import io
import json
import threading
from collections import Counter

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits
from support.pictures import noise
from support.ranks import write_lines
from transformers import Qwen2VLImageProcessorPil, Qwen3_5Config

from megatron_rl.config import DataConfig
from megatron_rl.data import data_warnings, load_tasks
from megatron_rl.data.pictures import Picture
from model_bridges.errors import UserError
from model_bridges.families import qwen3_5_vision
from model_bridges.hf.images import ImageFormat
from model_bridges.hf.videos import VideoFormat

A, B = noise(40, 24, 1), noise(16, 56, 2)
SHAPE = qwen3_5_vision.translate(Qwen3_5Config())


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pics").mkdir()
    A.save(tmp_path / "pics" / "a.png")
    B.save(tmp_path / "pics" / "b.png")
    return tmp_path


def load(path, split="train", **settings):
    return load_tasks(str(path), DataConfig(**settings), split)


def read(task):
    """The last message, with A and B for the images that equal them."""
    content, names = task.messages[-1]["content"], {A.tobytes(): "A", B.tobytes(): "B"}
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or f"[{names[part['image'].full.tobytes()]}]" for part in content)


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


def test_every_form_of_a_row_gives_the_same_messages(folder):
    url = "data:image/png;base64," + base64.b64encode(encoded(B)).decode()
    rows = [
        ({"prompt": "none"}, "none"),
        ({"prompt": "none", "image": None}, "none"),
        ({"prompt": "x", "image": "pics/a.png"}, "[A]x"),
        ({"prompt": "x", "Image Path": "pics\\a.png "}, "[A]x"),
        ({"prompt": "x", "images": [str(folder / "pics/b.png"), (folder / "pics/a.png").as_uri()]}, "[B][A]x"),
        ({"prompt": "x<image>y<image>", "images": ["pics/a.png", {"image": url}]}, "x[A]y[B]"),
        ({"prompt": "x<|vision_start|><|image_pad|><|vision_end|>", "images": "['pics/a.png']"}, "x[A]"),
        ({"prompt": user("x", {"type": "image"}), "image": {"bytes": None, "path": "pics/b.png"}}, "x[B]"),
        ({"prompt": user({"type": "image", "image": "pics/a.png"})}, "[A]"),
        (
            {"prompt": user({"type": "image_url", "image_url": {"url": url}}, "x<image>"), "img": "pics/a.png"},
            "[B]x[A]",
        ),
    ]
    tasks = load(write_lines(folder / "rows.jsonl", [row for row, _ in rows]))
    assert [read(task) for task in tasks] == [wanted for _, wanted in rows]
    assert tasks.first_with_media["image"].endswith("line 3")


def test_parquet_bytes_and_a_hub_image_column_mix_with_text(folder):
    images = [[], [{"bytes": encoded(A), "path": "gone.png"}, {"bytes": encoded(B), "path": None}]]
    prompts = [[{"role": "user", "content": text}] for text in ("x", "<image>y<image>")]
    pq.write_table(pa.table({"prompt": prompts, "images": images}), folder / "verl.parquet")
    assert list(map(read, load(folder / "verl.parquet"))) == ["x", "[A]y[B]"]
    pq.write_table(pa.table({"question": ["x", "y"], "scan": [encoded(A), None]}), folder / "plain.parquet")
    assert list(map(read, load(folder / "plain.parquet", image_key="scan"))) == ["[A]x", "y"]
    features = datasets.Features({"problem": datasets.Value("string"), "image": datasets.Image()})
    datasets.Dataset.from_dict({"problem": ["x", "y"], "image": [None, B]}, features).save_to_disk(folder / "hub")
    assert list(map(read, load(folder / "hub"))) == ["x", "[B]y"]


def test_warnings_go_by_the_images_too(folder):
    rows = [{"prompt": "x", "image": f"pics/{name}.png"} for name in "ab"]
    assert not data_warnings(load(write_lines(folder / "two.jsonl", rows)), None)
    assert "duplicates" in data_warnings(load(write_lines(folder / "same.jsonl", rows[:1] * 2)), None)[0]
    blind = load(write_lines(folder / "blind.jsonl", [{"prompt": "x<image>y", "scan": "pics/a.png"}]))
    assert "data.image_key" in data_warnings(blind, None)[0]


def shown(content):
    return np.array(Picture(content, "row 1", DataConfig()).full).tolist()


def test_images_load_as_a_viewer_shows_them():
    red, blue, white = [255, 0, 0], [0, 0, 255], [255, 255, 255]
    assert shown(encoded(Image.fromarray(np.array([[7, 200]], np.uint8)))) == [[[7] * 3, [200] * 3]]
    assert shown(encoded(Image.fromarray(np.array([[257 * 7, 65535]], np.uint16)))) == [[[7] * 3, white]]
    assert shown(encoded(Image.fromarray(np.array([[False, True]])))) == [[[0] * 3, white]]
    palette = Image.frombytes("P", (2, 1), bytes([1, 0]))
    palette.putpalette(red + blue)
    for kind in ("PNG", "GIF"):
        assert shown(encoded(palette, kind)) == [[blue, red]]
        assert shown(encoded(palette, kind, transparency=0)) == [[blue, white]]
    layered = Image.fromarray(np.array([[[0, 0, 0, 0], [*red, 255], [*blue, 51]]], np.uint8))
    assert shown(encoded(layered)) == [[white, red, [204, 204, 255]]]
    assert shown(encoded(Image.new("LA", (1, 1), (0, 0)))) == [[white]]
    assert shown(encoded(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "TIFF")) == [[red]]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation_is_applied(kind):
    upright = np.kron(np.array([[0, 80, 160], [240, 120, 40]], np.uint8), np.ones((16, 16), np.uint8))
    # By the standard: where the stored image's first row and column lie in the view.
    stored = {2: upright[:, ::-1], 3: upright[::-1, ::-1], 5: upright.T, 6: np.rot90(upright), 8: np.rot90(upright, -1)}
    for orientation, pixels in stored.items():
        (exif := Image.Exif())[0x0112] = orientation
        content = encoded(Image.fromarray(pixels), kind, exif=exif, **{"WEBP": {"lossless": True}}.get(kind, {}))
        assert np.abs(np.array(shown(content))[..., 0] - upright).max() <= 2, orientation


@pytest.mark.parametrize(("width", "height"), [(640, 480), (33, 700), (20, 20), (1500, 1100), (256, 256)])
def test_patches_equal_those_of_transformers_processor(tmp_path, width, height):
    size = {"shortest_edge": 1 << 16, "longest_edge": 1 << 20}
    theirs = Qwen2VLImageProcessorPil(patch_size=16, size=size, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4])
    theirs.save_pretrained(tmp_path)
    wanted, ours = theirs(noise(width, height), return_tensors="pt"), ImageFormat.read(tmp_path, SHAPE)
    image = Picture(noise(width, height), "row 1", DataConfig()).resized(ours.grid, SHAPE.cell)
    assert wanted["image_grid_thw"].tolist() == [[1, 2 * image.rows, 2 * image.columns]]
    torch.testing.assert_close(ours.patches(torch.tensor(image.pixels)), wanted["pixel_values"], atol=1e-6, rtol=0)


@given(st.integers(1, 100_000), st.integers(1, 100_000), st.integers(1, 2000))
def test_any_aspect_ratio_stays_within_the_limit(height, width, most):
    image_format = ImageFormat(SHAPE, VideoFormat(SHAPE), least_pixels=min(64, most) * 1024, most_pixels=most * 1024)
    rows, columns = image_format.grid(height, width)
    assert 1 <= rows * columns <= most
    assert sorted(image_format.grid(width, height)) == sorted((rows, columns))


@pytest.mark.parametrize(
    ("row", "settings", "words"),
    [
        ({"image": "pics/gone.png"}, {}, "`pics/gone.png`.*not a file"),
        ({"image": "pics"}, {}, "not a file"),
        ({"image": "x" * 5000}, {}, "not a file"),
        ({"image": "pics/text.png"}, {}, "damaged"),
        ({"image": "pics/half.png"}, {}, "truncated"),
        ({"image": "pics/a.png"}, {"max_image_pixels": 900}, "40 x 24.*data.max_image_pixels"),
        ({"image": "pics/huge.bmp"}, {}, "data.max_image_pixels"),
        ({"image": "data:image/png;base64,abc"}, {}, "base64"),
        ({"image": "s3://bucket/a.png"}, {"allow_image_urls": True}, "s3://bucket/a.png.*https"),
        ({"image": 7}, {}, "7 for an image"),
        ({"image": {"name": "pics/a.png"}}, {}, "for an image"),
        ({"prompt": "<image><image>", "image": "pics/a.png"}, {}, "1 image.* 2 marker"),
        ({"prompt": user("x", {"type": "image"})}, {}, "0 image.* 1 marker"),
        ({"prompt": [{"role": "system", "content": "<image>"}, *user("x")], "image": "pics/a.png"}, {}, "system"),
    ],
)
def test_a_bad_image_names_its_row(folder, row, settings, words):
    (folder / "pics" / "text.png").write_text("404 Not Found")
    (folder / "pics" / "half.png").write_bytes(encoded(A)[:900])
    header = encoded(A, "BMP")
    (folder / "pics" / "huge.bmp").write_bytes(header[:18] + (30_000).to_bytes(4, "little") * 2 + header[26:])
    path = write_lines(folder / "rows.jsonl", [{"prompt": "x", "image": "pics/b.png"}, {"prompt": "x"} | row])
    with pytest.raises(UserError, match=f"rows.jsonl line 2 .*{words}"):
        tasks = load(path, **settings)
        assert "half" in str(row), "only damage behind the header may wait until the row is drawn"
        assert tasks[1].images


def test_a_column_of_another_meaning_can_be_ignored_and_a_wrong_name_cannot(folder):
    path = write_lines(folder / "rows.jsonl", [{"prompt": "x", "image": "python:3.12"}])
    assert read(load(path, image_key=False)[0]) == "x"
    with pytest.raises(UserError, match=r"data\.image_key"):
        load(path, image_key="scan")


def test_a_url_is_fetched_only_when_allowed(folder):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), lambda *given: Handler(*given, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}/pics"
        rows = [{"prompt": "x", "image": f"{site}/a.png"}, {"prompt": user({"image_url": {"url": f"{site}/gone.png"}})}]
        for row in rows:
            with pytest.raises(UserError, match=r"line 1 .*data\.allow_image_urls=true"):
                load(write_lines(folder / "one.jsonl", [row]))
        assert not asked
        tasks = load(write_lines(folder / "rows.jsonl", rows), allow_image_urls=True)
        assert (read(tasks[0]), asked) == ("[A]x", ["/pics/a.png"])
        with pytest.raises(UserError, match=r"line 2 .*404"):
            read(tasks[1])
        server.shutdown()


def test_the_digit_sets_show_their_answers_and_hold_writings_out():
    digits = load_digits()
    labels = {pixels.astype(int).tobytes(): int(n) for pixels, n in zip(digits.images, digits.target, strict=True)}

    def glyphs(task):
        ink = ((255 - np.array(task.images[0])[..., 0]) / 255 * 16).round().astype(int)
        return [glyph.tobytes() for glyph in np.hsplit(ink, ink.shape[1] // 8)]

    seen = {}
    for name, split, solve in [
        ("read", "train", lambda numbers: "".join(map(str, numbers))),
        ("add", "eval", lambda numbers: str(sum(numbers))),
    ]:
        tasks = list(load(f"builtin:{name}_digits", split, digits={"side": 8, "counts": [1, 3]}))
        seen[split] = [glyphs(task) for task in tasks]
        assert [task.answer for task in tasks] == [solve([labels[glyph] for glyph in row]) for row in seen[split]]
    assert Counter(map(len, seen["eval"])) == {1: 359, 3: 359}
    assert not set().union(*seen["train"]) & set().union(*seen["eval"])
    blank = load("builtin:read_digits", "eval", digits={"blank": True, "canvas": 200})[2].images[0]
    assert (blank.size, blank.getcolors()) == ((200, 200), [(40_000, (255, 255, 255))])


def test_digits_come_from_a_folder_or_a_set_that_the_user_names(tmp_path):
    images = [Image.new("L", (28, 28), 20 * digit) for digit in range(10)]
    for digit, image in enumerate(images):
        (tmp_path / "folder" / str(digit)).mkdir(parents=True)
        image.save(tmp_path / "folder" / str(digit) / "one.png")
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(num_classes=10)})
    datasets.Dataset.from_dict({"image": images, "label": range(10)}, features).save_to_disk(tmp_path / "hub")
    for source in ("folder", "hub"):
        tasks = load("builtin:read_digits", digits={"source": str(tmp_path / source), "counts": [2]})
        assert len(tasks) == 8
        assert all(
            task.answer == "".join(str(task.images[0].getpixel((x, 9))[0] // 20) for x in (9, 99)) for task in tasks
        )
    (tmp_path / "bad.jsonl").write_text(json.dumps({"image": "folder/1/one.png", "label": "cat"}))
    for source, words in [("bad.jsonl", "bad.jsonl line 1"), ("gone", "no such file")]:
        with pytest.raises(UserError, match=f"data.digits.source: .*{words}"):
            load("builtin:read_digits", digits={"source": str(tmp_path / source)})
