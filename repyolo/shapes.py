"""A small generated dataset for trying things out: `python -m repyolo.shapes FOLDER`."""

import sys
from pathlib import Path

import cv2
import numpy as np

from repyolo.utils.image_files import write_image
from repyolo.utils.images import Pixels
from repyolo.utils.system.files import write_text

NAMES = ("circle", "square", "triangle")
WIDTH, HEIGHT, CELL = 320, 240, 80


def _draw(random: np.random.Generator) -> tuple[Pixels, list[str]]:
    pixels = np.asarray(cv2.resize(random.integers(0, 110, (6, 8, 3), np.uint8), (WIDTH, HEIGHT)), np.uint8)
    columns, rows = WIDTH // CELL, []
    for cell in random.choice(columns * HEIGHT // CELL, random.integers(3, 9), replace=False).tolist():
        cls, radius = int(random.integers(len(NAMES))), int(random.integers(16, CELL // 2 - 2))
        x, y = (
            CELL * index + int(random.integers(radius, CELL - radius)) for index in (cell % columns, cell // columns)
        )
        colour = random.integers(130, 256, 3).tolist()
        if NAMES[cls] == "circle":
            cv2.circle(pixels, (x, y), radius, colour, -1)
        else:
            top = [(-1, -1), (1, -1)] if NAMES[cls] == "square" else [(0, -1)]
            outline = np.array([*top, (1, 1), (-1, 1)]) * radius + (x, y)
            cv2.fillConvexPoly(pixels, outline.astype(np.int32), colour)
        side = 2 * radius + 1
        rows.append(f"{cls} {(x + 0.5) / WIDTH:.6f} {(y + 0.5) / HEIGHT:.6f} {side / WIDTH:.6f} {side / HEIGHT:.6f}\n")
    return pixels, rows


def make_shapes(folder: Path, train: int = 256, val: int = 64) -> Path:
    """Write the dataset in YOLO's layout, and return its YAML."""
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for number in range(count):
            pixels, rows = _draw(random)
            write_image(folder / "images" / split / f"{split}{number:04}.jpg", pixels)
            write_text(folder / "labels" / split / f"{split}{number:04}.txt", "".join(rows))
    write_text(folder / "data.yaml", f"train: images/train\nval: images/val\nnames: [{', '.join(NAMES)}]\n")
    return folder / "data.yaml"


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("usage: python -m repyolo.shapes NEW_FOLDER")
    print(make_shapes(Path(sys.argv[1])))
