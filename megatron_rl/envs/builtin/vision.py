"""The model gets a second look at an image, as a turn or as a tool. See docs/environments.md."""

import math

from PIL import Image

from megatron_rl.envs.episode import Episode
from megatron_rl.records import Task

SCALE = 1000
"""Qwen3.5 gives places in an image in thousandths of its sides."""
ZOOMED_SIDE = 448
CHECK = "Look again and check your answer. Then give your final answer in the same form."


async def double_check(episode: Episode, message: str = CHECK) -> None:
    """The rewards judge the second answer."""
    await episode.generate()
    episode.observe(message)
    await episode.generate()


def zoom(task: Task, box: list[float], image: int = 1) -> Image.Image:
    """Look closely at a part of an image.

    Args:
        box: [left, top, right, bottom], each from 0 to 1000 across the image.
        image: Which of the question's images, from 1.
    """
    images = task.images
    if not 1 <= image <= len(images):
        raise ValueError(f"the question has {len(images)} image(s)")
    if len(box) != 4 or not (0 <= box[0] < box[2] <= SCALE and 0 <= box[1] < box[3] <= SCALE):
        raise ValueError(
            f"box must be [left, top, right, bottom] from 0 to {SCALE}, with left < right and top < bottom"
        )
    left, top, right, bottom = (edge * side / SCALE for edge, side in zip(box, images[image - 1].size * 2, strict=True))
    part = images[image - 1].crop((math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)))
    factor = max(1.0, ZOOMED_SIDE / max(part.size))
    return part.resize((round(part.width * factor), round(part.height * factor)), Image.Resampling.BICUBIC)
