"""val.py: COCO AP and speed of one or more models, side by side, and why each is wrong where it is."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

from repyolo.evaluation import speed, tables
from repyolo.evaluation.assessment import Assessment
from repyolo.evaluation.candidates import Candidate, open_candidates
from repyolo.evaluation.scoring import detect_split, in_order
from repyolo.inference.result_files import write_class_list, write_yolo_text
from repyolo.options import ValOptions
from repyolo.utils.datasets import Dataset, load_dataset
from repyolo.utils.datasets.image_store import ImageStore
from repyolo.utils.datasets.names import match_classes
from repyolo.utils.intervals import FEWEST_IMAGES, Resampling
from repyolo.utils.metrics import FIGURES, Caps, Scorer, coco_results
from repyolo.utils.nms import Rows, Suppression
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError
from repyolo.utils.system.files import atomic_path, unique_names, write_json, write_text
from repyolo.utils.system.machine import thread_count
from repyolo.utils.system.runs import make_run_folder, set_aside
from repyolo.utils.system.yaml_files import read_yaml

RESULTS = (
    "results.*", "classes.csv", "report.html", "comparison.png", "*_predictions.json", "detections_*.zip",
    "labels", "labels_*", "precision_recall.png", "f1.png", "confusion_matrix.png", "val_*.jpg",
)  # fmt: skip


class Scored(NamedTuple):
    dataset: Dataset  # in the model's class numbers
    assessment: Assessment
    store: ImageStore


def run(options: ValOptions) -> dict[str, Any]:
    if options.task == "speed":  # as YOLOv7: the val split at detect.py's thresholds, unless others are given
        thresholds: dict[str, Any] = {"conf_thres": Suppression.conf_thres, "iou_thres": Suppression.iou_thres}
        options = ValOptions(**thresholds | replace(options, task="val").changed())
    candidates = open_candidates(options)
    dataset = load_dataset(options.data, [options.task], _held_out(candidates, options.data)) if options.data else None
    views = [_view_for(candidate, dataset, options) for candidate in candidates] if dataset else []
    folder = make_run_folder(options.project, options.name, options.exist_ok)
    set_aside(
        folder, RESULTS, {os.path.dirname(file) for file in dataset.splits[options.task].files} if dataset else ()
    )

    scored = _score(candidates, views, options)
    stores = [scored[position].store if scored else None for position in range(len(candidates))]
    images = [speed.sample_images(*one) for one in zip(candidates, stores, strict=True)]
    speeds = speed.measure(candidates, images, options.time_batch)
    rows = [_describe(candidate) | own for candidate, own in zip(candidates, speeds, strict=True)]
    for row, one in zip(rows, scored, strict=False):
        row |= _figures(one) | _save_detections(one, row["name"], folder, options)
    has_labels = bool(scored and len(scored[0].assessment.split.boxes))
    if has_labels:
        _add_intervals(rows, [one.assessment for one in scored])

    results = _summary(scored, options) | {"threads": thread_count(), "models": rows}
    if has_labels and options.plots:
        from repyolo.evaluation.report import write_report

        results |= write_report(results, [one.assessment for one in scored], folder)
    write_json(folder / "results.json", results)
    tables.write_files(results, folder)
    log.info(tables.for_console(results, per_class=options.verbose))
    log.info(f"Results are in {folder}" + ("; open report.html there" if "errors" in results else ""))
    return results


def _held_out(candidates: list[Candidate], data: str) -> list[str] | None:
    """None asks for the automatic split: for a model that keeps no record, but whose run names this dataset."""
    for one in candidates:
        settings = Path(one.weights).absolute().parent.with_name("options.yaml")
        if not one.runtime.metadata.held_out and settings.is_file():
            with suppress(UserError, OSError):
                if os.path.samefile(str(read_yaml(settings).get("data")), data):
                    return None
    return [one.runtime.metadata.held_out for one in candidates]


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


def _score(
    candidates: list[Candidate], views: list[tuple[Dataset, list[int] | None]], options: ValOptions
) -> list[Scored]:
    inputs = [(one.limit, one.runtime.metadata.bands) for one in candidates]
    is_raised = options.conf_thres > ValOptions.conf_thres
    confidence = options.conf_thres if options.report_conf is None and is_raised else options.report_conf
    scored, stores, scorers = [], dict[object, ImageStore](), dict[object, Scorer]()
    for candidate, (view, classes), key in zip(candidates, views, inputs, strict=False):
        split = view.splits[options.task]
        if key not in stores:
            stores[key] = ImageStore(split, key[0], None if inputs.count(key) > 1 else False, key[1])
        caps = Caps.of(split, options.max_det)
        found, split = in_order(_detect(candidate, stores[key], classes, caps, options), split)
        if (same := (*view.names, len(split))) not in scorers:
            scorers[same] = Scorer(split, len(view.names), options.evaluator, caps)
        scored.append(
            Scored(view, Assessment(found, scorers[same], view.names, confidence, 10 if views[1:] else 1), stores[key])
        )
    return scored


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


def _summary(scored: list[Scored], options: ValOptions) -> dict[str, Any]:
    if not scored:
        return {"data": None, "split": None, "images": 0}
    scorer = scored[0].assessment.scorer
    caps = {"max_det": scorer.caps.detections, "max_scored": scorer.caps.scored}
    return {"data": options.data, "split": options.task, "images": len(scorer.split), **caps}


def _describe(candidate: Candidate) -> dict[str, Any]:
    runtime = candidate.runtime
    return {
        "name": candidate.name,
        "weights": candidate.weights,
        "device": runtime.device,
        "precision": runtime.precision,
        "img_size": list(candidate.limit[::-1]),
        "params": runtime.metadata.parameters,
        "gflops": candidate.gflops,
        "layers": candidate.layers,
        "size_mb": candidate.size_bytes / 1e6,
        "classes": [],
    } | dict.fromkeys([*FIGURES, "p", "r", "f1", "confidence"])


def _figures(scored: Scored) -> dict[str, Any]:
    assessment = scored.assessment
    if not len(assessment.split.boxes):
        return {}
    has_threshold = assessment.given_confidence is not None or assessment.best_confidence
    more = {"confidence": assessment.confidence if has_threshold else None}
    return assessment.scores.figures | assessment.mean_rates | more | {"classes": assessment.by_class()}


def _add_intervals(rows: list[dict[str, Any]], assessments: list[Assessment]) -> None:
    split = assessments[0].split
    if len(rows) < 2 or len(split) < FEWEST_IMAGES or not assessments[0].matches.object_counts.any():
        return
    resampling = Resampling(len(split), len(split.boxes))
    first, *others = (resampling.aps(assessment.matches) for assessment in assessments)
    for row, own in zip(rows[1:], others, strict=True):
        for key, levels in (("ap", slice(None)), ("ap50", slice(0, 1)), ("ap75", slice(5, 6))):
            interval = resampling.interval(first[levels].mean(0), own[levels].mean(0), row[key] - rows[0][key])
            row["intervals"][key] = list(interval)


def _submission(predictions: Path, name: str) -> Path:
    """COCO's evaluation server takes a zip that holds one file, with a name of this form."""
    stem = f"detections_test-dev2017_{re.sub('[^A-Za-z0-9]', '', name) or 'repyolo'}_results"
    (name,) = unique_names([f"{stem}.zip"], [one.stem.casefold() for one in predictions.parent.iterdir()])
    with atomic_path(predictions.with_name(name)) as scratch, ZipFile(scratch, "w", ZIP_DEFLATED) as archive:
        archive.write(predictions, f"{stem}.json")
    return predictions.with_name(name)


def _save_detections(scored: Scored, candidate_name: str, folder: Path, options: ValOptions) -> dict[str, str]:
    split, found, saved = scored.assessment.split, scored.assessment.found, {}
    name = re.sub(r"[^\w.-]+", "_", candidate_name).strip("_.")
    if options.save_json or not len(split.boxes):  # with no labels, this file for the evaluation server is the result
        path = folder / f"{name}_predictions.json"
        write_text(path, json.dumps(coco_results(found, split, scored.dataset.category_ids)))
        saved["predictions"] = str(path)
        if not len(split.boxes):
            saved["submission"] = str(_submission(path, name))
    if options.save_txt:
        is_main = len(options.weights) == 1 and not candidate_name.startswith(("unfused", "+"))
        labels = folder / ("labels" if is_main else f"labels_{name}")
        write_class_list(labels, scored.dataset.names)
        for index, file in enumerate(unique_names(list(split.files), reserved=["classes"])):
            write_yolo_text(labels / Path(file).with_suffix(".txt"), found[index], split.size(index), options.save_conf)
        saved["labels"] = str(labels)
    return saved
