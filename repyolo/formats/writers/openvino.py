"""OpenVINO's IR, converted from ONNX."""

import io
from pathlib import Path
from typing import Any

from onnx import ModelProto

from repyolo.formats.metadata import KEY
from repyolo.formats.runtimes.openvino import CORE, openvino
from repyolo.formats.writers.base import Export, Writer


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
    model.set_rt_info(export.metadata.to_json(), KEY)
    openvino.save_model(model, path / "model.xml", compress_to_fp16=export.options.fp16)


WRITER = Writer(write, frozenset({"batch_size", "dynamic", "dynamic_batch", "fp16", "int8", "uint8", "bgr"}))
