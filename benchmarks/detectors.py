"""Each contestant from decoded images to boxes, as its users run it. `harness.in_process` calls these."""

import importlib
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.trainers import STARTED, yolov7_script

Detect = Callable[[list[Any]], object]


def _repyolo(path: str, weights: str, size: int, batch: int, device: str, image: Any) -> Detect:
    import repyolo

    if path != "pytorch":
        shape = [
            round(side * size / max(image.shape[:2])) for side in image.shape[:2]
        ]  # export rounds it to the stride
        flags: dict[str, Any] = {} if path.startswith("ncnn") else {"uint8": True, "bgr": True}
        flags |= {"img_size": shape if path.endswith("-rect") else size, "format": path.removesuffix("-rect")}
        weights = str(repyolo.export(weights=shutil.copy(weights, "model.pt"), **flags)[0])
    predictor = repyolo.Predictor(weights, img_size=size if path == "pytorch" else None, device=device, bgr=True)
    return lambda images: predictor(images if batch > 1 else images[0])


def _yolov7(path: str, weights: str, size: int, batch: int, device: str, image: Any) -> Detect:
    import numpy as np
    import torch

    yolov7_script("")
    general, datasets, experimental = map(
        importlib.import_module, ["utils.general", "utils.datasets", "models.experimental"]
    )
    target = torch.device("cpu" if device == "cpu" else f"cuda:{device}")
    dtype = torch.float32 if device == "cpu" else torch.float16
    model = experimental.attempt_load(weights, map_location=target)
    stride = int(model.stride.max())
    if path == "onnx":
        model = importlib.import_module("onnxruntime").InferenceSession(
            yolov7_onnx(weights, size, "--end2end", "--max-wh", size, "--batch-size", batch)
        )
    elif path == "traced":
        model = importlib.import_module("utils.torch_utils").TracedModel(model, target, size).to(dtype)
    else:
        model = model.to(dtype)

    @torch.no_grad()
    def detect(images: list[Any]) -> object:
        boxed = np.stack([datasets.letterbox(one, size, stride=stride, auto=path != "onnx")[0] for one in images])
        pixels = (
            torch.from_numpy(np.ascontiguousarray(boxed[..., ::-1].transpose(0, 3, 1, 2))).to(target).to(dtype) / 255
        )
        if path == "onnx":  # NMS is in the graph
            return model.run(None, {"images": pixels.float().cpu().numpy()})
        found = general.non_max_suppression(model(pixels)[0], 0.25, 0.45)
        return [general.scale_coords(pixels.shape[2:], rows[:, :4], image.shape).cpu() for rows in found]

    return detect


def yolov7_onnx(weights: str, size: int, *flags: object) -> str:
    """Exported as its README does for ONNX Runtime, with the exporter that it was written for."""
    import functools

    import torch

    vars(torch.onnx)["export"] = functools.partial(torch.onnx.export, dynamo=False)
    copy = shutil.copy(weights, Path("model.pt").absolute())
    yolov7_script("export.py", "--weights", copy, "--grid", "--img-size", size, size, *flags)
    return str(Path("model.onnx").absolute())


def _ultralytics(path: str, weights: str, size: int, batch: int, device: str, image: Any) -> Detect:
    import torch

    threads, ultralytics = torch.get_num_threads(), importlib.import_module("ultralytics")
    model = ultralytics.YOLO(shutil.copy(weights, "model.pt"))
    if path != "pytorch":
        model = ultralytics.YOLO(model.export(format=path, imgsz=size, batch=batch), task="detect")

    def detect(images: list[Any]) -> object:
        torch.set_num_threads(threads)  # it would leave one core idle
        return model.predict(images, imgsz=size, device=device, verbose=False)

    return detect


def milliseconds_per_image(who: str, files: list[str], batch: int, seconds: float, **job: Any) -> float:
    import cv2

    from repyolo.utils.system.timing import time_in_turns

    images = [cv2.imread(file) for file in files]
    detect = {"repyolo": _repyolo, "yolov7": _yolov7, "ultralytics": _ultralytics}[who](
        batch=batch, image=images[0], **job
    )

    def one_round(number: int) -> Iterator[str]:
        detect([images[(number + offset) % len(images)] for offset in range(batch)])
        yield "detect"

    return time_in_turns([one_round], seconds)[0]["detect"].median_ms / batch


def validation_seconds(who: str, flags: list[str]) -> float:
    """From before torch is imported."""
    if who == "yolov7":
        yolov7_script("test.py", *flags, "--no-trace")
    else:
        importlib.import_module("repyolo.cli").run("val", flags)
    return time.perf_counter() - STARTED


def fused_copy(weights: str) -> str:
    """val.py scores an unfused checkpoint twice, as it is and fused."""
    return str(
        importlib.import_module("repyolo").export(weights=shutil.copy(weights, "model.pt"), format="pt")[0].absolute()
    )
