"""Images in, boxes out."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from repyolo.formats import open_runtime
from repyolo.inference.multi_view import Augmented
from repyolo.inference.tiling import merge_tiles, tiles
from repyolo.utils.boxes import Rows, Suppression
from repyolo.utils.images import Letterbox, Pixels, batches_by_canvas, read_image_and_size, to_pixels
from repyolo.utils.system.errors import UserError, suggest
from repyolo.utils.system.machine import keep_freed_memory
from repyolo.utils.system.threads import map_ahead

Source = str | os.PathLike[str] | NDArray[Any] | Image.Image


@dataclass(frozen=True)
class Detections:
    """What was found in one image, most confident first, in that image's pixels."""

    xyxy: NDArray[np.float32]  # K x 4
    confidence: NDArray[np.float32]
    class_id: NDArray[np.int64]
    names: list[str]  # of all the model's classes

    def __len__(self) -> int:
        return len(self.confidence)

    @property
    def class_name(self) -> list[str]:
        return [self.names[index] for index in self.class_id]


@dataclass(frozen=True)
class Prepared:
    """An image as the network's inputs: the whole of it, then any tiles, each with its corner in the image."""

    size: tuple[int, int]
    views: list[tuple[Pixels, Letterbox, tuple[int, int]]]


class Predictor:
    """Runs a checkpoint or an export on paths, PIL images, and NumPy arrays that are H x W x 3, uint8 and RGB.

    Arrays from OpenCV are BGR: pass `bgr=True`. The other arguments are detect.py's flags.
    """

    def __init__(
        self,
        weights: str | Path,
        *,
        img_size: int | Sequence[int] | None = None,
        conf_thres: float = 0.25,
        iou_thres: float = 0.45,
        max_det: int = 300,
        classes: Iterable[int | str] | None = None,
        agnostic_nms: bool = False,
        augment: bool = False,
        tile: bool = False,
        bgr: bool = False,
        device: str | int = "",
        precision: str = "auto",
        batch_size: int | None = None,
    ) -> None:
        keep_freed_memory()
        runtime = open_runtime(weights, str(device), precision)
        self.runtime = Augmented(runtime) if augment else runtime
        self.names, self.tile, self.bgr = runtime.metadata.names, tile, bgr
        self.limit = runtime.limit([img_size] if isinstance(img_size, int) else list(img_size or ()))
        self.batch_size = batch_size or runtime.batch_size(self.limit)
        chosen = None if classes is None else [self._class_id(one) for one in classes]
        self.suppression = Suppression(conf_thres, iou_thres, max_det, chosen, agnostic_nms)

    def _class_id(self, given: int | str) -> int:
        if given in self.names:
            return self.names.index(str(given))
        if str(given).isdigit() and int(given) < len(self.names):
            return int(given)
        raise UserError(
            f"--classes {given}: the model has classes 0 to {len(self.names) - 1}. {suggest(given, self.names)}"
        )

    @overload
    def __call__(self, images: Source) -> Detections: ...
    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...]) -> list[Detections]: ...
    def __call__(self, images: Source | list[Any] | tuple[Any, ...]) -> Detections | list[Detections]:
        if isinstance(images, list | tuple):
            return list(self.stream(images))
        return self._result(self.find([self.prepare(images)])[0])

    def stream(self, images: Iterable[Source]) -> Iterator[Detections]:
        """Results in order, reading ahead and in batches, without holding all of the images."""
        batch = []
        for prepared in map_ahead(self.prepare, images):
            batch.append(prepared)
            if len(batch) == self.batch_size:
                yield from map(self._result, self.find(batch))
                batch = []
        yield from map(self._result, self.find(batch))

    def _result(self, rows: Rows) -> Detections:
        return Detections(rows[:, :4].copy(), rows[:, 4].copy(), rows[:, 5].astype(np.int64), self.names)

    def prepare(self, image: Source) -> Prepared:
        """Everything before the network. Safe to call from several threads."""
        if isinstance(image, str | os.PathLike):
            pixels, size = read_image_and_size(Path(image).expanduser(), None if self.tile else max(self.limit))
        else:
            pixels = to_pixels(image) if isinstance(image, Image.Image) else _checked(image)
            size = pixels.shape[1], pixels.shape[0]
        whole = self.runtime.letterbox(size, self.limit)
        views = [(whole.apply(pixels), whole, (0, 0))]
        for left, top, right, bottom in tiles(size, self.limit) if self.tile else ():
            part = self.runtime.letterbox((right - left, bottom - top), self.limit)
            views.append((part.apply(pixels[top:bottom, left:right]), part, (left, top)))
        for canvas, _, _ in views if self.bgr and isinstance(image, np.ndarray) else ():
            cv2.cvtColor(canvas, cv2.COLOR_BGR2RGB, dst=canvas)
        return Prepared(size, views)

    def find(self, images: Sequence[Prepared]) -> list[Rows]:
        """The network and NMS, on batches of views that have one shape."""
        views = [view for image in images for view in image.views]
        found: dict[int, Rows] = {}
        for batch in batches_by_canvas([letterbox for _, letterbox, _ in views], self.batch_size):
            canvases = np.stack([views[index][0] for index in batch])
            for index, rows in zip(batch, self.runtime.detect(canvases, self.suppression), strict=True):
                _, letterbox, corner = views[index]
                rows[:, :4] = letterbox.to_source(rows[:, :4]) + corner * 2
                found[index] = rows[
                    (rows[:, 2:4] > rows[:, :2]).all(1)
                ]  # a box that lay in the padding has no size now

        results, in_order = [], (found[index] for index in range(len(views)))
        for image in images:
            whole, *parts = (next(in_order) for _ in image.views)
            results.append(merge_tiles(whole, parts, image.size, self.limit, self.suppression) if parts else whole)
        return results


def _checked(array: Any) -> Pixels:
    if not isinstance(array, np.ndarray):
        raise UserError(f"expected a path, a PIL image, a NumPy array or a list of them, not {type(array).__name__}.")
    if array.dtype != np.uint8 or not array.size or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UserError(
            f"an array must be uint8 and height x width x 3, not {array.dtype} {array.shape}. Give a batch as a list."
        )
    channels = np.atleast_3d(array)
    return np.ascontiguousarray(channels.repeat(3, 2) if channels.shape[2] == 1 else channels[..., :3])
