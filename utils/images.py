"""Images as arrays: their depth and bands, and the letterbox that fits one to a network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # height x width x bands: RGB, unless the model takes 1 band or 4
Canvases = NDArray[np.uint8]  # a batch of them, all of one size

BAND_COUNTS = (1, 3, 4)
PADDING_GREY = 114
NO_DATA = -9999  # and below, by GIS programs' custom
NARROW_RANGE = 0.75  # a darkest value above this share of the brightest, as from a thermal camera


def to_bytes(values: NDArray[Any]) -> Pixels:
    """The one rule for images of more than 8 bits: white is the least power of two that holds the brightest value.

    A file does not say how many of its 16 bits the camera used. Black is 0, or the darkest value if that is negative
    or close to the brightest.
    """
    if values.dtype == np.uint8:
        return values
    is_float = values.dtype.kind == "f"
    limits = np.finfo(values.dtype) if is_float else np.iinfo(values.dtype)
    measured = (values > NO_DATA) & (values < limits.max)  # one saturated pixel must not darken all of the others
    darkest = float(values.min(initial=limits.max, where=measured))
    brightest = float(values.max(initial=limits.min, where=measured))
    if darkest > brightest:
        darkest = brightest = 0.0
    is_offset = darkest < 0 or NARROW_RANGE * brightest < darkest < brightest
    black = darkest if is_offset else 0.0
    span = max(brightest - black, 1e-30) if is_float else max(brightest - black + 1, 256)
    white = 2.0 ** np.ceil(np.log2(span))
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = (values.astype(np.float32) - np.float32(black)) * np.float32(256 / white)
    return np.asarray(np.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled), np.uint8)


def with_bands(pixels: NDArray[Any], bands: int) -> Pixels:
    """Bytes in that many bands. Grey repeats to make colour, and colour averages to grey; a fourth cannot be made."""
    pixels = np.atleast_3d(pixels)
    own = pixels.shape[2]
    if bands == 4 and own < 4:
        raise ValueError(f"it has {own} of the 4 bands that the model takes")
    pixels = to_bytes(pixels[..., : 1 if own < 3 else max(bands, 3)])  # less alpha
    if pixels.shape[2] == bands:
        return np.ascontiguousarray(pixels)
    return np.atleast_3d(cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB if bands == 3 else cv2.COLOR_RGB2GRAY))


def crop(pixels: Pixels, xyxy: NDArray[np.float32]) -> Pixels:
    """A view of every pixel that the box touches."""
    (left, top), (right, bottom) = np.floor(xyxy[:2]).astype(int).clip(0), np.ceil(xyxy[2:4]).astype(int)
    return pixels[top:bottom, left:right]


def fit_within(size: tuple[int, int], limit: tuple[int, int]) -> tuple[int, int]:
    """The largest width and height within `limit` that keep the shape of `size`."""
    scale = min(limit[0] / size[0], limit[1] / size[1])
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def resize(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    # Bilinear sampling skips pixels below half size. Halving is a plain average, and faster than INTER_AREA.
    while pixels.shape[1] > 2 * size[0] and pixels.shape[0] > 2 * size[1]:
        pixels = np.atleast_3d(cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2)))
    return pixels if pixels.shape[1::-1] == size else np.atleast_3d(cv2.resize(pixels, size))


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
        canvas = np.full((*self.canvas[::-1], pixels.shape[2]), PADDING_GREY, np.uint8)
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
