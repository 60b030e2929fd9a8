"""detect.py: read, find and write, each overlapping the others."""

import inspect
import itertools
import os
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from repyolo.inference.predictor import Predictor, Prepared
from repyolo.inference.result_files import Sink, csv_sink, json_sink, records, write_yolo_text
from repyolo.inference.sources import Source, Video, find_sources
from repyolo.options import DetectOptions
from repyolo.utils.boxes import Rows
from repyolo.utils.drawing import Painter
from repyolo.utils.images import Pixels, read_image, write_image
from repyolo.utils.system.console import log, progress
from repyolo.utils.system.errors import JobFailed, UserError, first_few
from repyolo.utils.system.files import atomic_path, make_run_folder, unique_names
from repyolo.utils.system.threads import map_ahead


@dataclass
class Frame:
    source: Source
    number: int = 0
    rate: float = 0.0
    pixels: Pixels | None = None
    prepared: Prepared | None = None


class Outputs:
    """Everything that is written. `add` is called on one thread, in order."""

    def __init__(self, options: DetectOptions, names: list[str], sources: list[Source], files: ExitStack) -> None:
        self.options, self.names, self.files = options, names, files
        self.painter = Painter(names, options.font) if options.view_img or not options.nosave else None
        self.folder = make_run_folder(options.project, options.name, options.exist_ok)
        file_names = unique_names([source.file_name for source in sources])
        self.paths = {source: self.folder / name for source, name in zip(sources, file_names, strict=True)}
        read_from = {os.path.dirname(source.address) for source in sources if source.kind != "live"}
        if not options.nosave and os.path.realpath(self.folder) in map(os.path.realpath, read_from):
            raise UserError(f"{self.folder}: the drawn files would replace their sources. Choose another --name.")
        self.sinks: list[Sink] = []
        if options.save_json:
            self.sinks.append(files.enter_context(json_sink(self.folder / "detections.json")))
        if options.save_csv:
            self.sinks.append(files.enter_context(csv_sink(self.folder / "detections.csv")))
        self._videos: dict[Source, tuple[cv2.VideoWriter, ExitStack]] = {}
        self._frames_written: dict[Source, int] = {}
        self.frame_count = self.box_count = 0

    def add(self, result: tuple[Frame, Rows]) -> Frame:
        frame, rows = result
        assert frame.prepared
        path, is_still = self.paths[frame.source], frame.source.kind == "image"
        self.frame_count, self.box_count = self.frame_count + 1, self.box_count + len(rows)
        for record in records(frame.source.shown, frame.number, rows, self.names) if self.sinks else ():
            for sink in self.sinks:
                sink(record)
        if self.options.save_txt:
            stem = path.stem if is_still else f"{path.stem}_{frame.number + 1}"  # YOLOv7 counts these from 1
            write_yolo_text(self.folder / "labels" / f"{stem}.txt", rows, frame.prepared.size, self.options.save_conf)
        if self.painter and frame.pixels is not None:
            frame.pixels = np.require(frame.pixels, requirements="W")
            self.painter.draw(frame.pixels, rows)
            if is_still and not self.options.nosave:
                write_image(path, frame.pixels)
            elif not self.options.nosave:
                self._add_to_video(frame, frame.pixels)
        return frame

    def _add_to_video(self, frame: Frame, pixels: Pixels) -> None:
        if frame.source not in self._videos:
            for finished in [source for source in self._videos if source.kind == "video"]:
                self._videos.pop(finished)[1].close()
            closer = self.files.enter_context(ExitStack())
            path = self.paths[frame.source].with_suffix(".mp4")
            scratch = closer.enter_context(atomic_path(path))
            writer = cv2.VideoWriter(str(scratch), cv2.VideoWriter.fourcc(*"mp4v"), frame.rate, pixels.shape[1::-1])
            closer.callback(writer.release)
            if not writer.isOpened():
                raise UserError(f"{path}: OpenCV cannot write this video. Use --nosave, with --save-json.")
            self._videos[frame.source] = writer, closer
        # A live source skips frames while the model is busy; repeating this one keeps the video at its true speed.
        image = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
        for _ in range(frame.number + 1 - self._frames_written.get(frame.source, frame.number)):
            self._videos[frame.source][0].write(image)
        self._frames_written[frame.source] = frame.number + 1


