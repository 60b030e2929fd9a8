"""The table that val.py prints: a column for each model, and its change from the first."""

from collections.abc import Callable, Sequence
from typing import Any

from repyolo.utils.metrics import FIGURES, Caps
from repyolo.utils.system.console import table
from repyolo.utils.system.timing import Timing

PHASES = {"preprocess": "pre-processing, ms", "network": "network, ms", "nms": "NMS, ms"}


def _gain(value: float, first: float) -> str:
    return f"{round(value - first, 4) + 0.0:+.4f}"


def _share(value: float, first: float) -> str:
    return f"{value / first - 1:+.1%}"


def _line(
    title: str,
    values: Sequence[Any],
    style: str = ".4f",
    change: Callable[[Any, Any], str] = _gain,
) -> list[str]:
    cells = [title]
    for position, value in enumerate(values):
        cells.append("-" if value is None else format(value, style))
        if position:
            cells.append("" if None in (value, values[0]) else change(value, values[0]))
    return cells


def render(results: dict[str, Any], per_class: bool) -> str:
    models = results["models"]

    def column(key: str) -> list[Any]:
        return [model[key] for model in models]

    has_labels = any(column("classes"))
    lines = [_line("", column("name"), "", lambda *_: "change")]
    if per_class:
        by_name = [{one["name"]: one["ap"] for one in classes} for classes in column("classes")]
        lines += [_line(f"AP {name}", [aps.get(name) for aps in by_name]) for name in by_name[0]]
    caps = Caps(results["max_det"], results["max_scored"])
    titles = FIGURES | {"ar100": f"AR@{caps.scored}"}
    lines += [_line(title, column(key)) for key, title in titles.items() if has_labels]
    lines.append(_line("FPS, network", column("fps"), ".1f", _share))
    lines.append(_line("FPS, image to boxes", column("image_to_boxes_fps"), ".1f", _share))
    for phase, title in PHASES.items():
        timings = [Timing(**timings[phase]) for timings in column("timings")]
        lines.append(_line(title, timings, "", lambda one, first: _share(one.median_ms, first.median_ms)))
    lines.append(_line("parameters", column("params"), ",", _share))
    lines.append(_line("size, MB", column("size_mb"), ".2f", _share))

    settings = [f"{m['img_size'][0]}x{m['img_size'][1]} {m['precision']} {m['device']}" for m in models]
    if len(set(settings)) > 1:
        lines.append(_line("run as", settings, "", lambda *_: ""))
    notes = [
        f"{results['images']:,} {results['split']} images; {settings[0] + ', ' if len(set(settings)) == 1 else ''}"
        f"{results['threads']} threads. Times are at batch 1: median ± half the interquartile range of "
        f"{models[0]['timings']['network']['rounds']} rounds."
    ]
    if caps != Caps():
        notes.append(f"These figures are for {caps}. COCO's are for 300 and 100.")
    if not has_labels:
        notes.append("These images have no labels. For COCO's evaluation server, zip and upload:")
        notes += [f"  {path}" for path in column("predictions")]
    return "\n".join(["", table(lines), "", *notes])
