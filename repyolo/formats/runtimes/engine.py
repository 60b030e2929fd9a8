"""A TensorRT engine. This code has not been run on a GPU."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from repyolo.formats.metadata import FILE_BESIDE, Metadata
from repyolo.formats.runtimes.pytorch import ExportOnTorchDevice
from repyolo.utils.system.errors import UserError, need
from repyolo.utils.system.machine import select_device

tensorrt = need("tensorrt", "engine")
LOGGER = tensorrt.Logger(tensorrt.Logger.WARNING)

LARGEST_DYNAMIC_BATCH = 32


def select_gpu(name: str) -> torch.device:
    device = select_device(name)
    if device.type != "cuda":
        raise UserError("TensorRT needs an NVIDIA GPU, and an engine runs only on the kind of GPU that built it.")
    torch.cuda.set_device(device)  # TensorRT builds for, and loads onto, the current one
    return device


class EngineRuntime(ExportOnTorchDevice):
    def __init__(self, path: Path, device: str, precision: str) -> None:
        self.device = str(select_gpu(device))
        self._runtime = tensorrt.Runtime(LOGGER)
        self._engine = self._runtime.deserialize_cuda_engine((path / "model.engine").read_bytes())
        if self._engine is None:
            raise UserError(f"{path}: damaged, or built for another GPU or TensorRT version. Export it here.")
        self._context, self._stream = self._engine.create_execution_context(), torch.cuda.Stream(self.device)
        self.metadata = Metadata.from_json((path / FILE_BESIDE).read_bytes(), path)
        self.precision = self.metadata.precision
        self._running = threading.Lock()  # a context has one set of addresses
        names = map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))
        self._outputs = [name for name in names if self._engine.get_tensor_mode(name) == tensorrt.TensorIOMode.OUTPUT]

    def images_per_run(self, count: int) -> int:
        return self.metadata.batch_size or min(count, LARGEST_DYNAMIC_BATCH)

    def run(self, batch: torch.Tensor) -> Sequence[Any]:
        with self._running, torch.cuda.device(self.device):
            return self._execute(batch)

    def _execute(self, batch: torch.Tensor) -> Sequence[Any]:
        if not self._context.set_input_shape("images", tuple(batch.shape)):
            raise UserError(
                f"this engine does not take an input of {tuple(batch.shape)}. Export it with a larger --img-size."
            )
        tensors = {"images": batch}
        for name in self._outputs:
            is_float = self._engine.get_tensor_dtype(name) == tensorrt.float32
            shape = tuple(self._context.get_tensor_shape(name))
            tensors[name] = torch.empty(shape, dtype=torch.float32 if is_float else torch.int32, device=self.device)
        for name, tensor in tensors.items():
            self._context.set_tensor_address(name, tensor.data_ptr())
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        if not self._context.execute_async_v3(self._stream.cuda_stream):
            raise RuntimeError("TensorRT failed to run the engine; see its log above")
        torch.cuda.current_stream(self.device).wait_stream(self._stream)
        return [tensors[name] for name in self._outputs]


RUNTIME = EngineRuntime
