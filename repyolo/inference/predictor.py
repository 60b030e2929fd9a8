"""Images in, boxes out."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from repyolo.formats.runtimes import open_runtime
from repyolo.formats.runtimes.base import Runtime
from repyolo.inference.finder import Finder, Source
from repyolo.models.registry import import_blocks
from repyolo.options import PredictorOptions
from repyolo.utils.nms import Rows
from repyolo.utils.system.errors import UserError, suggest
from repyolo.utils.system.threads import map_ahead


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


_SETTINGS = {declared.name: declared.name for declared in fields(PredictorOptions)}
_SETTINGS |= {"conf": "conf_thres", "iou": "iou_thres", "agnostic": "agnostic_nms"}  # as on YOLOv7's hub model
_FIXED = ("device", "precision", "blocks")


class Predictor:
    """Runs a checkpoint or an export on paths, PIL images, and NumPy arrays that are H x W x 3, uint8 and RGB.

    Arrays from OpenCV are BGR: pass `bgr=True`. The other keywords are detect.py's flags: img_size, conf_thres,
    iou_thres, max_det, classes, agnostic_nms, augment, tile, device, precision, batch_size and blocks. They are
    attributes too, and all but `device`, `precision` and `blocks` may be assigned to. Threads may share one Predictor.
    """

    names: list[str]
    bgr: bool
    runtime: Runtime
    _finder: Finder

    def __init__(self, weights: str | Path, *, bgr: bool = False, **options: Any) -> None:
        checked = PredictorOptions.from_keywords(options, "Predictor")
        import_blocks(checked.blocks)
        runtime = open_runtime(weights, checked.device, checked.precision)
        vars(self).update(runtime=runtime, names=runtime.metadata.names, bgr=bgr, _finder=Finder(runtime, checked))

    def __getattr__(self, name: str) -> Any:
        if name not in _SETTINGS:
            raise AttributeError(f"'Predictor' object has no attribute {name!r}")
        name = _SETTINGS[name]
        holders = (self.runtime, self._finder.suppression) if name != "batch_size" else (self._finder,)
        return getattr(next((one for one in holders if hasattr(one, name)), self._finder.options), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("names", "bgr"):
            vars(self)[name] = value
        elif name in _SETTINGS and name not in _FIXED:
            vars(self)["_finder"] = self._finder_with({_SETTINGS[name]: value})
        else:  # it would be ignored
            hint = "Make a new one." if name in _FIXED else suggest(name, _SETTINGS)
            raise UserError(f"'{name}' of a Predictor cannot be set. {hint}")

    def _finder_with(self, changes: dict[str, Any]) -> Finder:
        return Finder(self.runtime, PredictorOptions.from_keywords(asdict(self._finder.options) | changes, "Predictor"))

    @overload
    def __call__(self, images: Source) -> Detections: ...
    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...]) -> list[Detections]: ...
    def __call__(self, images: Source | list[Any] | tuple[Any, ...]) -> Detections | list[Detections]:
        finder = self._finder
        if isinstance(images, list | tuple):
            return list(self._stream(images, finder))
        return self._result(finder.find([finder.prepare(images, self.bgr)])[0])

    def stream(self, images: Iterable[Source]) -> Iterator[Detections]:
        """Results in order, reading ahead and in batches, without holding all of the images."""
        # By the time that an image is read, its caller may have filled the same buffer with the next.
        return self._stream(
            (one.copy() if isinstance(one, np.ndarray | Image.Image) else one for one in images), self._finder
        )

    def _stream(self, images: Iterable[Source], finder: Finder) -> Iterator[Detections]:
        batch = []
        for prepared in map_ahead(lambda image: finder.prepare(image, self.bgr), images):
            batch.append(prepared)
            if len(batch) == finder.batch_size:
                yield from map(self._result, finder.find(batch))
                batch = []
        yield from map(self._result, finder.find(batch))

    def _result(self, rows: Rows) -> Detections:
        return Detections(rows[:, :4].copy(), rows[:, 4].copy(), rows[:, 5].astype(np.int64), self.names)
