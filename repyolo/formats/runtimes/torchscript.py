"""TorchScript."""

import warnings
from pathlib import Path

from repyolo.formats.jit import jit_function
from repyolo.formats.metadata import FILE_INSIDE, Metadata
from repyolo.formats.runtimes.base import refuse_gpu
from repyolo.formats.runtimes.pytorch import ModuleRuntime


class TorchScriptRuntime(ModuleRuntime):
    def __init__(self, path: Path, device: str, precision: str) -> None:
        refuse_gpu(path, device)  # tracing fixes the device of the decoding grid
        files = {FILE_INSIDE: ""}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*torch.jit.load")
            self.module = jit_function("load")(path, "cpu", files)
        self.metadata = Metadata.from_json(files[FILE_INSIDE], path)


RUNTIME = TorchScriptRuntime
