"""ncnn, converted from TorchScript by pnnx."""

import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from repyolo.formats.runtimes.base import Metadata
from repyolo.formats.writers import torchscript
from repyolo.formats.writers.base import Array, Export, ExportRuntime, Format, refuse_gpu
from repyolo.utils.system.errors import need

ncnn = need("ncnn", "ncnn")


def write(export: Export, path: Path) -> None:
    path.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        torchscript.write(export, Path(scratch, "model.pt"))
        # pnnx's Python wrapper ignores a failure, and then runs the code that it generated.
        settings = [f"inputshape={list(export.example.shape)}".replace(" ", ""), f"fp16={int(export.options.fp16)}"]
        result = subprocess.run(
            [need("pnnx", "ncnn").EXEC_PATH, "model.pt", *settings], cwd=scratch, capture_output=True
        )
        if result.returncode:
            raise RuntimeError(result.stderr.decode(errors="replace"))
        for suffix in ("param", "bin"):
            shutil.move(Path(scratch, f"model.ncnn.{suffix}"), path / f"model.{suffix}")
    (path / "metadata.json").write_text(export.metadata.to_json())


class NcnnRuntime(ExportRuntime):
    def __init__(self, path: Path, device: str, precision: str) -> None:
        refuse_gpu(path, device)
        self.metadata = Metadata.from_json((path / "metadata.json").read_bytes(), path)
        self._net = ncnn.Net()
        settings = self._net.opt
        settings.num_threads, settings.use_vulkan_compute = torch.get_num_threads(), False
        settings.openmp_blocktime = 0  # threads that spin between runs would take the cores from decoding and NMS
        # On ARM these are on by default, and would decode boxes in float16 too.
        settings.use_fp16_packed = settings.use_fp16_storage = settings.use_fp16_arithmetic = False
        if self._net.load_param(str(path / "model.param")) or self._net.load_model(str(path / "model.bin")):
            raise ValueError("ncnn cannot load it")

    def run(self, batch: Array) -> Sequence[Any]:
        with self._net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(batch[0]).clone())
            results = [extractor.extract(name) for name in sorted(self._net.output_names())]
            if any(status for status, _ in results):
                raise RuntimeError("ncnn failed to run the network")
            return [np.array(output)[None] for _, output in results]


FORMAT = Format(write, NcnnRuntime, frozenset({"fp16"}))
