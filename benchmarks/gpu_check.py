"""Run the GPU tests and benchmarks on generated data, downloading nothing, and write one report for a bug report."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.harness import ROOT
from repyolo.shapes import make_shapes
from repyolo.utils.system.files import write_text

SECONDS_IN_ALL = 450
LAST_LINES = 120  # of each part's output


def parts(device: str, data: Path, scratch: Path, size: int) -> dict[str, list[object]]:
    """Each part's arguments for Python. The tests come last: they take longest."""
    job = ["--data", data, "--device", device, "--project", scratch, "--no-plots"]
    best = scratch / "exp" / "weights" / "best.pt"
    return {
        "Training": ["train.py", *job, "--img-size", size, "--epochs", 4, "--batch-size", 16],
        "Fusion, float32": ["val.py", *job, "--weights", best, "--time-batch", 16],
        "Fusion, float16": ["val.py", *job, "--weights", best, "--time-batch", 16, "--precision", "float16"],
        "Tests": ["-m", "pytest", "-q", "--tb=short", "-m", "gpu", "tests/devices"],
    }


def run(arguments: list[object], seconds: float) -> tuple[str, str]:
    """The verdict and the output."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        try:
            command = [sys.executable, *map(str, arguments)]
            status = subprocess.call(command, cwd=ROOT, stdout=output, stderr=output, timeout=max(seconds, 0))
            verdict = "FAILED" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = "RAN OUT OF TIME"
        output.seek(0)
        return verdict, "".join(output.readlines()[-LAST_LINES:])


def environment() -> str:
    cards = [torch.cuda.get_device_properties(number) for number in range(torch.cuda.device_count())]
    lines = [f"Python {sys.version.split()[0]} on {sys.platform}, torch {torch.__version__}, CUDA {torch.version.cuda}"]
    lines += [f"{card.name}, {card.total_memory / 1e9:.0f} GB, capability {card.major}.{card.minor}" for card in cards]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="0")
    parser.add_argument("--img-size", type=int, default=640)
    parser.add_argument("--images", type=int, default=512)
    parser.add_argument("--output", type=Path, default=Path("runs", "gpu-check.txt"))
    given = parser.parse_args()
    if given.device != "cpu" and not torch.cuda.is_available():
        sys.exit(f"torch sees no CUDA device, so there is nothing to check.\n{environment()}")

    deadline, sections, verdicts = time.monotonic() + SECONDS_IN_ALL, [environment()], []
    with tempfile.TemporaryDirectory() as scratch:
        data = make_shapes(Path(scratch, "shapes"), given.images, given.images // 8)
        for title, arguments in parts(given.device, data, Path(scratch), given.img_size).items():
            started = time.monotonic()
            verdict, output = run(arguments, deadline - started)
            verdicts.append(verdict)
            print(heading := f"{title}: {verdict}, {time.monotonic() - started:.0f} s")
            sections.append(f"== {heading}\n{output.replace(str(Path.home()), '~')}")
            write_text(given.output, "\n\n".join(sections))
    print(f"The report is {given.output}")
    sys.exit(set(verdicts) != {"passed"})


if __name__ == "__main__":
    main()
