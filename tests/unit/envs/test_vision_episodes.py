"""Images in prompts, observations and tools' results, under Qwen3.5's own chat template and processor."""

import asyncio
import functools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from support import agents
from support.agents import make_environment
from support.pictures import ZOOM, noise
from support.ranks import write_lines
from support.videos import number_of, write_video

from megatron_rl.chat.renderer import Renderer
from megatron_rl.chat.replies import split_reply
from megatron_rl.data import load_tasks, pictures
from megatron_rl.envs.builtin.vision import CHECK
from megatron_rl.loops.sft_dataset import SFTDataset
from megatron_rl.records import Group, Task
from megatron_rl.rewards.builtin import digits_reward
from megatron_rl.rollout.recording import write_rollouts
from megatron_rl.run.tiny import VISION_TOKENS
from model_bridges.errors import UserError
from model_bridges.families import qwen3_5_vision
from model_bridges.hf.images import ImageFormat
from model_bridges.hf.videos import VideoFormat

WIDE, TALL = noise(500, 210, 1), noise(90, 300, 2)
ENVIRONMENTS = '''
from PIL import Image

async def show(episode):
    await episode.generate()
    episode.observe(["Turned:", episode.task.images[0].transpose(Image.Transpose.ROTATE_90), "<|image_pad|>"])
    await episode.generate()
    episode.restart([{"role": "user", "content": [{"type": "image", "image": episode.task.images[1]}]}])
    await episode.generate()

def cut(task, width: int) -> "list[str | Image.Image]":
    """Cut."""
    return ["Here:", task.images[0].crop((0, 0, width, 64)), {"width": width}]
'''


class Stage(agents.Stage):
    def __init__(self, folder, sees=True, **sections):
        tokenizer = transformers.AutoTokenizer.from_pretrained(agents.write_tokenizer(folder, "4B"))
        tokenizer.add_tokens(VISION_TOKENS, special_tokens=True)
        tokenizer.save_pretrained(folder)
        (folder / "own.py").write_text(ENVIRONMENTS)
        super().__init__(folder, thinking=False, **{"rewards": ["digits"]} | sections)
        placeholder = tokenizer.convert_tokens_to_ids("<|image_pad|>")
        video_placeholder = tokenizer.convert_tokens_to_ids("<|video_pad|>")
        config = transformers.Qwen3_5Config(image_token_id=placeholder, video_token_id=video_placeholder)
        shape = qwen3_5_vision.translate(config)
        self.format = ImageFormat.read(folder, shape)
        self.renderer = Renderer(folder, self.config.data, 1000, lambda _: self.format)
        self.environment = make_environment(self.config, self.renderer)
        self.shown = []
        if sees:
            self.renderer.expect_images("")

    def task(self, *items):
        picture = functools.partial(self.renderer.picture, origin="row 7")
        parts = [
            {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": picture(x)} for x in items
        ]
        return Task("row 7", [{"role": "user", "content": parts}], "07")

    async def _say(self, script, prompt, most, turn, *images):
        self.shown.append(images)
        return await super()._say(script, prompt, most, turn)

    def check(self, messages, ids, images, tools=None):
        """Against what transformers' processor makes of the conversation."""
        size, half = {"shortest_edge": 1 << 16, "longest_edge": 1 << 20}, [0.5] * 3
        resizer = transformers.Qwen2VLImageProcessorPil(patch_size=16, size=size, image_mean=half, image_std=half)
        processor = transformers.Qwen3VLProcessor(
            resizer, self.tokenizer, transformers.Qwen3VLVideoProcessor(), self.tokenizer.chat_template
        )
        text = self.tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False, enable_thinking=False
        )
        parts = [part for m in messages if isinstance(m["content"], list) for part in m["content"]]
        wanted = processor(
            text=[text], images=[part["image"] for part in parts if "image" in part], return_tensors="pt"
        )
        assert self.tokenizer.decode(ids) == self.tokenizer.decode(wanted["input_ids"][0])
        places = [place for image in images for place in range(image.start, image.stop)]
        assert places == np.flatnonzero(np.array(ids) == self.format.shape.placeholder).tolist()
        assert [[1, 2 * image.rows, 2 * image.columns] for image in images] == wanted["image_grid_thw"].tolist()
        patches = torch.cat([self.format.patches(torch.tensor(image.pixels)) for image in images])
        torch.testing.assert_close(patches, wanted["pixel_values"], atol=1e-6, rtol=0)


def message(role, *items):
    parts = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in items]
    return {"role": role, "content": parts}


