"""What each graph rewrite and Winograd's convolution gain on this CPU: one model with and without, in turns."""

import argparse
import copy
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from benchmarks.networks import Network, milliseconds, ours
from repyolo.formats.agreement import probe_images
from repyolo.formats.runtimes.pytorch import TorchRuntime
from repyolo.formats.writers import get_writer
from repyolo.formats.writers.base import Export
from repyolo.models import cpu_kernels
from repyolo.models.cfg import read_cfg
from repyolo.models.detector import Detector
from repyolo.models.fusion import FOLDS, Rewrites
from repyolo.options import EXPORT_NAMES, ExportOptions
from repyolo.utils.system.console import quietly, table

REWRITTEN = {"pool-cascade": "yolov7-tiny", "conv-before-upsample": "yolov7-tiny", "strided-reorg": "yolov7-w6"}
RUNTIMES = ("pytorch", "onnx", "openvino")
TRAINING_BATCH = 4


def folded(cfg: str) -> Detector:
    model = Detector(read_cfg(cfg)).eval()
    for stage in FOLDS:
        stage.apply(model)
    return model


def network(model: Detector, runtime: str, size: int, folder: Path) -> Network:
    canvases = probe_images(size, size, 1)
    if runtime == "pytorch":
        running = TorchRuntime(copy.deepcopy(model), torch.device("cpu"))
        return partial(running.forward, running.prepare(canvases))
    path = Path(tempfile.mkdtemp(dir=folder), f"model{EXPORT_NAMES[runtime]}")
    with quietly():
        get_writer(runtime).write(Export(model, ExportOptions(weights="model.pt"), (size, size)), path)
    return ours(path, canvases)


def training_step(cfg: str, size: int) -> Network:
    model = Detector(read_cfg(cfg)).place(torch.device("cpu"))
    cpu_kernels.speed_up_training(model)
    images = torch.rand(TRAINING_BATCH, size, size, 3).permute(0, 3, 1, 2)
    return lambda: torch.stack([level.sum() for level in model(images)]).sum().backward()


def gain(without: Network, with_it: Network) -> str:
    before, after = milliseconds([without, with_it])
    return f"{before:.1f} to {after:.1f} ms, {before / after - 1:+.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--img-size", type=int, default=640, help="training steps are timed at half of it")
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES, default=RUNTIMES)
    given = parser.parse_args()
    rows, size = [["", "model", "in", "gain"]], given.img_size
    with tempfile.TemporaryDirectory() as scratch:
        for name, cfg in REWRITTEN.items():
            models = [folded(cfg), folded(cfg)]
            Rewrites((name,)).apply(models[1])
            for runtime in given.runtimes:
                rows.append([name, cfg, runtime, gain(*(network(one, runtime, size, Path(scratch)) for one in models))])
        for cfg in ("repyolo-n", "yolov7-tiny"):
            for use, make in {
                "pytorch": partial(network, folded(cfg), "pytorch", size, Path(scratch)),
                "training": partial(training_step, cfg, size // 2),
            }.items():
                with mock.patch.object(cpu_kernels, "WINOGRAD_LEAST_CHANNELS", float("inf")):
                    direct = make()
                rows.append(["Winograd", cfg, use, gain(direct, make())])
    print(table(rows))


if __name__ == "__main__":
    main()
