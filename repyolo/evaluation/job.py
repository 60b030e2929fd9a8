"""val.py: COCO AP and speed of one or more models, side by side."""

import copy
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from repyolo.evaluation import comparison_table
from repyolo.evaluation.scoring import detect_split, in_order
from repyolo.formats import format_of
from repyolo.formats.runtimes import open_runtime
from repyolo.formats.runtimes.base import Runtime
from repyolo.formats.runtimes.pytorch import TorchRuntime
from repyolo.inference.multi_view import Augmented
from repyolo.inference.result_files import write_class_list, write_yolo_text
from repyolo.models.checkpoints.native import serialize
from repyolo.models.detector import Detector
from repyolo.models.fusion import STAGES
from repyolo.options import ValOptions
from repyolo.utils.datasets import Dataset, Split, load_dataset
from repyolo.utils.datasets.image_store import ImageStore
from repyolo.utils.datasets.names import match_classes
from repyolo.utils.image_files import read_image
from repyolo.utils.images import Letterbox, Pixels
from repyolo.utils.metrics import FIGURES, Caps, Scorer, coco_results
from repyolo.utils.nms import Rows, Suppression
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError
from repyolo.utils.system.files import unique_names, write_json, write_text
from repyolo.utils.system.machine import select_device
from repyolo.utils.system.runs import make_run_folder, set_aside
from repyolo.utils.system.timing import Job, Timing, time_in_turns
from repyolo.utils.system.yaml_files import read_yaml
from repyolo.weights import find_weights, load_model

RESULTS = ("results.json", "comparison.png", "*_predictions.json", "labels", "labels_*")
TIMED_IMAGES = 8
SECONDS_TO_COMPARE, SECONDS_ALONE = 2.0, 0.5  # of timing, for each model


@dataclass
class Candidate:
    name: str
    weights: str
    runtime: Runtime
    size_bytes: int


def run(options: ValOptions) -> dict[str, Any]:
    if options.task == "speed":  # as YOLOv7: the val split at detect.py's thresholds, unless others are given
        thresholds: dict[str, Any] = {"conf_thres": Suppression.conf_thres, "iou_thres": Suppression.iou_thres}
        options = ValOptions(**thresholds | replace(options, task="val").changed())
    paths = [find_weights(name) for name in options.weights]
    candidates = _candidates(paths, options)
    split_name = options.task
    dataset = load_dataset(options.data, [split_name], _held_out(candidates, options.data))
    views = [_view_for(candidate, dataset, options) for candidate in candidates]
    limits = [candidate.runtime.limit(options.img_size) for candidate in candidates]
    _pad_alike(candidates, limits)
    folder = make_run_folder(options.project, options.name, options.exist_ok)

    split = dataset.splits[split_name]
    set_aside(folder, RESULTS, {os.path.dirname(file) for file in split.files})
    inputs = [(limit, one.runtime.metadata.bands) for one, limit in zip(candidates, limits, strict=True)]
    stores = {key: ImageStore(split, key[0], None if inputs.count(key) > 1 else False, key[1]) for key in set(inputs)}
    caps = Caps.of(views[0][0].splits[split_name], options.max_det)
    rows = []
    for candidate, (view, classes), key in zip(candidates, views, inputs, strict=True):
        found, split = in_order(_detect(candidate, stores[key], classes, caps, options), view.splits[split_name])
        view = replace(view, splits={split_name: split})
        row = _describe(candidate, key[0]) | _score(found, view, split_name, caps, options)
        rows.append(row | _save_detections(found, view, split_name, candidate.name, folder, options))

    images = {key: _timing_images(store) for key, store in stores.items()}
    jobs = [_timed_job(one.runtime, images[key], key[0]) for one, key in zip(candidates, inputs, strict=True)]
    for row, timings in zip(rows, time_in_turns(jobs, SECONDS_TO_COMPARE if rows[1:] else SECONDS_ALONE), strict=True):
        row |= _speeds(timings)

    results = {
        "data": options.data,
        "split": split_name,
        "images": len(split),
        "max_det": caps.detections,
        "max_scored": caps.scored,
        "threads": torch.get_num_threads(),
        "models": rows,
    }
    write_json(folder / "results.json", results)
    if options.plots and len(rows) > 1 and len(split.boxes):
        from repyolo.utils.plots import draw_comparison

        draw_comparison(rows, folder / "comparison.png")
    log.info(comparison_table.render(results, per_class=options.verbose))
    log.info(f"Results are in {folder}")
    return results


