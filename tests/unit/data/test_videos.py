"""Videos in data: files as people save them, the forms of rows, and the prompt that transformers' processor makes."""

import base64
import copy
import json
import wave
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import agents
from support.pictures import noise
from support.ranks import write_lines
from support.videos import number_of, numbered, write_video
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize
from transformers.video_utils import load_video

from megatron_rl.chat.renderer import Renderer
from megatron_rl.config import DataConfig
from megatron_rl.data import load_tasks
from megatron_rl.data.video_files import VideoFile
from megatron_rl.data.videos import Video
from megatron_rl.run.tiny import VISION_ENCODER, VISION_TOKENS
from model_bridges.errors import UserError
from model_bridges.families import qwen3_5_vision
from model_bridges.hf.images import Grid, ImageFormat, position_steps
from model_bridges.hf.videos import VideoFormat

SHAPE = qwen3_5_vision.translate(transformers.Qwen3_5Config())
FORMAT = VideoFormat(SHAPE)
FASTSTART = {"movflags": "faststart"}


def seen(value, **settings):
    """The numbers on the frames that the model sees, and their times."""
    video = value if isinstance(value, Video) else Video(value, "row 1", DataConfig(**settings))
    timestamps = video.clip(FORMAT).timestamps
    frames = np.concatenate([pair.pixels for pair in video.resized(FORMAT)])[: len(timestamps)]
    return [number_of(frame) for frame in frames], timestamps


def load(folder, *rows, **settings):
    return load_tasks(str(write_lines(folder / "rows.jsonl", rows)), DataConfig(**settings), "train")


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    write_video(folder / "a.mp4", 30)
    for number in range(5):
        Image.fromarray(numbered(100 + number)).save(folder / f"{number}.png")
    return folder


