"""Every feature through the script, the installed command and the API, on generated inputs both small and large."""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import psutil

from benchmarks.harness import ROOT, in_process
from repyolo.api import JOBS, start
from repyolo.cli import parse
from repyolo.utils.system.console import table
from repyolo.utils.system.files import write_text

# Training images, their width and height, classes, and objects in each. A quarter as many images validate.
DATASETS = {
    "usual": (128, (640, 480), 1, 8),
    "tenfold": (1280, (640, 480), 1, 8),
    "classes": (128, (640, 480), 1000, 8),
    "crowded": (128, (640, 480), 1, 1000),
    "4k": (128, (3840, 2160), 1, 8),
}
VIDEOS = {"short": 200, "long": 2000}
WEIGHTS = dict.fromkeys(DATASETS, "usual.pt") | {"classes": "classes.pt"}
CASES = [
    *(f"train --data {name} --check-data" for name in ("usual", "tenfold", "crowded")),
    *(f"train --data {name} --img-size 320 --epochs 1" for name in DATASETS),
    *(f"train --data usual --weights usual.pt --epochs 1 {flag}" for flag in ("--prune 0.3", "--qat")),
    *(f"val --data {name} --weights {weights}" for name, weights in WEIGHTS.items()),
    *(f"export --weights {name}.pt" for name in ("usual", "classes")),
    "export --weights usual.pt --format openvino --int8 --data usual --max-drop 0.05",
    "detect --weights usual.pt --source usual/images/val/0.jpg",
    *(f"detect --weights {weights} --source {name}/images/val" for name, weights in WEIGHTS.items()),
    "detect --weights usual.pt --source 4k/images/val/0.jpg --tile",
    *(f"detect --weights usual.pt --source {name}.mp4 --save-json" for name in VIDEOS),
]


def _scene(random: np.random.Generator, size: tuple[int, int], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Bright discs on a dark, uneven ground, and their boxes as YOLO's fractions."""
    pixels = cv2.resize(random.integers(0, 110, (24, 32, 3), np.uint8), size)
    radii = random.uniform(0.1, 0.3, (count, 1)) * size[1] / count**0.5
    centres = random.uniform(radii, size - radii)
    for (x, y), (radius,) in zip(centres.astype(int).tolist(), radii.astype(int).tolist(), strict=True):
        cv2.circle(pixels, (x, y), radius, random.integers(130, 256, 3).tolist(), -1)
    return pixels, np.hstack([centres / size, 2 * radii / size])


def generate(root: Path) -> None:
    random = np.random.default_rng(0)
    for name, (images, size, classes, objects) in DATASETS.items():
        write_text(root / name / "data.yaml", f"train: images/train\nval: images/val\nnc: {classes}\n")
        for split, count in (("train", images), ("val", images // 4)):
            (root / name / "images" / split).mkdir(parents=True)
            for number in range(count):
                pixels, boxes = _scene(random, size, objects)
                cv2.imwrite(str(root / name / "images" / split / f"{number}.jpg"), pixels)
                rows = "".join(f"{random.integers(classes)} {x} {y} {w} {h}\n" for x, y, w, h in boxes.round(6))
                write_text(root / name / "labels" / split / f"{number}.txt", rows)
    for name, frames in VIDEOS.items():
        writer = cv2.VideoWriter(str(root / f"{name}.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 30, (640, 480))
        pixels, _ = _scene(random, (640, 480), 8)
        for number in range(frames):
            writer.write(np.roll(pixels, number, 1))
        writer.release()
    for name, epochs in (("usual", 6), ("classes", 1)):
        _time_command(
            [sys.executable, str(ROOT / "train.py")], f"--data {name} --img 320 --epochs {epochs} --name {name}", root
        )
        shutil.copy(root / "runs" / "train" / name / "weights" / "best.pt", root / f"{name}.pt")


def _time_command(program: list[str], flags: str, folder: Path) -> tuple[float, int]:
    """Seconds, and the most memory seen."""
    started, peak = time.perf_counter(), 0
    with (folder / "output.log").open("w") as output:
        process = psutil.Popen([*program, *shlex.split(flags)], cwd=folder, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{flags} failed:\n{(folder / 'output.log').read_text()}")
    return time.perf_counter() - started, peak


def api_seconds(cases: list[str]) -> list[float]:
    """All in one process, as a notebook would, so only the first call pays for an import."""
    seconds = []
    for job, *flags in map(shlex.split, cases):
        started = time.perf_counter()
        start(job, parse(JOBS[job].options, flags))
        seconds.append(time.perf_counter() - started)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression that chooses the cases")
    parser.add_argument("--interfaces", nargs="+", default=["script", "command", "api"])
    parser.add_argument("--inputs", type=Path, help="a folder in which to keep the generated inputs for the next run")
    given = parser.parse_args()
    cases = [case for case in CASES if re.search(given.only, case)]
    command = shutil.which("repyolo", path=Path(sys.executable).parent) or "repyolo"
    with tempfile.TemporaryDirectory() as scratch:
        root = (given.inputs or Path(scratch)).absolute()
        if not (root / "classes.pt").exists():
            generate(root)
        api = (
            dict(zip(cases, in_process("features:api_seconds", None, root, cases=cases), strict=True))
            if "api" in given.interfaces
            else {}
        )
        rows = [["", "script, s", "command, s", "API, s", "peak MB"]]
        for case in ["train --help", *cases]:
            job, flags = case.split(" ", 1)
            programs = {"script": [sys.executable, str(ROOT / f"{job}.py")], "command": [command, job]}
            runs = {name: _time_command(programs[name], flags, root) for name in programs if name in given.interfaces}
            seconds = [*(runs.get(name, [None])[0] for name in programs), api.get(case)]
            peak = max((memory for _, memory in runs.values()), default=0)
            rows.append([case, *("-" if one is None else f"{one:.1f}" for one in seconds), f"{peak / 1e6:.0f}"])
    print(table(rows))


if __name__ == "__main__":
    main()
