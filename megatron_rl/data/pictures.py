"""Load, check and resize the images that data sets, environments and requests supply."""

import contextlib
import functools
import hashlib
import io
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, override

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from megatron_rl.config import DataConfig
from megatron_rl.data.media import Media, data_url
from megatron_rl.records import PlacedImage
from model_bridges.errors import UserError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
"""The formats that are accepted. Pillow reads many more, some of them by starting other programs."""
MAX_DOWNLOAD_BYTES = 1 << 27
_pixels_by_digest = weakref.WeakValueDictionary[str, NDArray[np.uint8]]()
"""The pixel arrays in use. Equal images share one array, so that it is sent to another process only once."""
# data.max_image_pixels replaces Pillow's warning about large images.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True, kw_only=True)
class Drawing:
    """A generated image, which is drawn only on the rank that needs its pixels. `name` and `size` identify it."""

    name: str
    size: tuple[int, int]
    """The width and the height, in pixels."""
    draw: Callable[[], Image.Image] = field(compare=False)


class Picture(Media):
    """An image given as a path, a URL, a file's bytes, a Pillow image or a `Drawing`.

    It is lazy: `size` reads only the file's header, and `full` and `resized` decode it. A problem raises `UserError`.
    """

    kind = "image"

    def __init__(self, value: Any, origin: str, config: DataConfig, folder: Path = Path()) -> None:
        super().__init__(value, origin, config, folder)
        if not isinstance(self._source, str | Path | bytes | Image.Image | Drawing):
            raise UserError(f"{origin} has {value!r:.60} for an image. Give a path, a file's bytes or a data: URL.")
        self._resized: PlacedImage | None = None

    @property
    @override
    def identity(self) -> int:
        return hash(self._source.tobytes() if isinstance(self._source, Image.Image) else self._source)

    @functools.cached_property
    def size(self) -> tuple[int, int]:
        """The width and the height as they are stored, which a rotation in the EXIF data may swap."""
        if isinstance(self._source, Drawing):
            return self._source.size
        with self._open() as image:
            return image.size

    @functools.cached_property
    def full(self) -> Image.Image:
        """The decoded RGB image at its original size."""
        return self._decode()

    def pixels(self) -> NDArray[np.uint8]:
        """Decode the image to `[height, width, 3]`. Unlike `full`, the result is not kept."""
        return np.array(self._decode())

    def resized(self, grid_of: Callable[[int, int], tuple[int, int]], cell: int) -> PlacedImage:
        """Return the image resized for the model. The result of the first call is cached.

        `grid_of(height, width)` gives the rows and columns of its tokens. `cell` is the side of one token, in pixels.
        """
        if self._resized is None:
            # Use `full` if it is cached already. Otherwise do not cache it, because it may be very large.
            image = vars(self).get("full") or self._decode()
            rows, columns = grid_of(image.height, image.width)
            pixels = np.array(image.resize((columns * cell, rows * cell), Image.Resampling.BICUBIC))
            self._resized = placed(pixels, cell)
        return self._resized

    def _decode(self) -> Image.Image:
        with self._open() as image:
            return _as_shown(image)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Image.Image]:
        """Open the image and check its size. Errors from decoding it inside the block become `UserError` too."""
        if isinstance(self._source, str):
            self._source = self._download(self._source, MAX_DOWNLOAD_BYTES)
        source = self._source.draw() if isinstance(self._source, Drawing) else self._source
        limit = self._config.max_image_pixels
        too_large = f"is over data.max_image_pixels ({limit:,}). Scale it down, or raise the limit."
        try:
            with contextlib.ExitStack() as stack:
                if not isinstance(source, Image.Image):
                    file = io.BytesIO(source) if isinstance(source, bytes) else source
                    source = stack.enter_context(Image.open(file, formats=FORMATS))
                if source.width * source.height > limit:
                    raise self._error(f"of {source.width} x {source.height} pixels, which {too_large}")
                if source.width == 0 or source.height == 0:
                    raise self._error("of no pixels. Replace or remove it.")
                yield source
        except UserError:
            raise
        except Image.DecompressionBombError:
            raise self._error(f"that {too_large}") from None
        except Image.UnidentifiedImageError:
            raise self._error(f"that is damaged, or is none of {', '.join(FORMATS)}. Fix or remove it.") from None
        except Exception as error:  # Each decoder has its own types for a broken file.
            raise self._error(f"that cannot be read ({error}). Fix or remove it.") from None

    @override
    def _address(self) -> Any:
        if not isinstance(self._source, Image.Image | Drawing):
            return super()._address()
        png = io.BytesIO()
        self._decode().save(png, "PNG", compress_level=1)
        return data_url(png.getvalue())


def placed(pixels: NDArray[np.uint8], cell: int) -> PlacedImage:
    """Return the pixels of a `PlacedImage` as one at token position 0. Both sides must be multiples of `cell`."""
    height, width = pixels.shape[-3:-1]
    digest = hashlib.sha256(f"{pixels.shape}".encode() + pixels.tobytes()).hexdigest()[:32]
    shared_pixels = _pixels_by_digest.setdefault(digest, pixels)
    return PlacedImage(start=0, rows=height // cell, columns=width // cell, pixels=shared_pixels, digest=digest)


def _as_shown(image: Image.Image) -> Image.Image:
    """Return the image as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Rescale an integer or float image. Pillow would clip it at 255, which leaves a 16-bit image almost all white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    # The 32-bit modes do not say which value is white, so guess it from the brightest pixel.
    if image.mode.startswith("I;16") or values.max() > 255:
        white = 65535
    elif values.max() > 1:
        white = 255
    else:
        white = 1
    return Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
