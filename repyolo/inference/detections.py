"""What was found in an image, and what can be done with it."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from repyolo.inference.finder import Source, class_id_of, pixels_of
from repyolo.utils.image_files import read_image, write_image
from repyolo.utils.images import Pixels, crop
from repyolo.utils.nms import Rows
from repyolo.utils.system.errors import UserError, need
from repyolo.utils.system.files import unique_names
from repyolo.utils.system.runs import make_run_folder


class Detection(NamedTuple):
    xyxy: tuple[float, float, float, float]
    confidence: float
    class_id: int
    class_name: str
    track_id: int | None = None

    def as_record(self) -> dict[str, Any]:
        record = {"xyxy": [round(value, 2) for value in self.xyxy], "confidence": round(self.confidence, 5)}
        record |= {"class_id": self.class_id, "class_name": self.class_name}
        return record if self.track_id is None else record | {"track_id": self.track_id}


@dataclass(frozen=True, eq=False)
class Detections:
    """What was found in one image, most confident first, in that image's pixels."""

    xyxy: NDArray[np.float32]  # K x 4
    confidence: NDArray[np.float32]
    class_id: NDArray[np.int64]
    names: list[str] = field(repr=False)  # of all the model's classes
    track_id: NDArray[np.int64] | None = None  # when tracking; -1 for an object that is not yet confirmed
    size: tuple[int, int] = (0, 0)  # the image's width and height
    frame: int = 0  # in a video
    image: Source | None = field(default=None, repr=False)  # as it was given
    bgr: bool = field(default=False, repr=False)

    @staticmethod
    def of(rows: Rows, names: list[str], **more: Any) -> "Detections":
        return Detections(rows[:, :4].copy(), rows[:, 4].copy(), rows[:, 5].astype(np.int64), names, **more)

    @property
    def rows(self) -> Rows:
        return np.column_stack([self.xyxy, self.confidence, self.class_id]).astype(np.float32)

    @property
    def class_name(self) -> list[str]:
        return [self.names[index] for index in self.class_id]

    def __len__(self) -> int:
        return len(self.confidence)

    def __iter__(self) -> Iterator[Detection]:
        tracks = [None] * len(self) if self.track_id is None else self.track_id.tolist()
        columns = (
            map(tuple, self.xyxy.tolist()),
            self.confidence.tolist(),
            self.class_id.tolist(),
            self.class_name,
            tracks,
        )
        return map(Detection._make, zip(*columns, strict=True))

    @overload
    def __getitem__(self, index: int) -> Detection: ...
    @overload
    def __getitem__(self, index: slice | list[int] | NDArray[Any]) -> "Detections": ...
    def __getitem__(self, index: Any) -> "Detection | Detections":
        """One detection by its position; or those of a slice, a mask or a list of positions."""
        if isinstance(index, int | np.integer):
            return next(iter(self[[int(index)]]))
        columns: dict[str, NDArray[Any] | None] = {
            "xyxy": self.xyxy,
            "confidence": self.confidence,
            "class_id": self.class_id,
            "track_id": self.track_id,
        }
        chosen: dict[str, Any] = {name: column[index] for name, column in columns.items() if column is not None}
        return replace(self, **chosen)

    def filter(self, classes: Iterable[int | str] | int | str | None = None, conf_thres: float = 0.0) -> "Detections":
        """Those of these classes, by name or number, with at least that confidence."""
        keep = self.confidence >= conf_thres
        if classes is not None:
            wanted = [classes] if isinstance(classes, int | np.integer | str) else classes
            keep &= np.isin(self.class_id, [class_id_of(one, self.names) for one in wanted])
        return self[keep]

    def pixels(self, image: Source | None = None) -> Pixels:
        """The image in RGB: the one given here, or else the one that the detections were found in."""
        image = self.image if image is None else image
        if image is None:
            raise UserError("these detections did not keep their frame. Give the image, or use Predictor.stream.")
        if isinstance(image, str | os.PathLike | bytes):
            return read_image(image if isinstance(image, bytes) else Path(image).expanduser())
        return pixels_of(image, 3, self.bgr)

    def draw(self, image: Source | None = None) -> Pixels:
        """An RGB copy of the image with the boxes on it."""
        from repyolo.utils.drawing import painter_for

        drawn = self.pixels(image).copy()
        painter_for(tuple(self.names)).draw(drawn, self.rows, track_ids=self.track_id)
        return drawn

    def crop(self, image: Source | None = None) -> list[Pixels]:
        """Each object, cut out in RGB."""
        pixels = self.pixels(image)
        return [crop(pixels, box).copy() for box in self.xyxy]

    def to_json(self) -> str:
        return json.dumps([one.as_record() for one in self], ensure_ascii=False)

    def to_pandas(self) -> Any:
        """A DataFrame with the columns that YOLOv7's has."""
        columns = dict(zip(("xmin", "ymin", "xmax", "ymax"), self.xyxy.T, strict=True))
        more = {"confidence": self.confidence, "class": self.class_id, "name": self.class_name}
        tracks = {} if self.track_id is None else {"track_id": self.track_id}
        return need("pandas", "pandas").DataFrame(columns | more | tracks)

    # As the results of YOLOv7's hub model, which are a list even for one image.

    def print(self) -> None:
        Results([self]).print()

    def save(self, save_dir: str | Path | None = None) -> Path:
        return Results([self]).save(save_dir)

    def show(self) -> None:
        Results([self]).show()

    def render(self) -> list[Pixels]:
        return Results([self]).render()

    def pandas(self) -> "Frames":
        return Results([self]).pandas()


