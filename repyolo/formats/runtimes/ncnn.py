"""ncnn."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from repyolo.formats.metadata import FILE_BESIDE, Metadata
from repyolo.formats.runtimes.base import Array, ExportRuntime, refuse_gpu
from repyolo.utils.system.errors import need
from repyolo.utils.system.machine import thread_count

ncnn = need("ncnn", "ncnn")


class NcnnRuntime(ExportRuntime):
    def __init__(self, path: Path, device: str, precision: str) -> None:
        refuse_gpu(path, device)
        self.metadata = Metadata.from_json((path / FILE_BESIDE).read_bytes(), path)
        self._net = ncnn.Net()
        settings = self._net.opt
        settings.num_threads, settings.use_vulkan_compute = thread_count(), False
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


RUNTIME = NcnnRuntime
