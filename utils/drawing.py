"""Boxes and their labels on an image, in any script that an installed font covers."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from repyolo.utils.images import Pixels, with_bands
from repyolo.utils.nms import Rows
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError, first_few


def class_colour(index: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep any number of hues apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.85, 0.8))


def find_fonts(names: Sequence[str]) -> dict[str, str | None]:
    """For each name beyond ASCII, an installed font file that has all of its letters, or None."""
    found: dict[str, str | None] = {name: None for name in names if not name.isascii()}
    if not found:
        return found
    import matplotlib
    from matplotlib import font_manager, ft2font

    shipped = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    for path in [
        shipped,
        *sorted(font_manager.findSystemFonts(), key=lambda path: ("regular" not in path.lower(), path)),
    ]:
        try:
            font = ft2font.FT2Font(path)
        except (OSError, RuntimeError):
            continue
        if "lastresort" not in path.lower() and font.scalable:
            found |= {
                n: path for n, known in found.items() if not known and all(font.get_char_index(ord(c)) for c in n)
            }
        if all(found.values()):
            break
    return found


class Painter:
    def __init__(self, names: Sequence[str], font: str = "") -> None:
        self.fonts = dict.fromkeys(names, font) if font else find_fonts(names)
        if font:
            try:
                ImageFont.truetype(font)
            except OSError as error:
                raise UserError(f"--font {font}: not a font file that can be read.") from error
        if undrawable := [name for name, path in self.fonts.items() if path is None]:
            log.warning(
                f"no installed font has the letters of {first_few(undrawable)}, so pictures show class numbers "
                "for them. Install one, such as Noto Sans CJK, or give detect.py a --font."
            )
        self.labels = [str(index) if name in undrawable else name for index, name in enumerate(names)]

    def with_objects(self, pixels: Pixels, objects: NDArray[Any]) -> Pixels:
        """A copy with labelled boxes, given as class and corners."""
        copy = with_bands(pixels, 3).copy()
        self.draw(copy, np.column_stack([objects[:, 1:], np.ones(len(objects)), objects[:, 0]]), with_confidence=False)
        return copy

    def draw(self, pixels: Pixels, rows: Rows, with_confidence: bool = True) -> None:
        """In place, on RGB, with the most confident box on top."""
        thickness = max(round(sum(pixels.shape[:2]) / 700), 1)
        text_size = max(7 * thickness, 11)
        for *corners, confidence, cls in rows[::-1].tolist():
            left, top, right, bottom = map(round, corners)
            colour, label = class_colour(int(cls)), self.labels[int(cls)]
            cv2.rectangle(pixels, (left, top), (right, bottom), colour, thickness)
            tags = [_tag(label, self.fonts.get(label), text_size, colour)]
            tags += [_tag(f"{confidence:.2f}", None, text_size, colour)] if with_confidence else []
            tag = np.hstack(tags)[: pixels.shape[0], : pixels.shape[1]]
            x, y = np.clip((left, top - len(tag)), 0, np.subtract(pixels.shape[1::-1], tag.shape[1::-1]))
            pixels[y : y + tag.shape[0], x : x + tag.shape[1]] = tag


@lru_cache(4096)
def _tag(text: str, font_path: str | None, size: int, colour: tuple[int, ...]) -> Pixels:
    font = ImageFont.truetype(font_path, size) if font_path else ImageFont.load_default(size)
    text = " ".join(text.split())
    tag = Image.new("RGB", (round(font.getlength(text)) + size // 3, round(size * 1.3)), colour)
    ImageDraw.Draw(tag).text((size // 6, size), text, "white", font, anchor="ls")
    return np.asarray(tag)


def contact_sheet(images: Sequence[Pixels], columns: int = 4) -> Pixels:
    height, width = np.max([image.shape[:2] for image in images], 0) + 4
    sheet = np.full((height * -(-len(images) // columns), width * min(columns, len(images)), 3), 255, np.uint8)
    for position, image in enumerate(images):
        top, left = position // columns * height + 2, position % columns * width + 2
        sheet[top : top + image.shape[0], left : left + image.shape[1]] = image
    return sheet