class Frames(NamedTuple):
    """A DataFrame for each image, with corner or centre boxes, in pixels or in fractions of the image."""

    xyxy: list[Any]
    xywh: list[Any]
    xyxyn: list[Any]
    xywhn: list[Any]


class Results(list[Detections]):
    """The detections of several images."""

    @property
    def xyxy(self) -> list[Rows]:
        """For each image, rows of corners, confidence and class."""
        return [one.rows for one in self]

    def print(self) -> None:
        for number, found in enumerate(self, 1):
            counts = ", ".join(f"{count} {name}" for name, count in Counter(found.class_name).items())
            print(f"image {number}/{len(self)}: {found.size[0]} x {found.size[1]}: {counts or 'nothing found'}")

    def render(self) -> list[Pixels]:
        return [one.draw() for one in self]

    def show(self) -> None:
        for one in self:
            Image.fromarray(one.draw()).show()

    def save(self, save_dir: str | Path | None = None) -> Path:
        """Write the drawn images, by default under runs/hub, and return their folder."""
        folder = make_run_folder(Path("runs", "hub"), "exp", False) if save_dir is None else Path(save_dir)
        paths = [Path(one.image) if isinstance(one.image, str | os.PathLike) else None for one in self]
        names = unique_names([path.name if path else f"image{number}.jpg" for number, path in enumerate(paths)])
        if clashes := [path for path in paths if path and path.expanduser().resolve().parent == folder.resolve()]:
            raise UserError(f"{clashes[0]}: its drawn copy would replace it. Choose another folder.")
        for found, name in zip(self, names, strict=True):
            write_image(folder / name, found.draw())
        return folder

    def pandas(self) -> Frames:
        def frames(centred: bool, in_fractions: bool) -> list[Any]:
            tables = []
            for one in self:
                boxes = (one.xyxy / (one.size * 2 if in_fractions else 1)).astype(np.float32)
                centres = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
                tables.append(replace(one, xyxy=centres if centred else boxes).to_pandas())
                if centred:
                    tables[-1].columns = ["xcenter", "ycenter", "width", "height", *tables[-1].columns[4:]]
            return tables

        return Frames(frames(False, False), frames(True, False), frames(False, True), frames(True, True))