def test_a_group_decodes_its_images_once_and_reads_what_the_processor_makes(tmp_path):
    stage = Stage(tmp_path)
    with mock.patch.object(pictures, "_as_shown", wraps=pictures._as_shown) as decode:
        group = stage.play(["07"], ["7"], ["<|image_pad|>07"], task=stage.task("Compare", WIDE, "with", TALL))
    assert decode.call_count == 2
    stage.check([message("user", "Compare", WIDE, "with", TALL)], stage.requests[0], stage.shown[0])
    assert [trajectory.reward for trajectory in group] == [1, 0, 1]
    for trajectory, shown in zip(group, stage.shown, strict=True):
        assert trajectory.images == shown
        assert all(own.pixels is first.pixels for own, first in zip(shown, group[0].images, strict=True))
    assert group[0].conversation[0]["content"][1] == {"type": "image", "file": group[0].images[0].files[0]}


def test_zoom_returns_the_box_enlarged_and_a_bad_box_is_the_models_mistake(tmp_path):
    stage = Stage(tmp_path, env={"name": "tool_use", "tools": ["zoom"]})
    assert "zoom" in stage.environment.reason_for_images()
    (trajectory,) = stage.play([ZOOM, "07"], task=stage.task(WIDE, "Read"))
    left = WIDE.crop((0, 0, 250, 210)).resize((448, 376), 3)
    messages = [message("user", WIDE, "Read"), {"role": "assistant", "content": ZOOM}, message("tool", left)]
    stage.check(messages, stage.requests[1], trajectory.images, stage.environment.tools.schemas)
    assert not any(trajectory.loss_mask[image.start : image.stop].any() for image in trajectory.images)
    assert (trajectory.reward, trajectory.tool_calls, trajectory.tool_errors) == (1, 1, 0)

    boxes = [{"box": [9, 0, 9, 5]}, {"box": [0, 0, 2000, 5]}, {"box": [1, 2]}, {"box": [0, 0, 5, 5], "image": 2}]
    calls = "".join(agents.xml_call("zoom", **arguments) for arguments in [*boxes, {"box": [0, 0, 1000, 0.01]}])
    (trajectory,) = stage.play([calls, "0"], task=stage.task(WIDE, "Read"))
    assert (trajectory.tool_calls, trajectory.tool_errors, len(trajectory.images)) == (5, 4, 2)


def test_a_tool_mixes_text_and_images(tmp_path):
    stage = Stage(tmp_path, env={"name": "tool_use", "tools": [f"{tmp_path}/own.py:cut"]})
    assert "cut" in stage.environment.reason_for_images()
    call = agents.xml_call("cut", width=100)
    good, empty = stage.play([call, "0"], [agents.xml_call("cut", width=0), "0"], task=stage.task(WIDE))
    result = message("tool", "Here:", WIDE.crop((0, 0, 100, 64)), '{"width": 100}')
    prompt = good.token_ids[:-2].tolist()
    messages = [message("user", WIDE), {"role": "assistant", "content": call}, result]
    stage.check(messages, prompt, good.images, stage.environment.tools.schemas)
    assert (empty.tool_errors, len(empty.images)) == (1, 1)


def test_only_a_shown_image_is_one_whatever_is_sampled_or_written(tmp_path):
    stage = Stage(tmp_path, env={"name": f"{tmp_path}/own.py:show"})
    task = stage.task("<|image_pad|>", WIDE, TALL)
    first, second = stage.play(["".join(VISION_TOKENS), "1", "2"], task=task)
    assert [(image.rows, image.columns) for image in first.images] == [(7, 16), (15, 5), (16, 7)]
    stray = first.token_ids == stage.format.shape.placeholder
    for image in first.images:
        assert stray[image.start : image.stop].all()
        stray[image.start : image.stop] = False
    assert first.loss_mask[stray].tolist() == [True]
    stage.check([message("user", TALL)], stage.requests[2], second.images)
    assert second.images[0].pixels is first.images[1].pixels


def test_double_check_scores_the_second_answer(tmp_path):
    stage = Stage(tmp_path, env={"name": "double_check"})
    mended, spoiled = stage.play([r"\boxed{01}", r"\boxed{07}"], ["07", "01"], task=stage.task(TALL, "Read"))
    assert (mended.reward, spoiled.reward, mended.turns, len(mended.images)) == (1, 0.5, 2, 1)
    assert mended.conversation[2] == {"role": "user", "content": CHECK}


def test_an_image_in_a_run_without_an_encoder_names_the_setting(tmp_path):
    (tmp_path / "late.py").write_text(
        "from PIL import Image\nasync def f(e):\n    e.observe(Image.new('L', (9, 9)))\n    await e.generate()"
    )
    with pytest.raises(UserError, match=r"env\.images=true"):
        Stage(tmp_path, sees=False, env={"name": f"{tmp_path}/late.py:f"}).play(["a"])


