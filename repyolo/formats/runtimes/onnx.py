"""ONNX, run by ONNX Runtime."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from repyolo.formats.metadata import KEY, Metadata
from repyolo.formats.runtimes import onnx_graphs
from repyolo.formats.runtimes.base import Array, ExportRuntime, Runtime
from repyolo.utils.system.errors import UserError
from repyolo.utils.system.machine import gpu_numbers, has_vnni, thread_count


class OnnxRuntime(ExportRuntime):
    def __init__(self, path: Path, device: str, precision: str, keeps_nms: bool = True) -> None:
        self._path = path
        providers: list[Any] = ["CPUExecutionProvider"]
        has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        if gpu_numbers(device) or (not device and has_cuda):
            if not has_cuda:
                raise UserError(
                    f"--device {device}: running {path} on a GPU needs onnxruntime-gpu in place of onnxruntime."
                )
            number = (gpu_numbers(device) or [0])[0]
            self.device = f"cuda:{number}"
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": number}))
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = thread_count(), 3
        # Threads that spin between runs would take the cores from decoding and NMS.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        if not has_vnni():  # INT8 sums would overflow; avoiding that halves the speed
            settings.add_session_config_entry("session.x64quantprecision", "1")
        model = onnx.load(path)
        self.metadata = Metadata.from_json({one.key: one.value for one in model.metadata_props}.get(KEY), path)
        self.precision = self.metadata.precision
        if self.metadata.layout.startswith("nms") and keeps_nms:
            self.built_in_nms = onnx_graphs.built_in_nms(model)
        elif self.metadata.layout.startswith("nms"):
            model, self.metadata = onnx_graphs.without_nms(model), replace(self.metadata, layout="decoded")
        if self.device == "cpu":
            model = onnx_graphs.with_unsigned_activations(model)
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers)

    @cached_property
    def _without_nms(self) -> Runtime:
        return OnnxRuntime(self._path, self.device, self.precision, keeps_nms=False)

    def without_nms(self) -> Runtime:
        return self._without_nms if self.built_in_nms else self

    def run(self, batch: Array) -> Sequence[Any]:
        outputs: list[Array] = self._session.run(None, {"images": batch})
        return outputs


RUNTIME = OnnxRuntime
