"""OpenVINO's IR, converted from ONNX."""

import io
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from onnx import ModelProto

from repyolo.formats.runtimes.base import Metadata
from repyolo.formats.writers.base import Array, Export, ExportRuntime, Format, refuse_gpu
from repyolo.utils.system.errors import need

openvino = need("openvino", "openvino")

# One for the life of the process. The CPU plugin installs a signal stack, and when the last Core goes it frees that
# stack but leaves it installed, so that the next signal, even Ctrl-C, is a segmentation fault.
CORE = openvino.Core()

METADATA_KEY = "repyolo"
PRECISIONS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


def from_onnx(source: ModelProto) -> Any:
    return CORE.read_model(io.BytesIO(source.SerializeToString()))


def write(export: Export, path: Path) -> None:
    from repyolo.formats.writers import onnx

    source = onnx.build(export, "float32")
    if export.calibration:
        from repyolo.formats.writers.openvino_int8 import in_int8

        model = in_int8(source, export)
    else:
        model = from_onnx(source)
    model.set_rt_info(export.metadata.to_json(), METADATA_KEY)
    openvino.save_model(model, path / "model.xml", compress_to_fp16=export.options.fp16)


class OpenVinoRuntime(ExportRuntime):
    """One image runs on all cores. Several run side by side, each on its own, which gets more done."""

    def __init__(self, path: Path, device: str, precision: str) -> None:
        refuse_gpu(path, device)
        model = CORE.read_model(path / "model.xml")
        self.metadata = Metadata.from_json(
            model.has_rt_info(METADATA_KEY) and model.get_rt_info(METADATA_KEY).astype(str), path
        )
        settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
        if precision != "auto":
            settings["INFERENCE_PRECISION_HINT"] = PRECISIONS[precision]
        self._compiled = cache(lambda hint: CORE.compile_model(model, "CPU", settings | {"PERFORMANCE_HINT": hint}))
        self._queue = cache(lambda: openvino.AsyncInferQueue(self._compiled("THROUGHPUT")))
        self._request = self._compiled("LATENCY").create_infer_request()
        chosen = self._compiled("LATENCY").get_property("INFERENCE_PRECISION_HINT").get_type_name()
        self.precision = next((name for name, own in PRECISIONS.items() if own == chosen), chosen)
        self.precision = "int8" if self.metadata.precision == "int8" else self.precision

    def batch_size(self, limit: tuple[int, int]) -> int:
        return (self.metadata.batch_size or 1) * min(2 * torch.get_num_threads(), 32)

    def images_per_run(self, count: int) -> int:
        return self.metadata.batch_size or 1

    def run(self, batch: Array) -> Sequence[Any]:
        return list(self._request.infer([batch], share_inputs=True).to_tuple())

    def run_all(self, batches: list[Array]) -> list[Sequence[Any]]:
        if len(batches) == 1:
            return super().run_all(batches)
        queue, results = self._queue(), dict[int, Sequence[Any]]()
        queue.set_callback(
            lambda request, index: results.update({index: [x.data.copy() for x in request.output_tensors]})
        )
        for index, batch in enumerate(batches):
            queue.start_async([batch], index, share_inputs=True)
        queue.wait_all()
        return [results[index] for index in range(len(batches))]


FORMAT = Format(
    write, OpenVinoRuntime, frozenset({"batch_size", "dynamic", "dynamic_batch", "fp16", "int8", "uint8", "bgr"})
)
