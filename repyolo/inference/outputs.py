"""Everything that detect.py writes."""

import os
import re
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from repyolo.inference.detections import Detections
from repyolo.inference.finder import Prepared
from repyolo.inference.result_files import Sink, csv_sink, json_sink, write_class_list, write_yolo_text
from repyolo.inference.sources import Source
from repyolo.inference.tracking import Tracker
from repyolo.options import DetectOptions
from repyolo.utils.drawing import Painter
from repyolo.utils.image_files import read_image, write_image
from repyolo.utils.images import Pixels, crop
from repyolo.utils.nms import Rows, Suppression
from repyolo.utils.system.errors import UserError
from repyolo.utils.system.files import unique_names, write_json
from repyolo.utils.system.runs import make_run_folder, set_aside

if TYPE_CHECKING:
    from repyolo.inference.video import VideoFrame, VideoWriter

RESULTS = ("labels", "detections.json", "detections.csv", "crops", "counts.json")


@dataclass
class Frame:
    source: Source
    pixels: Pixels | None = None
    of_video: "VideoFrame | None" = None
    prepared: Prepared | None = None
    track_ids: NDArray[np.int64] | None = None

    @property
    def number(self) -> int:
        return self.of_video.number if self.of_video else 0


class Outputs:
    """`record` and `draw` are called on one thread, in order."""

    def __init__(self, options: DetectOptions, names: list[str], sources: list[Source], files: ExitStack) -> None:
        self.options, self.names, self.files = options, names, files
        self.painter = Painter(names, options.font) if options.view_img or not options.nosave else None
        self.folder = make_run_folder(options.project, options.name, options.exist_ok)
        file_names = unique_names([source.file_name for source in sources], reserved=["classes"] * options.save_txt)
        self.paths = {source: self.folder / name for source, name in zip(sources, file_names, strict=True)}
        read_from = {os.path.dirname(source.address) for source in sources if source.kind != "live"}
        if not options.nosave and os.path.realpath(self.folder) in map(os.path.realpath, read_from):
            raise UserError(f"{self.folder}: the drawn files would replace their sources. Choose another --name.")
        set_aside(self.folder, RESULTS, read_from)
        if options.save_txt:
            write_class_list(self.folder / "labels", names)
        self.sinks: list[Sink] = []
        if options.save_json:
            self.sinks.append(files.enter_context(json_sink(self.folder / "detections.json")))
        if options.save_csv:
            self.sinks.append(files.enter_context(csv_sink(self.folder / "detections.csv", options.track)))
        self._videos: dict[Source, tuple[VideoWriter, ExitStack]] = {}
        self._trackers: dict[Source, Tracker] = {}
        self.counts: dict[str, dict[str, int]] = {}  # of distinct objects, by source and class
        files.callback(self._finish_tracking)
        self._crop_folders = unique_names([_as_file_name(name) + ".d" for name in names]) if options.save_crop else []
        self.frame_count = self.box_count = 0

    @property
    def needs_pixels(self) -> bool:
        return self.painter is not None or self.options.save_crop

    def _stem(self, frame: Frame) -> str:
        stem = self.paths[frame.source].stem
        return f"{stem}_{frame.number + 1}" if frame.of_video else stem  # YOLOv7 counts these from 1

    def record(self, frame: Frame, rows: Rows) -> None:
        assert frame.prepared
        self.frame_count, self.box_count = self.frame_count + 1, self.box_count + len(rows)
        if self.options.track and frame.of_video:
            frame.track_ids = self._tracker_for(frame.source, frame.of_video)(rows)
        if self.sinks:
            for found in Detections.of(rows, self.names, track_id=frame.track_ids):
                for sink in self.sinks:
                    sink({"source": frame.source.shown, "frame": frame.number} | found.as_record())
        if self.options.save_txt:
            path = self.folder / "labels" / f"{self._stem(frame)}.txt"
            write_yolo_text(path, rows, frame.prepared.size, self.options.save_conf)

    def draw(self, frame: Frame, rows: Rows) -> None:
        if not self.needs_pixels:
            return
        pixels = read_image(frame.source.address) if frame.pixels is None else frame.pixels
        if self.options.save_crop:
            for number, row in enumerate(rows, 1):
                folder = self.folder / "crops" / self._crop_folders[int(row[5])].removesuffix(".d")
                write_image(folder / f"{self._stem(frame)}_{number}.jpg", crop(pixels, row))
        if not self.painter:
            return
        frame.pixels = np.require(pixels, requirements="W")
        self.painter.draw(frame.pixels, rows, track_ids=frame.track_ids)
        if self.options.nosave:
            return
        if frame.of_video:
            self._writer_for(frame.source, frame.of_video).write(frame.of_video._replace(pixels=frame.pixels))
        else:
            write_image(self.paths[frame.source], frame.pixels)

    def _writer_for(self, source: Source, first: "VideoFrame") -> "VideoWriter":
        if source not in self._videos:
            from repyolo.inference.video import writing_video

            for finished in [one for one in self._videos if one.kind == "video"]:
                self._videos.pop(finished)[1].close()
            closer, path = self.files.enter_context(ExitStack()), Path(self.paths[source]).with_suffix(".mp4")
            self._videos[source] = closer.enter_context(writing_video(path, first)), closer
        return self._videos[source][0]

    def _tracker_for(self, source: Source, first: "VideoFrame") -> Tracker:
        if source not in self._trackers:
            self._finish_tracking([one for one in self._trackers if one.kind == "video"])
            self._trackers[source] = Tracker(1 / first.duration, self.options.conf_thres or Suppression.conf_thres)
        return self._trackers[source]

    def _finish_tracking(self, sources: list[Source] | None = None) -> None:
        for source in list(self._trackers) if sources is None else sources:
            counts = sorted(self._trackers.pop(source).counts().items())
            self.counts[source.shown] = {self.names[cls]: count for cls, count in counts}
        if sources is None and self.options.track:
            write_json(self.folder / "counts.json", self.counts)


def _as_file_name(name: str) -> str:
    """A class may be called `../x` or `con`."""
    safe = re.sub(r"[^\w +-]", "_", name).strip()[:60]
    return safe if safe and not re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d", safe, re.IGNORECASE) else f"{safe}_"
