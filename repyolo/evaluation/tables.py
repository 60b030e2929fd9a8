"""val.py's tables, for the console, Markdown, CSV and the report: a column for each model, and its change."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from repyolo.utils.metrics import FIGURES, Caps
from repyolo.utils.system.console import table
from repyolo.utils.system.files import write_text
from repyolo.utils.system.spreadsheets import csv_file

Results = dict[str, Any]
Cells = list[list[str]]

PHASES = {"preprocess": "pre-processing, ms", "network": "network, ms", "nms": "NMS, ms"}
RATES = {"p": "precision", "r": "recall", "f1": "F1"}
CLASS_COLUMNS = {"boxes": "boxes", "p": "P", "r": "R", "ap50": "AP50", "ap": "AP"}


class Line(NamedTuple):
    title: str
    key: str
    style: str = ".4f"
    change: str = "gain"  # or share, or none


def _lines(results: Results) -> list[Line]:
    """Those that some model has a figure for."""
    titles = FIGURES | {"ar100": f"AR@{results.get('max_scored')}"} | RATES
    batches = [key for key in results["models"][0] if key.startswith("fps_batch_")]
    lines = [
        *(Line(title, key) for key, title in titles.items()),
        Line("at confidence", "confidence", ".3g", "none"),
        Line("FPS, network", "fps", ".1f", "share"),
        Line("FPS, image to boxes", "image_to_boxes_fps", ".1f", "share"),
        *(Line(f"FPS, network at batch {key.rpartition('_')[2]}", key, ".1f", "share") for key in batches),
        *(Line(title, phase, ".2f", "share") for phase, title in PHASES.items()),
        Line("GFLOPs", "gflops", ".2f", "share"),
        Line("layers", "layers", ",", "share"),
        Line("parameters", "params", ",", "share"),
        Line("size, MB", "size_mb", ".2f", "share"),
    ]
    has_labels = any(model["classes"] for model in results["models"])
    return [
        line
        for line in lines
        if (has_labels and line.key in FIGURES) or any(_value(m, line) is not None for m in results["models"])
    ]


def _value(model: dict[str, Any], line: Line) -> Any:
    return model["timings"][line.key]["median_ms"] if line.key in PHASES else model[line.key]


def _change(model: dict[str, Any], first: dict[str, Any], line: Line) -> list[float]:
    """The change, followed by its interval if it has one; or nothing."""
    value, base = _value(model, line), _value(first, line)
    if line.change == "none" or value is None or base is None:
        return []
    return [value - base if line.change == "gain" else value / base - 1, *model["intervals"].get(line.key, [])]


def _shown_change(numbers: list[float], line: Line) -> str:
    texts = [f"{round(one, 4) + 0.0:+.4f}" if line.change == "gain" else f"{one:+.1%}" for one in numbers]
    return f"{texts[0]} ({texts[1]} to {texts[2]})" if len(texts) > 1 else "".join(texts)


def _shown(model: dict[str, Any], line: Line) -> str:
    value = _value(model, line)
    spread = f" ±{model['timings'][line.key]['spread_ms'] / 2:.2f}" if line.key in PHASES else ""
    return "-" if value is None else format(value, line.style) + spread


def comparison(results: Results) -> Cells:
    first, *others = models = results["models"]

    def row(title: str, cell: Callable[[Any], str], change: Callable[[Any], str]) -> list[str]:
        return [title, cell(first), *(text for model in others for text in (cell(model), change(model)))]

    cells = [row("", lambda model: model["name"], lambda _: "change (95% interval)")]
    for line in _lines(results):
        cells.append([line.title, _shown(first, line)])
        for model in others:
            cells[-1] += [_shown(model, line), _shown_change(_change(model, first, line), line)]
    if len({_setting(model) for model in models}) > 1:
        cells.append(row("run as", _setting, lambda _: ""))
    return cells


def _setting(model: dict[str, Any]) -> str:
    return f"{model['img_size'][0]}x{model['img_size'][1]} {model['runs_as']}"


def by_class(results: Results) -> Cells:
    """Of the last model, with the first's AP beside it."""
    first, last = results["models"][0], results["models"][-1]
    before = {one["name"]: one["ap"] for one in first["classes"]} if first is not last else {}
    cells = [["class", *CLASS_COLUMNS.values(), *([f"AP of {first['name']}"] if before else [])]]
    for one in last["classes"]:
        cells.append([one["name"], str(one["boxes"]), *(f"{one[key]:.4f}" for key in list(CLASS_COLUMNS)[1:])])
        cells[-1] += [f"{before[one['name']]:.4f}" if one["name"] in before else "-"] if before else []
    return cells


def notes(results: Results) -> list[str]:
    models = results["models"]
    settings = {_setting(model) for model in models}
    scored = f"{results['images']:,} {results['split']} images" if results["data"] else "No --data, so speed only"
    lines = [
        f"{scored}; {f'{settings.pop()}, ' if len(settings) == 1 else ''}{results['threads']} threads. Times are at "
        f"batch 1: the median ± half the interquartile range of {models[0]['timings']['network']['rounds']} rounds."
    ]
    if any(model["classes"] for model in models):
        lines.append("Precision, recall and F1 are means over the classes, at IoU 0.5.")
    if len(models) > 1:
        lines.append(
            "A change whose interval holds 0 may be chance. Intervals do not cover training with another seed."
        )
    if results["data"] and (caps := Caps(results["max_det"], results["max_scored"])) != Caps():
        lines.append(f"These figures are for {caps}. COCO's are for 300 and 100.")
    if results["data"] and not any(model["classes"] for model in models):
        lines.append("These images have no labels. For COCO's evaluation server, upload:")
        lines += [f"  {model['submission']}" for model in models if "submission" in model]
    return lines


def for_console(results: Results, per_class: bool) -> str:
    classes = [f"{table(by_class(results))}\n"] if per_class and results["models"][-1]["classes"] else []
    return "\n".join(["", *classes, table(comparison(results)), "", *notes(results)])


def write_files(results: Results, folder: Path) -> None:
    models, lines = results["models"], _lines(results)
    parts = [_markdown(comparison(results)), *map(_plain, notes(results))]
    with csv_file(folder / "results.csv") as write:
        write(["model", "figure", "value", "change", "change_low", "change_high"])
        for model in models:
            for line in lines:
                change = [] if model is models[0] else _change(model, models[0], line)
                write([model["name"], line.title, _value(model, line), *change, *[None] * (3 - len(change))])
    if models[-1]["classes"]:
        parts.append(_markdown(by_class(results)))
        with csv_file(folder / "classes.csv") as write:
            write(["model", "class", *CLASS_COLUMNS])
            for model in models:
                for one in model["classes"]:
                    write([model["name"], one["name"], *(one[key] for key in CLASS_COLUMNS)])
    write_text(folder / "results.md", "\n\n".join(parts) + "\n")


def _plain(text: str) -> str:
    """A name must not become a link, a tag, emphasis or another column."""
    return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", " ".join(text.split()))


def _markdown(cells: Sequence[Sequence[str]]) -> str:
    rows = [[_plain(cell) for cell in row] for row in cells]
    rows.insert(1, ["---", *["---:"] * (len(rows[0]) - 1)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
