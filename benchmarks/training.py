"""Training beside YOLOv7 and ultralytics: images per second, or AP against wall-clock time."""

import argparse
import csv
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import repyolo
from benchmarks.harness import ROOT, base_parser, in_process, scratch_copy
from repyolo.utils.datasets import load_dataset
from repyolo.utils.metrics import Scorer
from repyolo.utils.plots import chart
from repyolo.utils.system.console import table
from repyolo.utils.system.files import write_json

Curve = list[dict[str, float]]  # seconds and ap


def throughput(given: argparse.Namespace) -> None:
    steps = given.steps or (8 if given.device == "cpu" else 100)
    lengths = {"train": (steps + 5) * given.batch_size, "val": 8}
    rows = [["model", "px", "repyolo images/s", "data and loss", "peer", "its images/s", "ratio"]]
    for model in given.models:
        who, location = ("yolov7", given.yolov7) if model.startswith("yolov7") else ("ultralytics", given.ultralytics)
        peer_model = model if who == "yolov7" else "yolo26n"
        for size in given.img_size:
            data = scratch_copy(given.data, given.output, lengths)  # afresh: peers cannot read each other's caches
            job = {"data": data, "size": size, "batch": given.batch_size, "device": given.device, "steps": steps}
            ours = in_process("trainers:throughput", None, given.output / "repyolo", who="repyolo", model=model, **job)
            rate = ours["images_per_second"]
            rows.append(
                [
                    model,
                    size,
                    f"{rate:.1f}",
                    f"{ours['data_and_loss']:.1%}" if "data_and_loss" in ours else "-",
                    "-",
                    "-",
                    "-",
                ]
            )
            if location:
                theirs = in_process(
                    "trainers:throughput", location, given.output / who, who=who, model=peer_model, **job
                )
                rows[-1][4:] = [
                    f"{who} {peer_model}",
                    f"{theirs['images_per_second']:.1f}",
                    f"{rate / theirs['images_per_second']:.2f}",
                ]
    print(table(rows))


def _our_curve(given: argparse.Namespace, epochs: int) -> Curve:
    """With default settings. Start-up and the pictures at the end count towards every point."""
    flags = [
        "--data",
        given.data,
        "--img-size",
        given.img_size[0],
        "--epochs",
        epochs,
        "--device",
        given.device,
        "--seed",
        given.seed,
    ]
    flags += ["--project", given.output, "--name", "repyolo", "--exist-ok"]
    started = time.perf_counter()
    subprocess.run([sys.executable, ROOT / "train.py", *map(str, flags)], check=True)
    with (given.output / "repyolo" / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    overhead = time.perf_counter() - started - float(rows[-1]["seconds"])
    return [{"seconds": float(row["seconds"]) + overhead, "ap": float(row["ap"])} for row in rows if row["ap"]]


def _peer_curve(given: argparse.Namespace, who: str, model: str, location: Path) -> Curve:
    data, size = scratch_copy(given.data, given.output), given.img_size[0]
    job = {"data": data, "epochs": given.peer_epochs, "size": size, "batch": given.batch_size, "device": given.device}
    images = data.parent / "images" / "val"
    dataset = load_dataset(given.data, ["val"])
    scorer = Scorer(dataset.splits["val"], len(dataset.names))

    def ap(snapshot: dict[str, Any]) -> float:
        if "detections" in snapshot:
            return scorer([np.array(rows, np.float32).reshape(-1, 6) for rows in snapshot["detections"]]).ap
        options = {
            "data": given.data,
            "img_size": size,
            "device": given.device,
            "project": given.output,
            "exist_ok": True,
        }
        return float(repyolo.validate(weights=snapshot["weights"], **options)["models"][0]["ap"])

    kept = in_process("trainers:snapshots", location, given.output / who, who=who, model=model, images=images, **job)
    return [{"seconds": snapshot["seconds"], "ap": ap(snapshot)} for snapshot in kept]


def accuracy(given: argparse.Namespace) -> None:
    """Curves add up in the output folder, so a peer's long run need not be repeated."""
    path = given.output / "curves.json"
    curves: dict[str, Curve] = json.loads(path.read_text()) if path.exists() else {}
    for who, model, location in (
        ("ultralytics", "yolo26n", given.ultralytics),
        ("yolov7", "yolov7-tiny", given.yolov7),
    ):
        if location:
            curves[f"{model} ({who}), {given.peer_epochs} epochs"] = _peer_curve(given, who, model, location)
            write_json(path, curves)
    for epochs in given.epochs:
        curves[f"repyolo-n, {epochs} epochs, seed {given.seed}"] = _our_curve(given, epochs)
        write_json(path, curves)

    with chart(given.output / "curves.png", 8, 5) as figure:
        axes = figure.subplots()
        for name, curve in curves.items():
            axes.plot([point["seconds"] for point in curve], [point["ap"] for point in curve], marker=".", label=name)
        axes.set(xlabel="seconds", ylabel="AP", xlim=0, ylim=0)
        axes.legend()
    rows = [
        [name, f"{curve[-1]['seconds']:.0f}", f"{max(point['ap'] for point in curve):.4f}"]
        for name, curve in curves.items()
    ]
    print(table([["run", "seconds", "best AP"], *rows]))


def main() -> None:
    parser = base_parser(__doc__)
    parser.add_argument("what", choices=["throughput", "accuracy"])
    parser.add_argument("--img-size", type=int, nargs="+", default=[320, 640], help="accuracy takes the first")
    parser.add_argument("--batch-size", type=int, default=16, help="in accuracy, the peers' only")
    parser.add_argument("--models", nargs="+", default=["yolov7-tiny", "repyolo-n"], help="for throughput")
    parser.add_argument("--steps", type=int, help="timed for throughput (default: 8 on a CPU, else 100)")
    parser.add_argument("--epochs", type=int, nargs="*", default=[30], help="a run of repyolo for each")
    parser.add_argument("--peer-epochs", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    {"throughput": throughput, "accuracy": accuracy}[given.what](given)


if __name__ == "__main__":
    main()
