"""Give each image and video in a prompt its placeholder tokens, and locate its pixels among them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megatron_rl.config import DataConfig
from megatron_rl.data.pictures import Picture
from megatron_rl.data.videos import Video
from megatron_rl.records import MEDIA_KINDS, Message, PlacedImage, media_parts
from model_bridges.errors import UserError
from model_bridges.hf.images import ImageFormat
from model_bridges.hf.videos import VIDEO_MARKER


class ImageProcessor:
    """Sizes images and videos by the model's formats, within the config's limits on their tokens."""

    def __init__(self, image_format: ImageFormat, config: DataConfig) -> None:
        shape = image_format.shape
        self._placeholders = {"image": shape.placeholder, "video": shape.video_placeholder}
        pixels_per_token = shape.cell**2
        max_pixels = min(image_format.most_pixels, config.max_image_tokens * pixels_per_token)
        min_pixels = image_format.least_pixels
        if config.min_image_tokens:
            min_pixels = config.min_image_tokens * pixels_per_token
        self._format = replace(image_format, least_pixels=min(min_pixels, max_pixels), most_pixels=max_pixels)

        video = image_format.video
        max_pixels = min(video.most_pixels, config.max_video_tokens * pixels_per_token * shape.frames)
        self._video_format = replace(
            video,
            least_pixels=min(video.least_pixels, max_pixels),
            most_pixels=max_pixels,
            # A pair of frames takes at least one token.
            most_frames=min(video.most_frames, max_pixels // pixels_per_token),
        )

    def add_timestamps(self, text: str, messages: Sequence[Message], origin: str) -> str:
        """Return a chat template's text with a timestamp and a marker for each pair of frames, in place of each video.

        This comes before tokenizing, because a timestamp's `<` may form one token with the text before it.
        """
        videos = [part["video"] for part in media_parts(messages) if part["type"] == "video"]
        if not videos:
            return text
        result, *pieces = text.split(VIDEO_MARKER)
        if len(pieces) != len(videos):
            raise _wrong_template(f"{len(pieces)} placeholder(s) for the {len(videos)} video(s) of {origin}")
        for video, following in zip(videos, pieces, strict=True):
            result += self._video_format.prompt_text(video.clip(self._video_format).timestamps) + following
        return result

    def expand_placeholders(self, tokens: list[int], messages: Sequence[Message], origin: str) -> list[int]:
        """Return the tokens with one placeholder per visual token, where they have one per image or pair of frames.

        This decodes no image, and only the first frame of a video.
        """
        expected = []
        token_counts = []
        for media in _media_in(messages):
            counts = self._token_counts(media)
            token_counts += counts
            expected += [self._placeholders[media.kind]] * len(counts)
        placeholders = set(expected)
        written = [token for token in tokens if token in placeholders]
        if written != expected:
            raise _wrong_template(f"{len(written)} placeholder(s) for the {len(expected)} image(s) of {origin}")
        remaining_counts = iter(token_counts)
        expanded = []
        for token in tokens:
            if token in placeholders:
                expanded += [token] * next(remaining_counts)
            else:
                expanded.append(token)
        return expanded

    def locate(self, tokens: list[int], messages: Sequence[Message], offset: int) -> tuple[PlacedImage, ...]:
        """Decode the messages' media, and return each image and each pair of frames with its position in the sequence.

        `tokens` come from `expand_placeholders`, and start at position `offset`. They must hold nothing that was
        sampled, because a model can sample the placeholder token too.
        """
        images = []
        search_from = 0
        for media in _media_in(messages):
            for resized in self._resize(media):
                start = offset + tokens.index(self._placeholders[media.kind], search_from)
                image = replace(resized, start=start)
                images.append(image)
                search_from = image.stop - offset
        return tuple(images)

    def with_file_names(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages with each image and video replaced by the names of its files under `rollouts/`."""
        recorded = []
        for message in messages:
            if media_parts([message]):
                message = message | {"content": [self._with_file_names(part) for part in message["content"]]}
            recorded.append(message)
        return recorded

    def _with_file_names(self, part: dict[str, Any]) -> dict[str, Any]:
        if part.get("type") not in MEDIA_KINDS:
            return part
        media = part[part["type"]]
        files = [file for image in self._resize(media) for file in image.files]
        if isinstance(media, Picture):
            return {"type": "image", "file": files[0]}
        # This is how a data file gives a list of frames, so `sft` reads it as it is.
        timestamps = media.clip(self._video_format).timestamps
        return {"type": "video", "video": files[: len(timestamps)], "timestamps": timestamps}

    def _token_counts(self, media: Picture | Video) -> list[int]:
        """Return the number of tokens in an image, or in each of a video's pairs of frames."""
        if isinstance(media, Video):
            clip = media.clip(self._video_format)
            return [clip.rows * clip.columns for _ in self._video_format.pairs(clip.indices)]
        # The count is the same with width and height swapped, so EXIF rotation does not matter.
        rows, columns = self._format.grid(*media.size)
        return [rows * columns]

    def _resize(self, media: Picture | Video) -> list[PlacedImage]:
        if isinstance(media, Video):
            return media.resized(self._video_format)
        return [media.resized(self._format.grid, self._format.shape.cell)]


def _media_in(messages: Sequence[Message]) -> list[Picture | Video]:
    return [part[part["type"]] for part in media_parts(messages)]


def _wrong_template(written: str) -> UserError:
    return UserError(f"The chat template wrote {written}. Use the model's own template and tokenizer.")