def _candidates(paths: list[Path], options: ValOptions) -> list[Candidate]:
    if options.stages and (len(paths) > 1 or format_of(paths[0])):
        raise UserError("--stages takes one checkpoint that is not yet fused.")
    candidates = []
    for path in paths:
        name = path.name if [other.name for other in paths].count(path.name) == 1 else str(path)
        if format_of(path):
            size = sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))
            candidates.append(Candidate(name, str(path), open_runtime(path, options.device, options.precision), size))
            continue
        model = load_model(path)
        if options.stages and model.fused:
            raise UserError(f"{path}: already fused, so it has no stages to show.")
        compares = len(paths) == 1 and not model.fused
        for form, version in _forms(model, options.stages) if compares else [(name, model)]:
            # Both forms are measured as export.py would write them: YOLOv7's files are float16, and may hold more.
            size = len(serialize(version)) if compares else path.stat().st_size
            runtime = TorchRuntime(version, select_device(options.device), options.precision)
            candidates.append(Candidate(form, str(path), runtime, size))
    return [replace(one, runtime=Augmented(one.runtime)) for one in candidates] if options.augment else candidates


def _held_out(candidates: list[Candidate], data: str) -> list[str] | None:
    """None asks for the automatic split: for a model that keeps no record, but whose run names this dataset."""
    for one in candidates:
        settings = Path(one.weights).absolute().parent.with_name("options.yaml")
        if not one.runtime.metadata.held_out and settings.is_file():
            with suppress(UserError, OSError):
                if os.path.samefile(str(read_yaml(settings).get("data")), data):
                    return None
    return [one.runtime.metadata.held_out for one in candidates]


def _pad_alike(candidates: list[Candidate], limits: list[tuple[int, int]]) -> None:
    """Padding moves AP a little, so beside a fixed-size export every model is padded as that must be."""
    fixed = {limit for one, limit in zip(candidates, limits, strict=True) if not one.runtime.metadata.any_size}
    for one, (width, height) in zip(candidates, limits, strict=True):
        if (width, height) in fixed:
            one.runtime.metadata = replace(one.runtime.metadata, width=width, height=height, any_size=False)


def _forms(model: Detector, each_stage: bool) -> list[tuple[str, Detector]]:
    forms = [("unfused", copy.deepcopy(model))]
    for stage in STAGES[:-1] if each_stage else ():
        stage.apply(model)
        forms.append((f"+{stage.title}", copy.deepcopy(model)))
    return [*forms, ("fused", model.fuse())]


def _view_for(candidate: Candidate, dataset: Dataset, options: ValOptions) -> tuple[Dataset, list[int] | None]:
    """The dataset in the model's class numbers, and the model's classes that it can judge, if not all."""
    if options.single_cls:
        return dataset.as_one_class(), None
    names = candidate.runtime.metadata.names
    view, classes = match_classes(dataset, names, candidate.weights)
    if len(classes) == len(names):
        return view, None
    log.info(f"{candidate.name}: scoring the {len(classes)} of its {len(names)} classes that the dataset has.")
    return view, classes


def _detect(
    candidate: Candidate, store: ImageStore, classes: list[int] | None, caps: Caps, options: ValOptions
) -> dict[int, Rows]:
    if built_in := candidate.runtime.built_in_nms:
        log.warning(
            f"{candidate.name} is scored as it is, with its own NMS: confidence {built_in.conf_thres:g}, IoU "
            f"{built_in.iou_thres:g} and {built_in.max_det} detections. That lowers its AP."
        )
    suppression = Suppression(
        options.conf_thres, options.iou_thres, caps.detections, classes, options.single_cls, not options.single_cls
    )
    found = detect_split(candidate.runtime, store, suppression, options.batch_size)
    if options.single_cls:
        for rows in found.values():
            rows[:, 5] = 0
    return found


