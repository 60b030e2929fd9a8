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

LONGEST_LABEL = 40
TITLE_SIZE = 13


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


def _shortened(text: str, most: int = LONGEST_LABEL) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}..{text[2 - most // 2 :]}"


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
        self.labels = [str(index) if name in undrawable else _shortened(name) for index, name in enumerate(names)]
        self._fonts = [self.fonts.get(name) for name in names]

    def with_objects(self, pixels: Pixels, objects: NDArray[Any]) -> Pixels:
        """A copy with labelled boxes, given as class and corners."""
        copy = with_bands(pixels, 3).copy()
        self.draw(copy, np.column_stack([objects[:, 1:], np.ones(len(objects)), objects[:, 0]]), with_confidence=False)
        return copy

    def draw(
        self, pixels: Pixels, rows: Rows, with_confidence: bool = True, track_ids: NDArray[np.int64] | None = None
    ) -> None:
        """In place, on RGB. Labels go on after every line, the most confident last, clear of others if they can be."""
        thickness = max(round(sum(pixels.shape[:2]) / 700), 1)
        size, placed = max(7 * thickness, 11), list[tuple[int, int, Pixels]]()
        is_covered = np.zeros(pixels.shape[:2], bool) if len(rows) > 1 else None
        tracks = [-1] * len(rows) if track_ids is None else track_ids.tolist()
        for (*corners, confidence, cls), track in zip(rows.tolist(), tracks, strict=True):
            left, top, right, bottom = map(round, corners)
            colour = class_colour(int(cls))
            cv2.rectangle(pixels, (left, top), (right, bottom), colour, thickness)
            tags = [_tag(self.labels[int(cls)], self._fonts[int(cls)], size, colour)]
            tags += [_tag(f"#{track}", None, size, colour)] if track >= 0 else []
            tags += [_tag(f"{confidence:.2f}", None, size, colour)] if with_confidence else []
            tag = np.hstack(tags)[: pixels.shape[0], : pixels.shape[1]]
            placed.append((*_place(tag, left, top, bottom, pixels, is_covered), tag))
        for x, y, tag in reversed(placed):
            pixels[y : y + tag.shape[0], x : x + tag.shape[1]] = tag


def _place(
    tag: Pixels, left: int, top: int, bottom: int, pixels: Pixels, is_covered: NDArray[np.bool_] | None
) -> tuple[int, int]:
    """Above the box, inside it or below it: the first that is free."""
    height, width = tag.shape[:2]
    x = min(max(left, 0), pixels.shape[1] - width)
    choices = [min(max(y, 0), pixels.shape[0] - height) for y in (top - height, top, bottom - height, bottom)]
    if is_covered is None:
        return x, choices[0]
    y = next((y for y in choices if not is_covered[y : y + height, x : x + width].any()), choices[0])
    is_covered[y : y + height, x : x + width] = True
    return x, y


@lru_cache(8)
def painter_for(names: tuple[str, ...]) -> Painter:
    return Painter(names)


@lru_cache(4096)
def _tag(text: str, font_path: str | None, size: int, colour: tuple[int, ...]) -> Pixels:
    font = ImageFont.truetype(font_path, size) if font_path else ImageFont.load_default(size)
    text = " ".join(text.split())
    tag = Image.new("RGB", (round(font.getlength(text)) + size // 3, round(size * 1.3)), colour)
    ImageDraw.Draw(tag).text((size // 6, size), text, "white", font, anchor="ls")
    return np.asarray(tag)


def contact_sheet(images: Sequence[Pixels], titles: Sequence[str], columns: int = 4) -> Pixels:
    """Each image under its title."""
    band, fonts = round(TITLE_SIZE * 1.3) + 2, find_fonts(titles)
    height, width = np.max([image.shape[:2] for image in images], 0) + np.array([band + 4, 4])
    sheet = np.full((height * -(-len(images) // columns), width * min(columns, len(images)), 3), 255, np.uint8)
    for position, (image, title) in enumerate(zip(images, titles, strict=True)):
        top, left = position // columns * height + 2, position % columns * width + 2
        text = _shortened(title if fonts.get(title, True) else ascii(title)[1:-1], max(2 * width // TITLE_SIZE - 4, 8))
        tag = _tag(text, fonts.get(title), TITLE_SIZE, (70, 70, 70))[:, : width - 4]
        sheet[top : top + tag.shape[0], left : left + tag.shape[1]] = tag
        sheet[top + band : top + band + image.shape[0], left : left + image.shape[1]] = image
    return sheet