class Pipeline:
    def __init__(self, predictor: Predictor, keeps_pixels: bool) -> None:
        self.predictor, self.keeps_pixels = predictor, keeps_pixels
        self.failures: list[Source] = []

    def results(self, sources: list[Source]) -> Generator[tuple[Frame, Rows], None, None]:
        """Files one after another and in batches; then all live sources at once, with no reading ahead."""
        frames = (frame for source in sources if source.kind != "live" for frame in self._frames(source))
        with closing(map_ahead(self._prepare, _ahead(frames))) as prepared:
            while batch := list(itertools.islice(prepared, self.predictor.batch_size)):
                yield from self._find(batch)
        with ExitStack() as stack:
            live = [stack.enter_context(closing(self._frames(source))) for source in sources if source.kind == "live"]
            for newest in itertools.zip_longest(*live):
                yield from self._find([self._prepare(frame) for frame in newest if frame])

    def _frames(self, source: Source) -> Generator[Frame, None, None]:
        if source.kind == "image":
            yield Frame(source)
            return
        try:
            video = Video(source)
            for number, pixels in video.frames():
                yield Frame(source, number, video.rate, pixels)
        except UserError as error:
            self._skip(source, error)

    def _prepare(self, frame: Frame) -> Frame:
        try:
            if frame.pixels is None and self.keeps_pixels:
                frame.pixels = read_image(frame.source.address)
            frame.prepared = self.predictor.prepare(frame.source.address if frame.pixels is None else frame.pixels)
        except UserError as error:
            self._skip(frame.source, error)
        return frame

    def _skip(self, source: Source, error: UserError) -> None:
        log.warning(f"{error} Skipped.")
        self.failures.append(source)

    def _find(self, frames: list[Frame]) -> Iterator[tuple[Frame, Rows]]:
        found = self.predictor.find([frame.prepared for frame in frames if frame.prepared])
        return zip([frame for frame in frames if frame.prepared], found, strict=True)


def _ahead(frames: Iterator[Frame]) -> Iterator[Frame]:
    """Decode video on a thread of its own."""
    with closing(map_ahead(lambda _: next(frames, None), itertools.count(), threads=1)) as decoded:
        while frame := next(decoded):
            yield frame


def _check_window() -> None:
    has_screen = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if not has_screen:
        raise UserError("--view-img needs a screen, and there is none.")
    try:
        cv2.waitKey(1)
    except cv2.error as error:
        raise UserError(
            "--view-img needs OpenCV's windows: pip uninstall opencv-python-headless, then pip install opencv-python"
        ) from error


def _show(frame: Frame) -> bool:
    """Whether to go on. A still image waits for a key."""
    assert frame.pixels is not None
    title = frame.source.shown if frame.source.kind == "live" else "repyolo"
    cv2.namedWindow(title, cv2.WINDOW_NORMAL)
    cv2.imshow(title, cv2.cvtColor(frame.pixels, cv2.COLOR_RGB2BGR))
    return cv2.waitKey(0 if frame.source.kind == "image" else 1) & 0xFF not in (ord("q"), 27)


def run(options: DetectOptions) -> Path:
    sources = find_sources(options.source)
    if options.view_img:
        _check_window()
    shared = inspect.signature(Predictor).parameters.keys() & vars(options).keys()
    predictor = Predictor(**{name: getattr(options, name) for name in shared})
    started, interrupted = time.perf_counter(), True
    with ExitStack() as files:
        outputs = Outputs(options, predictor.names, sources, files)
        pipeline = Pipeline(predictor, keeps_pixels=outputs.painter is not None)
        total = len(sources) if all(source.kind == "image" for source in sources) else None
        # Ctrl-C is how a stream ends, so what has been written so far is kept.
        with suppress(KeyboardInterrupt), closing(pipeline.results(sources)) as results:
            with closing(map_ahead(outputs.add, results, threads=1)) as written:
                for frame in progress(written, "Detecting", total=total, unit=" frames"):
                    if options.view_img and not _show(frame):
                        break
            interrupted = False

    rate = outputs.frame_count / (time.perf_counter() - started)
    log.info(f"{outputs.box_count:,} objects in {outputs.frame_count:,} frames, at {rate:.1f} frames/s.")
    log.info(f"Results are in {outputs.folder}")
    if interrupted and not any(source.kind == "live" for source in sources):
        raise KeyboardInterrupt
    if pipeline.failures:
        failed = first_few(source.shown for source in pipeline.failures)
        raise JobFailed(f"{len(pipeline.failures)} of {len(sources)} sources could not be read: {failed}")
    return outputs.folder
