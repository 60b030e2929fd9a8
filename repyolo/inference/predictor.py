"""Images in, boxes out."""

import itertools
import os
from collections.abc import Generator, Iterable, Iterator
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, overload

import numpy as np
from PIL import Image

from repyolo.formats.runtimes import open_runtime
from repyolo.formats.runtimes.base import Runtime
from repyolo.inference.detections import Detections, Results
from repyolo.inference.finder import Finder, Source
from repyolo.inference.sources import USUAL_RATE, as_source
from repyolo.inference.tracking import Tracker
from repyolo.models.registry import import_blocks
from repyolo.options import DetectOptions, PredictorOptions
from repyolo.utils.system.errors import UserError, reject_unknown_keys, suggest
from repyolo.utils.system.threads import map_ahead

_HUB_NAMES = {"conf": "conf_thres", "iou": "iou_thres", "agnostic": "agnostic_nms", "size": "img_size"}  # YOLOv7's
_SETTINGS = {declared.name: declared.name for declared in fields(PredictorOptions)} | _HUB_NAMES
_FIXED = ("device", "precision", "blocks")


class Predictor:
    """Runs a checkpoint or an export on paths, files' bytes, PIL images, and H x W x 3 uint8 arrays in RGB.

    Arrays from OpenCV are BGR: pass `bgr=True`. The other keywords are detect.py's flags: img_size, conf_thres,
    iou_thres, max_det, classes, agnostic_nms, augment, tile, device, precision, batch_size and blocks. They are
    attributes too, and all but `device`, `precision` and `blocks` may be assigned to. Threads may share one Predictor.
    """

    names: list[str]
    bgr: bool
    runtime: Runtime
    _weights: str | Path
    _finder: Finder

    def __init__(self, weights: str | Path, *, bgr: bool = False, **options: Any) -> None:
        checked = PredictorOptions.from_keywords(options, "Predictor")
        import_blocks(checked.blocks)
        runtime = open_runtime(weights, checked.device, checked.precision)
        vars(self).update(runtime=runtime, names=runtime.metadata.names, bgr=bgr, _weights=weights)
        vars(self)["_finder"] = Finder(runtime, checked)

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
            vars(self)["_finder"] = self._finder_with({name: value})
        else:  # it would be ignored
            hint = "Make a new one." if name in _FIXED else suggest(name, _SETTINGS)
            raise UserError(f"'{name}' of a Predictor cannot be set. {hint}")

    def _finder_with(self, changes: dict[str, Any]) -> Finder:
        if not changes:
            return self._finder
        reject_unknown_keys(changes, [name for name in _SETTINGS if name not in _FIXED], "Predictor")
        settings = asdict(self._finder.options) | {_SETTINGS[name]: value for name, value in changes.items()}
        return Finder(self.runtime, PredictorOptions.from_keywords(settings, "Predictor"))

    def eval(self) -> "Predictor":
        """For scripts that were written for YOLOv7's hub model. A Predictor is never in any other mode."""
        return self

    def to(self, device: object) -> "Predictor":
        """Open the model again, on that device."""
        options = PredictorOptions.from_keywords(asdict(self._finder.options) | {"device": device}, "Predictor")
        runtime = open_runtime(self._weights, options.device, options.precision)
        vars(self).update(runtime=runtime, _finder=Finder(runtime, options))
        return self

    @overload
    def __call__(self, images: Source, **settings: Any) -> Detections: ...
    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...], **settings: Any) -> Results: ...
    def __call__(self, images: Source | list[Any] | tuple[Any, ...], **settings: Any) -> Detections | Results:
        """One image gives its detections. A list, or a video's path, gives a list. `settings` last for this call."""
        if isinstance(images, list | tuple):
            return Results(self._results(enumerate(images), self._finder_with(settings), are_frames=False))
        if _is_video(images):  # whose frames would not fit in memory
            return Results(replace(found, image=None) for found in self.stream(images, **settings))
        finder = self._finder_with(settings)
        prepared = finder.prepare(images, self.bgr)
        return Detections.of(finder.find([prepared])[0], self.names, size=prepared.size, image=images, bgr=self.bgr)

    def stream(
        self, images: Iterable[Source] | Source, *, track: bool = False, vid_stride: int = 1, **settings: Any
    ) -> Iterator[Detections]:
        """Results in order, for any iterable of images, or for a video, a stream's address or a camera's number.

        It reads ahead, and holds only a few images at a time. With `track`, the images are the frames of one video.
        """
        finder = self._finder_with(settings)
        vid_stride = DetectOptions(vid_stride=vid_stride).vid_stride
        if _is_video(images):
            return self._video_results(str(images), finder, track, vid_stride)
        if isinstance(images, str | bytes | os.PathLike) or not isinstance(images, Iterable):
            images = [images]
        # By the time that an image is read, its caller may have filled the same buffer with the next.
        frames = itertools.islice(enumerate(images), 0, None, vid_stride)
        copies = ((number, one.copy() if isinstance(one, np.ndarray | Image.Image) else one) for number, one in frames)
        results = self._results(copies, finder, are_frames=False)
        return _tracked(results, Tracker(USUAL_RATE / vid_stride, finder.suppression.conf_thres)) if track else results

    def _video_results(self, address: str, finder: Finder, track: bool, vid_stride: int) -> Iterator[Detections]:
        from repyolo.inference.video import read_video

        source = as_source(os.path.expanduser(address))
        frames = read_video(source, vid_stride)
        first = next(frames)
        numbered = ((frame.number, frame.pixels) for frame in itertools.chain([first], frames))
        if source.kind == "live":  # reading ahead would make every result late
            results = (one for frame in numbered for one in self._results([frame], finder, are_frames=True))
        else:
            results = self._results(numbered, finder, are_frames=True)
        yield from _tracked(results, Tracker(1 / first.duration, finder.suppression.conf_thres)) if track else results

    def _results(
        self, images: Iterable[tuple[int, Source]], finder: Finder, are_frames: bool
    ) -> Generator[Detections, None, None]:
        bgr = self.bgr and not are_frames
        prepared = map_ahead(lambda numbered: (*numbered, finder.prepare(numbered[1], bgr)), images)
        while batch := list(itertools.islice(prepared, finder.batch_size)):
            for (number, image, one), rows in zip(batch, finder.find([one for *_, one in batch]), strict=True):
                yield Detections.of(rows, self.names, size=one.size, frame=number, image=image, bgr=bgr)


def _is_video(given: object) -> bool:
    if isinstance(given, int) and not isinstance(given, bool):
        return True
    return isinstance(given, str | os.PathLike) and as_source(os.fspath(given)).kind != "image"


def _tracked(results: Iterable[Detections], tracker: Tracker) -> Iterator[Detections]:
    return (replace(found, track_id=tracker(found.rows)) for found in results)