def test_sft_reads_the_images_of_a_runs_own_lines(tmp_path):
    stage = Stage(tmp_path, env={"name": "tool_use", "tools": ["zoom"]})
    (played,) = stage.play([ZOOM, "07"], task=stage.task(WIDE, "Read"))
    path = tmp_path / "evals" / "step_0.jsonl"
    write_rollouts(path, 0, [Group("g", [played])], with_tokens=False)
    data = stage.config.data.model_copy(update={"train": str(path)})
    _, sequences = SFTDataset(stage.config.model_copy(update={"data": data}), "train", stage.renderer, 100_000)[0]
    assert stage.tokenizer.decode(sequences[-1].token_ids) == stage.tokenizer.decode(played.token_ids)
    assert [image.digest for image in sequences[-1].images] == [image.digest for image in played.images]


def test_sft_lays_images_out_as_an_episode_does(tmp_path):
    stage = Stage(tmp_path, env={"name": "tool_use", "tools": ["zoom"]})
    WIDE.save(tmp_path / "wide.png")
    TALL.save(tmp_path / "tall.png")
    texts = [("user", "<image>Read"), ("assistant", ZOOM), ("tool", "<image>"), ("assistant", "0")]
    row = {"messages": [{"role": role, "content": text} for role, text in texts], "images": ["wide.png", "tall.png"]}
    data = stage.config.data.model_copy(update={"train": str(write_lines(tmp_path / "sft.jsonl", [row]))})
    _, (trajectory,) = SFTDataset(stage.config.model_copy(update={"data": data}), "train", stage.renderer, 100_000)[0]
    messages = [message("user", WIDE, "Read"), {"role": "assistant", "content": ZOOM}, message("tool", TALL)]
    stage.check(messages, trajectory.token_ids[:-2].tolist(), trajectory.images, stage.environment.tools.schemas)
    assert stage.tokenizer.decode(trajectory.token_ids[trajectory.loss_mask]) == f"{ZOOM}<|im_end|>0<|im_end|>"


@pytest.mark.parametrize(
    ("response", "score"),
    [(r"So \boxed{0, 7, 2}", 1), ("072", 1), ("Answer: 012", 2 / 3), ("72", 0), ("0720", 0.75), ("<think>072", 0)],
)
def test_the_digits_reward(response, score):
    assert asyncio.run(digits_reward(split_reply(response).answer, "072")) == {
        "score": pytest.approx(score),
        "acc": score == 1,
    }


REWATCH = """
async def rewatch(episode):
    await episode.generate()
    again = {"type": "video", "video": episode.task.columns["file"], "nframes": 2}
    episode.restart([*episode.task.messages, {"role": "user", "content": [again]}])
    await episode.generate()
"""


def test_a_group_decodes_its_video_once_and_an_environment_may_show_another(tmp_path):
    (tmp_path / "rewatch.py").write_text(REWATCH)
    stage = Stage(tmp_path, env={"name": f"{tmp_path / 'rewatch.py'}:rewatch"})
    row = {"prompt": "<video>Why?", "videos": ["a.mp4"], "file": str(write_video(tmp_path / "a.mp4", 30)), "answer": 7}
    task = load_tasks(str(write_lines(tmp_path / "rows.jsonl", [row])), stage.config.data, "train")[0]
    with mock.patch.object(VideoFormat, "resize", autospec=True, side_effect=VideoFormat.resize) as resize:
        group = stage.play(["1", "7"], ["2", "7"], ["3", "7"], task=task)
    assert resize.call_count == 6 + 3 * 2
    numbers = [[number_of(frame) for pair in trajectory.images for frame in pair.pixels] for trajectory in group]
    assert numbers == [[0, 6, 12, 17, 23, 29], [0, 6, 12, 17, 23, 29, 0, 29]] * 3


def test_the_code_agent_keeps_the_images_when_it_tries_again(tmp_path):
    env = {"name": "code_agent", "max_turns": 2}
    stage = Stage(tmp_path, env=env, rewards=["code"], sandbox={"kind": "unsafe_no_isolation"})
    task = replace(stage.task("Print what", WIDE, "shows."), answer='{"inputs": [""], "outputs": ["7"]}')
    stage.play(["No idea."] * 2, task=task)
    first, second = stage.shown
    assert [image.digest for image in second] == [image.digest for image in first] != []
    assert stage.requests[1][: first[0].stop] == stage.requests[0][: first[0].stop]
    assert "Write the whole program again" in stage.tokenizer.decode(stage.requests[1])
