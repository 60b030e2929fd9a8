"""The one image loader, and the letterbox that fits an image to a network."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from repyolo.utils.system.errors import UserError
from repyolo.utils.system.files import atomic_path

Pixels = NDArray[np.uint8]  # height x width x 3, RGB
Canvases = NDArray[np.uint8]  # a batch of them, all of one size

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif")
MAX_PIXELS = 250_000_000
PADDING_GREY = 114

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF")
_END_MARKS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}

# Pillow refuses twice its limit, which by default is below a 200-megapixel phone photograph, and warns at the limit.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class BadImage(UserError):
    def __init__(self, path: str | Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}.")
        self.cause = cause


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith("._")


@contextmanager
def _open(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path) as image:
            if image.format not in (*_FORMATS, "MPO"):
                raise UnidentifiedImageError
            yield image
    except Image.DecompressionBombError as error:
        raise BadImage(path, f"more than the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise BadImage(path, "not an image, or its header is damaged") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BadImage(path, getattr(error, "strerror", None) or f"corrupt image ({error})") from error


def _orientation(image: Image.Image) -> int:
    # Asking a PNG that has no EXIF in its header would decode it whole.
    return int(image.getexif().get(ExifTags.Base.Orientation, 1)) if "exif" in image.info else 1


def probe(path: str) -> tuple[int, int, bool]:
    """Upright width and height, and whether EXIF swapped them. Decodes only files that may be cut short."""
    with _open(path) as image:
        swapped = _orientation(image) in (5, 6, 7, 8)
        width, height = image.size[::-1] if swapped else image.size
        mark = _END_MARKS.get(image.format or "")
        if mark and image.fp:
            image.fp.seek(-len(mark), os.SEEK_END)
        if not (mark and image.fp and image.fp.read() == mark):
            image.load()
        return width, height, swapped


def to_pixels(image: Image.Image) -> Pixels:
    """Upright 8-bit RGB from an image of any mode. Alpha is dropped."""
    if _orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip instead of scaling
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def read_image(path: str | Path, long_side: int | None = None) -> Pixels:
    """With `long_side`, a large JPEG is decoded at a fraction of its size that is still twice that or more."""
    return read_image_and_size(path, long_side)[0]


def read_image_and_size(path: str | Path, long_side: int | None = None) -> tuple[Pixels, tuple[int, int]]:
    """As `read_image`, with the upright width and height of the file."""
    with _open(path) as image:
        size = image.size[::-1] if _orientation(image) in (5, 6, 7, 8) else image.size
        if long_side:
            image.draft("RGB", fit_within(image.size, (2 * long_side, 2 * long_side)))
        return to_pixels(image), size


def fit_within(size: tuple[int, int], limit: tuple[int, int]) -> tuple[int, int]:
    """The largest width and height within `limit` that keep the shape of `size`."""
    scale = min(limit[0] / size[0], limit[1] / size[1])
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def resize(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    # Bilinear sampling skips pixels below half size. Halving is a plain average, and faster than INTER_AREA.
    while pixels.shape[1] > 2 * size[0] and pixels.shape[0] > 2 * size[1]:
        pixels = np.asarray(cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2)))
    return pixels if pixels.shape[1::-1] == size else np.asarray(cv2.resize(pixels, size))


@dataclass(frozen=True)
class Letterbox:
    """Where an image lies, scaled and centred, on a network's input. Every pair is width, height."""

    source: tuple[int, int]
    scaled: tuple[int, int]
    canvas: tuple[int, int]

    @staticmethod
    def plan(source: tuple[int, int], limit: tuple[int, int], stride: int | None) -> "Letterbox":
        """Pad to a multiple of `stride`; or, without one, to all of `limit`."""
        width, height = scaled = fit_within(source, limit)
        return Letterbox(source, scaled, (width + -width % stride, height + -height % stride) if stride else limit)

    @property
    def corner(self) -> tuple[int, int]:
        return (self.canvas[0] - self.scaled[0]) // 2, (self.canvas[1] - self.scaled[1]) // 2

    def apply(self, pixels: Pixels) -> Pixels:
        (left, top), (width, height) = self.corner, self.scaled
        canvas = np.full((*self.canvas[::-1], 3), PADDING_GREY, np.uint8)
        canvas[top : top + height, left : left + width] = resize(pixels, self.scaled)
        return canvas

    def to_source(self, xyxy: NDArray[np.float32]) -> NDArray[np.float32]:
        scale = np.divide(self.source, self.scaled)
        corners = ((xyxy.reshape(-1, 2) - self.corner) * scale).clip(0, self.source)
        return np.asarray(corners.reshape(-1, 4), np.float32)


def batches_by_canvas(letterboxes: Sequence[Letterbox], batch_size: int) -> list[list[int]]:
    """Positions in `letterboxes`, in batches whose canvases are of one size."""
    groups: dict[tuple[int, int], list[int]] = {}
    for index, letterbox in enumerate(letterboxes):
        groups.setdefault(letterbox.canvas, []).append(index)
    return [
        group[start : start + batch_size] for group in groups.values() for start in range(0, len(group), batch_size)
    ]


def write_image(path: Path, pixels: Pixels) -> None:
    with atomic_path(path) as scratch:
        kind = Image.registered_extensions().get(path.suffix.lower(), "JPEG")
        Image.fromarray(pixels).save(scratch, "JPEG" if kind == "MPO" else kind, quality=92, compress_level=1)
