"""report.html: one file that fetches nothing, and whose size is bounded whatever the dataset."""

import base64
import os
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import simplejpeg

from repyolo.evaluation import findings, tables
from repyolo.evaluation.assessment import Assessment
from repyolo.evaluation.findings import LabelError
from repyolo.evaluation.pictures import CHARTS, draw_assessment, with_detections
from repyolo.utils.datasets.image_store import ImageStore
from repyolo.utils.drawing import Painter, painter_for
from repyolo.utils.error_kinds import KINDS, SIZES
from repyolo.utils.image_files import read_image
from repyolo.utils.images import Pixels, fit_within, resize
from repyolo.utils.plots import draw_comparison
from repyolo.utils.system.files import write_text
from repyolo.utils.system.threads import map_ahead

WORST_IMAGES, DIFFERENT_IMAGES, LABEL_ERRORS_DRAWN, LABEL_ERRORS_LISTED = 10, 6, 20, 200
PICTURE_SIZE, CLOSE_UP_SIZE = 560, 300
MOST_PICTURE_BYTES = 80_000
MOST_CLASSES, LONGEST_TEXT = 1500, 200


def write_report(results: dict[str, Any], assessments: list[Assessment], folder: Path) -> dict[str, Any]:
    """With the charts beside it. It is about the last model. Returns what results.json gains from it."""
    models, main = results["models"], assessments[-1]
    painter = painter_for(tuple(main.names))
    if not main.matches.object_counts.any():
        return {}
    draw_assessment(main, painter, PICTURE_SIZE, folder)
    if len(models) > 1:
        draw_comparison(models, folder / "comparison.png")
    errors = main.error_costs()
    suspects = findings.label_errors(main.matches, main.confidence, LABEL_ERRORS_LISTED)
    listed = [_describe(error, main) for error in suspects]
    gallery = _Gallery(main, painter)

    heading, *classes = tables.by_class(results)
    commonest = sorted(classes, key=lambda row: -int(row[1]))[:MOST_CLASSES] if len(classes) > MOST_CLASSES else classes
    page = _template().render(
        results=results,
        model=models[-1]["name"],
        first=models[0]["name"],
        confidence=main.confidence,
        comparison=tables.comparison(results),
        notes=tables.notes(results),
        charts=[_embedded("png", (folder / name).read_bytes()) for name in CHARTS],
        class_heading=[*heading, *(kind.replace("_", " ") for kind in KINDS)],
        classes=[[*row, *(f"{errors[kind]['classes'][row[0]]:.3f}" for kind in KINDS)] for row in commonest],
        class_count=len(classes),
        errors=errors,
        meanings=KINDS,
        sizes=SIZES,
        worst=gallery.worst(),
        suspects=listed,
        close_ups=list(map_ahead(gallery.close_up, suspects[:LABEL_ERRORS_DRAWN])),
        different=gallery.different(assessments[0], painter_for(tuple(assessments[0].names)))
        if len(models) > 1
        else None,
    )
    write_text(folder / "report.html", page)
    return {"errors": errors, "label_errors": listed}


def _template() -> jinja2.Template:
    def shortened(value: Any) -> Any:
        is_text = type(value) is str  # not markup, as a macro gives
        is_long = is_text and len(value) > LONGEST_TEXT and not value.startswith("data:image/")
        return f"{value[: LONGEST_TEXT // 2]}…{value[-LONGEST_TEXT // 2 :]}" if is_long else value

    settings: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.StrictUndefined}
    environment = jinja2.Environment(autoescape=True, finalize=shortened, **settings)
    return environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))


def _embedded(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _picture(pixels: Pixels) -> str:
    for quality in (82, 60, 35, 15, 5):
        if len(content := simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality)) <= MOST_PICTURE_BYTES:
            break
    return _embedded("jpeg", content)


def _describe(error: LabelError, assessment: Assessment) -> dict[str, Any]:
    names = assessment.names
    return {
        "file": assessment.split.files[error.image],
        "xyxy": [round(value, 1) for value in error.xyxy],
        "labelled": None if error.labelled is None else names[error.labelled],
        "predicted": names[error.predicted],
        "confidence": round(error.confidence, 4),
    }


class _Gallery:
    def __init__(self, assessment: Assessment, painter: Painter) -> None:
        self._main, self._painter = assessment, painter
        self._store = ImageStore(assessment.split, (PICTURE_SIZE, PICTURE_SIZE))

    def _entry(self, index: int, *models: tuple[Assessment, Painter]) -> dict[str, Any]:
        pixels, file = self._store[index], self._store.split.files[index]
        assert pixels is not None  # it was scored
        drawn = [self._painter.with_objects(pixels, self._store.objects(index))]
        drawn += [with_detections(assessment, self._store, index, pixels, painter) for assessment, painter in models]
        return {"file": file, "name": os.path.basename(file), "pictures": [_picture(one) for one in drawn]}

    def worst(self) -> list[dict[str, Any]]:
        false, missed = findings.mistakes_by_image(self._main.matches, self._main.confidence)
        return [
            self._entry(index, (self._main, self._painter)) | {"false": false[index], "missed": missed[index]}
            for index in findings.highest(false + missed, WORST_IMAGES)
        ]

    def different(self, other: Assessment, painter: Painter) -> list[dict[str, Any]]:
        counts = findings.disagreements(other, self._main)
        return [
            self._entry(index, (other, painter), (self._main, self._painter)) | {"count": counts[index]}
            for index in findings.highest(counts, DIFFERENT_IMAGES)
        ]

    def close_up(self, error: LabelError) -> str:
        """The box, with as much again around it."""
        split, box = self._main.split, np.array(error.xyxy).reshape(2, 2)
        size, reach = split.sizes[error.image], max((box[1] - box[0]).max(), 24)
        pixels = read_image(split.files[error.image], round(size.max() * CLOSE_UP_SIZE / (2 * reach)) + 1)
        box, reach = (one * pixels.shape[1] / size[0] for one in (box, reach))
        near, far = (np.clip(box.mean(0) + side, 0, pixels.shape[1::-1]).astype(int) for side in (-reach, reach + 1))
        near = np.minimum(near, far - 1)
        crop = pixels[near[1] : far[1], near[0] : far[0]]
        crop = resize(crop, fit_within((crop.shape[1], crop.shape[0]), (CLOSE_UP_SIZE, CLOSE_UP_SIZE))).copy()
        corners = ((box - near) * crop.shape[1] / (far - near)[0]).ravel()
        self._painter.draw(crop, np.array([[*corners, error.confidence, error.predicted]], np.float32))
        return _picture(crop)
