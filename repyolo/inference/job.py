"""detect.py: read, find and write, each overlapping the others."""

import itertools
import os
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import cv2

from repyolo.formats.runtimes import open_runtime
from repyolo.inference import tracking
from repyolo.inference.finder import Finder
from repyolo.inference.outputs import Frame, Outputs
from repyolo.inference.sources import Source, find_sources
from repyolo.options import DetectOptions
from repyolo.utils.image_files import BadImage, probe, read_image
from repyolo.utils.nms import Rows
from repyolo.utils.system.console import log, progress
from repyolo.utils.system.errors import JobFailed, UserError, first_few
from repyolo.utils.system.threads import map_ahead

MOST_PIXELS_KEPT = 16_000_000  # a larger image is read again to be drawn on, so that several are never in memory


class Pipeline:
    def __init__(self, finder: Finder, outputs: Outputs) -> None:
        self.finder, self.outputs = finder, outputs
        self.failures: list[Source] = []

    def results(self, sources: list[Source]) -> Generator[tuple[Frame, Rows], None, None]:
        """Files one after another and in batches; then all live sources at once, with no reading ahead."""
        frames = (frame for source in sources if source.kind != "live" for frame in self._frames(source))
        with closing(map_ahead(self._prepare, _ahead(frames))) as prepared:
            while batch := list(itertools.islice(prepared, self.finder.batch_size)):
                yield from self._find(batch)
        with ExitStack() as stack:
            live = [stack.enter_context(closing(self._frames(source))) for source in sources if source.kind == "live"]
            for newest in itertools.zip_longest(*live):
                yield from self._find([self._prepare(frame) for frame in newest if frame])

    def _frames(self, source: Source) -> Generator[Frame, None, None]:
        if source.kind == "image":
            yield Frame(source)
            return
        from repyolo.inference.video import read_video

        with self._skipping(source):
            for frame in read_video(source, self.outputs.options.vid_stride):
                yield Frame(source, frame.pixels, frame)

    def _prepare(self, frame: Frame) -> Frame:
        path = frame.source.address
        with self._skipping(frame.source):
            if frame.pixels is None and self.outputs.needs_pixels and self.finder.runtime.metadata.bands == 3:
                header = probe(path)
                frame.pixels = read_image(path) if header.width * header.height <= MOST_PIXELS_KEPT else None
            frame.prepared = self.finder.prepare(path if frame.pixels is None else frame.pixels)
        return frame

    def _find(self, frames: list[Frame]) -> Iterator[tuple[Frame, Rows]]:
        found = self.finder.find([frame.prepared for frame in frames if frame.prepared])
        return zip([frame for frame in frames if frame.prepared], found, strict=True)

    def write(self, result: tuple[Frame, Rows]) -> Frame:
        frame, rows = result
        self.outputs.record(frame, rows)
        with self._skipping(frame.source, BadImage):
            self.outputs.draw(frame, rows)
        return frame

    @contextmanager
    def _skipping(self, source: Source, kind: type[UserError] = UserError) -> Iterator[None]:
        try:
            yield
        except kind as error:
            log.warning(f"{error} Skipped.")
            self.failures.append(source)
        except (MemoryError, cv2.error) as error:
            if isinstance(error, cv2.error) and error.code != cv2.Error.StsNoMem:
                raise
            log.warning(f"{source.shown}: too large for the memory that is free. Skipped.")
            self.failures.append(source)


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
    if frame.pixels is None:
        return True
    title = frame.source.shown if frame.source.kind == "live" else "repyolo"
    cv2.namedWindow(title, cv2.WINDOW_NORMAL)
    cv2.imshow(title, cv2.cvtColor(frame.pixels, cv2.COLOR_RGB2BGR))
    return cv2.waitKey(0 if frame.source.kind == "image" else 1) & 0xFF not in (ord("q"), 27)


def run(options: DetectOptions) -> Path:
    sources = find_sources(options.source)
    if options.view_img:
        _check_window()
    if options.track:
        if all(source.kind == "image" for source in sources):
            raise UserError("--track follows objects through a video or a stream, and --source has only images.")
        tracking.need_libraries()
    finder = Finder(open_runtime(options.weights, options.device, options.precision), options)
    started, interruption = time.perf_counter(), None
    with ExitStack() as files:
        outputs = Outputs(options, finder.names, sources, files)
        pipeline = Pipeline(finder, outputs)
        total = len(sources) if all(source.kind == "image" for source in sources) else None
        try:
            with (
                closing(pipeline.results(sources)) as results,
                closing(map_ahead(pipeline.write, results, 1)) as written,
            ):
                for frame in progress(written, "Detecting", total=total, unit=" frames"):
                    if options.view_img and not _show(frame):
                        break
        except KeyboardInterrupt as stop:  # this is how a stream ends, so what has been written so far is kept
            interruption = stop

    rate = outputs.frame_count / (time.perf_counter() - started)
    log.info(f"{outputs.box_count:,} objects in {outputs.frame_count:,} frames, at {rate:.1f} frames/s.")
    for source, counts in outputs.counts.items():
        log.info(f"Distinct objects in {source}: {', '.join(f'{n} {name}' for name, n in counts.items()) or 'none'}")
    log.info(f"Results are in {outputs.folder}")
    if interruption and not any(source.kind == "live" for source in sources):
        raise interruption
    if pipeline.failures:
        failed = first_few(source.shown for source in pipeline.failures)
        raise JobFailed(f"{len(pipeline.failures)} of {len(sources)} sources could not be read: {failed}")
    return outputs.folder
