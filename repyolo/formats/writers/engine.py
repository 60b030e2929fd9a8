"""A TensorRT engine, built from ONNX for one GPU. This code has not been run on a GPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from repyolo.formats.runtimes.base import Metadata
from repyolo.formats.writers.base import Array, Export, ExportRuntime, Format
from repyolo.utils.system.errors import UserError, need
from repyolo.utils.system.machine import select_device

tensorrt = need("tensorrt", "engine")
_LOGGER = tensorrt.Logger(tensorrt.Logger.WARNING)

LARGEST_DYNAMIC_BATCH = 32


def _select_gpu(name: str) -> torch.device:
    device = select_device(name)
    if device.type != "cuda":
        raise UserError("TensorRT needs an NVIDIA GPU, and an engine runs only on the kind of GPU that built it.")
    return device


def write(export: Export, path: Path) -> None:
    from repyolo.formats.writers import onnx

    _select_gpu(export.options.device)
    builder = tensorrt.Builder(_LOGGER)
    # Precision comes from the graph's own types. TensorRT 11 knows no other way, and 10 must be told.
    is_old = tensorrt.__version__.startswith("10.")
    network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED) if is_old else 0)
    parser = tensorrt.OnnxParser(network, _LOGGER)
    if not parser.parse(onnx.build(export, export.metadata.precision).SerializeToString()):
        raise RuntimeError("; ".join(str(parser.get_error(index)) for index in range(parser.num_errors)))

    settings = builder.create_builder_config()
    settings.clear_flag(tensorrt.BuilderFlag.TF32)  # a float32 engine must pass a float32 comparison
    if export.metadata.batch_size is None:
        usual = [export.options.batch_size, *export.example.shape[1:]]
        smallest = [
            2 * export.metadata.stride if axis in export.spatial_axes and export.metadata.any_size else size
            for axis, size in enumerate(usual)
        ]
        profile = builder.create_optimization_profile()
        profile.set_shape("images", [1, *smallest[1:]], usual, [max(usual[0], LARGEST_DYNAMIC_BATCH), *usual[1:]])
        settings.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, settings)
    if plan is None:
        raise RuntimeError("TensorRT could not build the engine; see its log above")
    path.mkdir()  # an engine has no room for a description, and trtexec rejects one with anything added
    (path / "model.engine").write_bytes(plan)
    (path / "metadata.json").write_text(export.metadata.to_json())


class EngineRuntime(ExportRuntime):
    def __init__(self, path: Path, device: str, precision: str) -> None:
        self.device = _select_gpu(device)
        self._runtime = tensorrt.Runtime(_LOGGER)
        self._engine = self._runtime.deserialize_cuda_engine((path / "model.engine").read_bytes())
        if self._engine is None:
            raise UserError(f"{path}: damaged, or built for another GPU or TensorRT version. Export it here.")
        self._context, self._stream = self._engine.create_execution_context(), torch.cuda.Stream(self.device)
        self.metadata = Metadata.from_json((path / "metadata.json").read_bytes(), path)
        self.precision = self.metadata.precision
        names = map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))
        self._outputs = [name for name in names if self._engine.get_tensor_mode(name) == tensorrt.TensorIOMode.OUTPUT]

    def images_per_run(self, count: int) -> int:
        return self.metadata.batch_size or min(count, LARGEST_DYNAMIC_BATCH)

    def run(self, batch: Array) -> Sequence[Any]:
        if not self._context.set_input_shape("images", batch.shape):
            raise UserError(f"this engine does not take an input of {batch.shape}. Export it with a larger --img-size.")
        tensors = {"images": torch.from_numpy(batch).to(self.device)}
        for name in self._outputs:
            is_float = self._engine.get_tensor_dtype(name) == tensorrt.float32
            shape = tuple(self._context.get_tensor_shape(name))
            tensors[name] = torch.empty(shape, dtype=torch.float32 if is_float else torch.int32, device=self.device)
        for name, tensor in tensors.items():
            self._context.set_tensor_address(name, tensor.data_ptr())
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        if not self._context.execute_async_v3(self._stream.cuda_stream):
            raise RuntimeError("TensorRT failed to run the engine; see its log above")
        self._stream.synchronize()
        return [tensors[name] for name in self._outputs]


FORMAT = Format(
    write,
    EngineRuntime,
    frozenset(
        {"batch_size", "dynamic", "dynamic_batch", "fp16", "int8", "uint8", "bgr", "opset", "simplify", "device"}
    ),
)