def _describe(candidate: Candidate, limit: tuple[int, int]) -> dict[str, Any]:
    runtime = candidate.runtime
    return {
        "name": candidate.name,
        "weights": candidate.weights,
        "device": str(runtime.device),
        "precision": runtime.precision,
        "img_size": list(limit[::-1]),
        "params": runtime.metadata.parameters,
        "size_mb": candidate.size_bytes / 1e6,
    }


def _score(found: list[Rows], dataset: Dataset, split_name: str, caps: Caps, options: ValOptions) -> dict[str, Any]:
    split = dataset.splits[split_name]
    if not len(split.boxes):
        return dict.fromkeys(FIGURES) | {"classes": []}
    scores = Scorer(split, len(dataset.names), options.evaluator, caps)(found)
    counts = np.bincount(split.boxes["cls"], minlength=len(dataset.names))
    columns = zip(dataset.names, counts.tolist(), scores.class_ap.tolist(), scores.class_ap50.tolist(), strict=True)
    classes = [
        {"name": name, "boxes": count, "ap": ap, "ap50": ap50} for name, count, ap, ap50 in columns if not np.isnan(ap)
    ]
    return scores.figures | {"classes": classes}


def _save_detections(
    found: list[Rows], dataset: Dataset, split_name: str, candidate_name: str, folder: Path, options: ValOptions
) -> dict[str, str]:
    split, saved = dataset.splits[split_name], {}
    name = re.sub(r"[^\w.-]+", "_", candidate_name).strip("_.")
    if options.save_json or not len(split.boxes):  # with no labels, this file for the evaluation server is the result
        path = folder / f"{name}_predictions.json"
        write_text(path, json.dumps(coco_results(found, split, dataset.category_ids)))
        saved["predictions"] = str(path)
    if options.save_txt:
        is_main = len(options.weights) == 1 and not candidate_name.startswith(("unfused", "+"))
        labels = folder / ("labels" if is_main else f"labels_{name}")
        write_class_list(labels, dataset.names)
        _save_text(found, split, labels, options.save_conf)
        saved["labels"] = str(labels)
    return saved


def _save_text(found: list[Rows], split: Split, folder: Path, with_confidence: bool) -> None:
    for index, name in enumerate(unique_names(list(split.files), reserved=["classes"])):
        write_yolo_text(folder / Path(name).with_suffix(".txt"), found[index], split.size(index), with_confidence)


def _timing_images(store: ImageStore) -> list[Pixels]:
    return [
        read_image(store.split.files[index], 2 * max(store.limit), store.bands)
        for index, _ in store.samples(TIMED_IMAGES)
    ]


def _timed_job(runtime: Runtime, images: list[Pixels], limit: tuple[int, int]) -> Job:
    """Every model gets the whole of `limit`, as a fixed-size export must, so that all do the same work."""

    def job(round_number: int) -> Iterator[str]:
        image = images[round_number % len(images)]
        letterbox = Letterbox.plan((image.shape[1], image.shape[0]), limit, None)
        prepared = runtime.prepare(letterbox.apply(image)[None])
        runtime.synchronize()
        yield "preprocess"
        decoded = runtime.forward(prepared)
        runtime.synchronize()
        yield "network"
        letterbox.to_source(runtime.suppress(decoded, Suppression())[0][:, :4])
        yield "nms"

    return job


def _speeds(timings: dict[str, Timing]) -> dict[str, Any]:
    return {
        "fps": 1000 / timings["network"].median_ms,
        "image_to_boxes_fps": 1000 / timings["total"].median_ms,
        "timings": {phase: asdict(timing) for phase, timing in timings.items()},
    }