# Files.


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain.mp4", {}),
        ("with: longer sound.mp4", {"audio": 9, "muxer": FASTSTART}),
        ("fragments.mp4", {"muxer": {"movflags": "frag_keyframe+empty_moov"}}),
        ("open_gop.mp4", {"encoder": {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"}}),
        ("ten_bits.MOV", {"codec": "libx265", "pixels": "yuv420p10le", "encoder": {"x265-params": "log-level=0"}}),
        ("sound.mkv", {"audio": 9}),
        ("sound.webm", {"codec": "libvpx-vp9", "audio": 2}),
        ("browser.webm", {"codec": "libvpx", "muxer": {"live": "1"}}),
        ("old.avi", {"codec": "mpeg4"}),
        ("reordered.avi", {}),
        ("broadcast.ts", {}),
        ("stream.flv", {}),
        ("animated.gif", {"codec": "gif", "pixels": "rgb8"}),
    ],
)
def test_every_container_gives_the_same_frames(tmp_path, name, options):
    path = write_video(tmp_path / name, 61, **options)
    for settings, numbers in [({"max_video_frames": 4}, [0, 20, 40, 60]), ({"video_fps": 30}, list(range(61)))]:
        assert seen(str(path), **settings) == (numbers, pytest.approx([number / 10 for number in numbers]))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_turned_phone_gives_upright_frames(tmp_path, suffix, degrees, mirrored):
    upright = numbered(37, 64, 128)
    stored = np.rot90(upright[:, ::-1] if mirrored else upright, -degrees // 90)
    path = write_video(tmp_path / f"a.{suffix}", [stored] * 2, turn=(degrees, mirrored))
    (pair,) = Video(path, "row 1", DataConfig()).resized(FORMAT)
    assert (pair.rows, pair.columns) == (4, 2)
    assert np.abs(pair.pixels.astype(int) - upright).mean() < 4


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_with_a_variable_rate_a_timestamp_has_the_frame_that_is_shown_then(tmp_path, suffix):
    times = [*range(0, 1000, 20), *range(1000, 6001, 500)]
    numbers, seconds = seen(write_video(tmp_path / f"a.{suffix}", len(times), fps=50, times=times))
    assert len(numbers) == 12
    assert seconds[-1] > 5.8
    for number, second in zip(numbers, seconds, strict=True):
        assert times[number] - 25 <= 1000 * second < [*times, 7000][number + 1]


def test_a_file_that_was_trimmed_without_encoding_starts_at_its_cut(tmp_path):
    path = write_video(tmp_path / "a.mp4", 30, times=list(range(-500, 2500, 100)))
    assert seen(path, video_fps=100) == (list(range(5, 30)), pytest.approx(np.arange(25) / 10))


def test_only_the_stretches_before_the_wanted_frames_are_decoded(tmp_path):
    file = VideoFile(write_video(tmp_path / "a.mp4", 240))
    with file._open() as (container, stream):
        assert len(list(file._decode(container, stream, [0, 239]))) <= 2 * 12


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4")])
def test_a_truncated_file_is_refused(tmp_path, name, codec):
    frames = [np.array(noise(64, 64, seed)) for seed in range(40)]
    path = write_video(tmp_path / name, frames, codec=codec, muxer=FASTSTART if name == "a.mp4" else None)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match=f"row 1 .*{name}.* truncated"):
        Video(path, "row 1", DataConfig()).clip(FORMAT)


def test_damage_anywhere_in_a_file_gives_frames_or_an_error_that_names_the_row(clips):
    content = (clips / "a.mp4").read_bytes()
    errors = []
    for start in range(0, len(content), 40):
        try:
            assert seen(content[:start] + b"\xff" * 24 + content[start + 24 :])[0]
        except UserError as error:
            errors.append(str(error))
    assert errors
    assert all(error.startswith("row 1 has a video") for error in errors)


@pytest.mark.parametrize(
    ("video", "settings", "words"),
    [
        ("gone.mp4", {}, "not a file.*data.video_key"),
        ("page.mp4", {}, "damaged"),
        ("empty.mp4", {}, "damaged"),
        ("half.mp4", {}, "truncated"),
        ("list.mp4", {}, "none of MP4"),
        ("sound.wav", {}, "none of MP4"),
        ("https://example.invalid/a.mp4", {}, "data.allow_image_urls"),
        ("a.mp4", {"max_video_bytes": 100}, "data.max_video_bytes"),
        ("a.mp4", {"max_video_seconds": 2}, "3.0 seconds.*data.max_video_seconds"),
        ("a.mp4", {"max_image_pixels": 900}, "96 x 64.*data.max_image_pixels"),
        (7, {}, "is 7"),
        ([[]], {}, "list of frames"),
        (["0.png", "gone.png"], {}, "gone.png"),
        ({"video": "a.mp4", "fps": 0}, {}, "`fps`"),
        ({"video": ["0.png", "1.png"], "timestamps": [1]}, {}, "`timestamps`"),
        (["a.mp4", "a.mp4"], {}, "2 video.* 1 marker"),
    ],
)
def test_a_bad_video_is_refused_as_the_data_is_loaded(clips, video, settings, words):
    (clips / "page.mp4").write_text("404 Not Found")
    (clips / "empty.mp4").touch()
    (clips / "half.mp4").write_bytes((clips / "a.mp4").read_bytes()[:999])
    (clips / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with wave.open(str(clips / "sound.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
    with pytest.raises(UserError, match=f"rows.jsonl line 2 .*{words}"):
        load(clips, {"prompt": "x"}, {"prompt": "<video>x", "videos": video}, **settings)


# Rows.

FRAMES = [f"{number}.png" for number in range(5)]
OF_FILE = ([0, 6, 12, 17, 23, 29], [0, 0.6, 1.2, 1.7, 2.3, 2.9])
OF_FRAMES = ([100, 101, 102, 103, 104], [0, 0.5, 1, 1.5, 2])


def user(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Why?"}]}]


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"prompt": "<video>Why?", "videos": ["a.mp4"]}, OF_FILE),
        ({"prompt": "Why?", "Video Path": " a.mp4"}, OF_FILE),
        ({"prompt": user({"type": "video", "video": "a.mp4"})}, OF_FILE),
        ({"prompt": user({"type": "video_url", "video_url": {"url": "a.mp4"}})}, OF_FILE),
        ({"prompt": user({"type": "video"}), "video": {"bytes": None, "path": "a.mp4"}}, OF_FILE),
        ({"messages": [{"role": "user", "content": "<video>Why?"}], "videos": [FRAMES]}, OF_FRAMES),
        ({"prompt": "Why?", "video": FRAMES}, OF_FRAMES),
        ({"prompt": "Why?", "videos": json.dumps([FRAMES])}, OF_FRAMES),
        ({"prompt": "Why?", "videos": [{"video": FRAMES, "fps": 1}]}, (OF_FRAMES[0], [0, 1, 2, 3, 4])),
        ({"prompt": "Why?", "videos": [{"video": FRAMES[:2], "timestamps": [3, 8]}]}, ([100, 101], [3, 8])),
        ({"prompt": "Why?", "videos": [{"type": "video", "video": "a.mp4", "nframes": 2}]}, ([0, 29], [0, 2.9])),
        ({"prompt": "Why?", "videos": [{"video": "a.mp4", "fps": 9, "max_frames": 2}]}, ([0, 29], [0, 2.9])),
        ({"prompt": "Why?", "videos": [{"video": "a.mp4", "fps": 0.1, "min_frames": 2}]}, ([0, 29], [0, 2.9])),
        (
            {"prompt": "Why?", "videos": [{"video": "a.mp4", "video_start": 1, "video_end": 1.6}]},
            ([10, 12, 14, 16], [1, 1.2, 1.4, 1.6]),
        ),
    ],
)
def test_the_forms_of_a_row(clips, row, wanted):
    pq.write_table(pa.Table.from_pylist([row]), clips / "rows.parquet")
    for tasks in (load(clips, row), load_tasks(str(clips / "rows.parquet"), DataConfig(), "train")):
        video, text = tasks[0].messages[0]["content"]
        assert text == {"type": "text", "text": "Why?"}
        assert not tasks.remarks
        # What `generate` writes for it gives the same frames from any folder.
        written = json.loads(json.dumps(video["video"].as_part()))
        assert seen(video["video"]) == seen(written) == (wanted[0], pytest.approx(wanted[1]))


def test_bytes_and_the_keys_for_the_column(clips):
    content = (clips / "a.mp4").read_bytes()
    url = f"data:video/mp4;base64,{base64.b64encode(content).decode()}"
    assert seen({"bytes": content, "path": "gone.mp4"})[0] == seen(url)[0] == OF_FILE[0]
    assert load(clips, {"prompt": "x", "clip": "a.mp4"}, video_key="clip").first_with_media.keys() == {"video"}
    assert not load(clips, {"prompt": "<video>", "video": "a title"}, video_key=False).first_with_media
    with pytest.raises(UserError, match=r"data\.video_key"):
        load(clips, {"prompt": "x"}, video_key="clip")
    (remark,) = load(clips, {"prompt": "x", "video": {"video": "a.mp4", "max_pixels": 9}}).remarks
    assert "`max_pixels`" in remark


# Against transformers.


@given(st.integers(2, 64), st.integers(4, 4000), st.integers(4, 4000), st.integers(32, 4000))
def test_a_size_is_that_of_transformers_unless_that_is_over_the_budget(frames, height, width, budget):
    video_format = VideoFormat(SHAPE, most_pixels=budget * 2048)
    rows, columns = video_format.grid(frames, height, width)
    pairs = (frames + 1) // 2
    assert 1 <= pairs * rows * columns <= budget
    if max(height, width) < 199 * min(height, width):
        theirs = smart_resize(frames, height, width, 2, 32, video_format.least_pixels, video_format.most_pixels)
        assert theirs == (32 * rows, 32 * columns) or pairs * np.prod(theirs) > budget * 1024


@pytest.mark.parametrize(
    ("width", "height", "count", "fps", "budget", "capped"),
    [
        (320, 180, 75, Fraction(30000, 1001), 2048, False),
        (333, 187, 90, 25, 100, False),
        (21, 45, 3, 24, 2048, False),
        (320, 180, 20, 5, 2048, True),
    ],
)
def test_tokens_pixels_and_positions_are_those_of_transformers(tmp_path, width, height, count, fps, budget, capped):
    tokenizer = transformers.AutoTokenizer.from_pretrained(agents.write_tokenizer(tmp_path, "4B"))
    tokenizer.add_tokens(VISION_TOKENS, special_tokens=True)
    # As in Qwen's vocabulary, this token joins the start of a timestamp to the text before it.
    tokenizer.add_tokens([" <"])
    tokenizer.save_pretrained(tmp_path)
    roles = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    ids = dict(zip(roles, tokenizer.convert_tokens_to_ids(VISION_TOKENS), strict=True))
    config = transformers.Qwen3_5Config(vision_config=VISION_ENCODER, text_config={"num_hidden_layers": 1}, **ids)
    colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    size = {"shortest_edge": 4096, "longest_edge": 3 << 23}
    for_videos = transformers.Qwen3VLVideoProcessor(
        size=size, cap_pixels_per_frame=capped, max_video_tokens=9, **colours
    )
    for_images = transformers.Qwen2VLImageProcessorPil(
        patch_size=16, size={"shortest_edge": 4096, "longest_edge": 9999}
    )
    processor = transformers.Qwen3VLProcessor(for_images, tokenizer, for_videos, tokenizer.chat_template)
    processor.save_pretrained(tmp_path)

    frames = [np.array(noise(width, height, seed)) for seed in range(count)]
    path = write_video(tmp_path / "a.mp4", frames, fps=fps, pixels="yuv444p", encoder={"preset": "veryfast"})
    image = noise(70, 90)
    image.save(tmp_path / "b.png")
    row = {"prompt": "Is <video> like <image>, or <video>?", "videos": ["a.mp4", "a.mp4"], "images": ["b.png"]}
    data = DataConfig(max_video_tokens=budget)
    task = load(tmp_path, row, max_video_tokens=budget)[0]
    image_format = ImageFormat.read(tmp_path, qwen3_5_vision.translate(config))
    renderer = Renderer(tmp_path, data, 1000, lambda _: image_format)
    renderer.expect_images("")
    tokens = renderer.prompt(task)
    placed = renderer.images(tokens, task.messages)

    whole, metadata = load_video(str(path), backend="pyav")
    wanted = processor(
        text=[tokenizer.apply_chat_template(task.messages, add_generation_prompt=True, tokenize=False)],
        images=[image],
        videos=[whole, whole],
        videos_kwargs={
            "video_metadata": [metadata, copy.copy(metadata)],
            "size": size | {"longest_edge": budget * 2048},
        },
        return_tensors="pt",
    )
    assert tokens == wanted["input_ids"][0].tolist()
    patches = torch.cat([image_format.patches(torch.tensor(pair.pixels)) for pair in placed if pair.is_video])
    torch.testing.assert_close(patches, wanted["pixel_values_videos"], atol=1e-6, rtol=0)
    with torch.device("meta"):
        model = transformers.Qwen3_5Model(config)
    positions, _ = model.get_rope_index(**wanted)
    grids = [Grid(each.start, each.rows, each.columns, each.pixels) for each in placed]
    steps, offsets = position_steps(len(tokens), grids)
    assert np.array_equal(steps.cumsum() - steps + offsets, positions[:, 0])


@pytest.mark.parametrize(("marker", "key", "other"), [("<video>", "video", "image"), ("<image>", "image", "video")])
def test_a_key_that_is_false_makes_only_its_own_marker_text(clips, marker, key, other):
    row = {"prompt": f"{marker}What is this?"}
    assert not load(clips, row, **{f"{key}_key": False}).first_with_media
    with pytest.raises(UserError, match=rf"data\.{key}_key"):
        load(clips, row, **{f"{other}_key": False})
