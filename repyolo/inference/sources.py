"""What detect.py reads: images, folders, globs, lists, video files, webcams and streams."""

import glob
import os
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from repyolo.utils.datasets.paths import find, read_lines
from repyolo.utils.images import Pixels, is_image_name
from repyolo.utils.system.errors import UserError

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".mpg", ".mpeg", ".ts", ".flv", ".gif")
STREAM_TIMEOUT_MS = 20_000


@dataclass(frozen=True)
class Source:
    address: str
    kind: Literal["image", "video", "live"]

    @property
    def shown(self) -> str:
        """The address without the password or token that a camera's often holds. Only this is printed or saved."""
        return re.sub(r"(?<=://).*@|\?.*", "", self.address) if "://" in self.address else self.address

    @property
    def file_name(self) -> str:
        if self.kind != "live":
            return os.path.basename(self.address)
        return ("webcam" if self.address.isdigit() else "") + re.sub(r"\W+", "_", self.shown)[:100] + ".mp4"


def find_sources(written: Sequence[str]) -> list[Source]:
    return list(dict.fromkeys(source for text in written for source in _expand(text)))


def _file(path: str) -> Source:
    return Source(path, "video" if path.lower().endswith(VIDEO_SUFFIXES) else "image")


def _is_live(text: str) -> bool:
    return "://" in text or text.startswith("/dev/video") or (text.isdigit() and not os.path.exists(text))


def _expand(text: str) -> list[Source]:
    if _is_live(text):
        return [Source(text, "live")]
    text = os.path.expanduser(text)
    if os.path.isfile(text) and text.lower().endswith(".txt"):
        lines = [line for _, line in read_lines(Path(text)) if not line.startswith("#")]
        found = [Source(x, "live") if _is_live(x) else _file(find(x, [Path(text).parent]) or x) for x in lines]
    elif os.path.isfile(text):
        found = [_file(text)]
    else:
        pattern = os.path.join(glob.escape(text), "*") if os.path.isdir(text) else text
        paths = sorted(glob.glob(pattern, recursive=True))
        found = [_file(p) for p in paths if is_image_name(os.path.basename(p)) or p.lower().endswith(VIDEO_SUFFIXES)]
    if not found:
        deeper = f" For its subfolders, give '{os.path.join(text, '**', '*')}'." if os.path.isdir(text) else ""
        raise UserError(
            f"--source {text}: {'no images or videos here' if os.path.exists(text) else 'no such file'}.{deeper}"
        )
    return found


class Video:
    """Numbered RGB frames. A live source gives its newest, so that a slow model does not fall ever further behind."""

    def __init__(self, source: Source) -> None:
        self.source = source
        os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # its messages repeat the address, password and all
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        if "://" in source.address:
            timeouts = [
                cv2.CAP_PROP_OPEN_TIMEOUT_MSEC,
                STREAM_TIMEOUT_MS,
                cv2.CAP_PROP_READ_TIMEOUT_MSEC,
                STREAM_TIMEOUT_MS,
            ]
            self._capture = cv2.VideoCapture(source.address, cv2.CAP_FFMPEG, timeouts)
        else:
            self._capture = (
                cv2.VideoCapture(int(source.address)) if source.address.isdigit() else cv2.VideoCapture(source.address)
            )
        if not self._capture.isOpened():
            raise UserError(f"{source.shown}: cannot be opened as a video.")
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate = rate if 0 < rate <= 1000 else 30.0
        self.length = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)

    def frames(self) -> Iterator[tuple[int, Pixels]]:
        return self._newest_frames() if self.source.kind == "live" and not self.length else self._all_frames()

    def _all_frames(self) -> Iterator[tuple[int, Pixels]]:
        count = 0
        try:
            while (frame := self._capture.read()[1]) is not None:
                yield count, np.asarray(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
                count += 1
        finally:
            self._capture.release()
        # Only these containers state their length; for others OpenCV estimates it from the duration.
        is_counted = self.source.address.lower().endswith((".mp4", ".m4v", ".mov", ".avi"))
        if not count or (is_counted and count < 0.9 * self.length - self.rate):
            raise UserError(f"{self.source.shown}: damaged: only {count} of its {self.length} frames could be read.")

    def _newest_frames(self) -> Iterator[tuple[int, Pixels]]:
        arrived, closed = threading.Condition(), threading.Event()
        newest: list[tuple[int, Pixels]] = []
        ended: list[UserError | None] = []

        def read() -> None:
            failure = None
            try:
                for frame in self._all_frames():
                    with arrived:
                        newest[:] = [frame]
                        arrived.notify()
                    if closed.is_set():
                        break
            except UserError as error:
                failure = error
            with arrived:
                ended.append(failure)
                arrived.notify()

        reader = threading.Thread(target=read)
        reader.start()
        try:
            while True:
                with arrived:
                    arrived.wait_for(lambda: newest or ended)
                    if not newest:
                        break
                    frame = newest.pop()
                yield frame
        finally:
            closed.set()
            reader.join()
        if ended[0]:
            raise ended[0]
