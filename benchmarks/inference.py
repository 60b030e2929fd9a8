"""Inference beside YOLOv7 and ultralytics: decoded image in and boxes out, or validation as a whole process."""

import argparse
import itertools
from collections import Counter
from collections.abc import Iterator

import torch
from torch.utils.flop_counter import FlopCounterMode

import repyolo
from benchmarks.harness import base_parser, existing, in_process, scratch_copy
from repyolo.utils.datasets import load_dataset
from repyolo.utils.images import Letterbox
from repyolo.utils.system.console import table
from repyolo.utils.system.machine import native_half, select_device, synchronize
from repyolo.utils.system.timing import time_in_turns

PATHS = [
    "repyolo:pytorch",
    "repyolo:onnx",
    "repyolo:openvino",
    "repyolo:openvino-rect",
    "repyolo:ncnn",
    "repyolo:ncnn-rect",
]
PATHS += ["yolov7:pytorch", "yolov7:traced", "yolov7:onnx", "ultralytics:pytorch", "ultralytics:openvino"]


@torch.no_grad()
def peak_gigaflops(device: torch.device) -> float:
    """Of one large direct convolution, in the fastest type that the device has natively."""
    dtype = native_half(device) or torch.float32
    conv = torch.nn.Conv2d(256, 256, 3, padding=1, device=device, dtype=dtype)
    x = torch.rand(2 if device.type == "cpu" else 64, 64, 64, 256, device=device, dtype=dtype).permute(0, 3, 1, 2)

    def job(_: int) -> Iterator[str]:
        conv(x)
        synchronize(device)
        yield "conv"

    return 2 * 9 * 256 * x.numel() / 1e6 / time_in_turns([job], 1)[0]["conv"].median_ms


@torch.no_grad()
def gigaflops(weights: str, source: tuple[int, int], size: int) -> float:
    """The direct arithmetic for the image with the least padding. Winograd's method can exceed the peak by it."""
    model = repyolo.load_model(weights).fuse().to("meta")
    width, height = Letterbox.plan(source, (size, size), model.stride).canvas
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, height, width, device="meta"))
    return float(counter.get_total_flops()) / 1e9


def detection(given: argparse.Namespace) -> None:
    split = load_dataset(given.data, ["val"]).splits["val"]
    ((usual, _),) = Counter(map(split.size, range(len(split)))).most_common(1)
    files = [file for index, file in enumerate(split.files) if split.size(index) == usual][:16]
    peak = peak_gigaflops(select_device(given.device))
    rows: list[list[object]] = [["weights", "px", "batch", "path", "ms/image", "share of peak"]]
    for weights, size, batch, path in itertools.product(given.weights, given.img_size, given.batch_size, given.paths):
        who, _, way = path.partition(":")
        location, own = vars(given).get(who), given.ultralytics_weights if who == "ultralytics" else weights
        if who != "repyolo" and not (location and own):
            continue
        job = {"who": who, "path": way, "weights": own, "size": size, "batch": batch, "device": given.device}
        taken = in_process(
            "detectors:milliseconds_per_image", location, given.output / who, files=files, seconds=given.seconds, **job
        )
        share = "-" if who == "ultralytics" else f"{1000 * gigaflops(weights, usual, size) / taken / peak:.0%}"
        rows.append([own.name, size, batch, path, f"{taken:.1f}", share])
    print(f"{table(rows)}\nImages are {usual[0]} x {usual[1]}. The peak is {peak:.0f} GFLOP/s.")


def validation(given: argparse.Namespace) -> None:
    data = scratch_copy(given.data, given.output, {"train": 1} | ({"val": given.images} if given.images else {}))
    rows: list[list[object]] = [["weights", "px", "program", "seconds"]]
    for weights, size in itertools.product(given.weights, given.img_size):
        fused = in_process("detectors:fused_copy", None, given.output / "repyolo", weights=weights)
        for who, location, file in (("repyolo", None, fused), ("yolov7", given.yolov7, weights)):
            if who == "repyolo" or location:
                flags = ["--weights", str(file), "--data", str(data), "--img-size", str(size), "--device", given.device]
                seconds = in_process("detectors:validation_seconds", location, given.output / who, who=who, flags=flags)
                rows.append([weights.name, size, who, f"{seconds:.1f}"])
    print(table(rows))


def main() -> None:
    parser = base_parser(__doc__)
    parser.add_argument("what", choices=["detection", "validation"])
    parser.add_argument("--weights", type=existing, nargs="+", required=True, help="YOLOv7's own, to compare with it")
    parser.add_argument("--ultralytics-weights", type=existing)
    parser.add_argument("--img-size", type=int, nargs="+", default=[320, 640, 1280])
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 16], help="for detection")
    parser.add_argument("--paths", nargs="+", default=PATHS, help="for detection; -rect exports have the images' shape")
    parser.add_argument("--seconds", type=float, default=3, help="of timing for each row of detection")
    parser.add_argument("--images", type=int, help="for validation: repeat the split to this many")
    given = parser.parse_args()
    {"detection": detection, "validation": validation}[given.what](given)


if __name__ == "__main__":
    main()
