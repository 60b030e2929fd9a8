"""TorchScript, for libtorch and older tools. PyTorch deprecates it in favour of pt2."""

import io
import warnings
import zipfile
from pathlib import Path

from torch.jit import _serialization, _trace  # torch 2.16 has taken their functions out of `torch.jit`

from repyolo.formats.runtimes.base import Metadata
from repyolo.formats.writers.base import Export, Format, ModuleRuntime, refuse_gpu

METADATA_FILE = "repyolo.json"


def write(export: Export, path: Path) -> None:
    saved = io.BytesIO()
    traced = _trace.trace(export.network, export.example, check_trace=False)
    _serialization.save(traced, saved, {METADATA_FILE: export.metadata.to_json()})
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as kept:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):  # source locations, with this computer's paths
                kept.writestr(name, source.read(name))


class TorchScriptRuntime(ModuleRuntime):
    def __init__(self, path: Path, device: str, precision: str) -> None:
        refuse_gpu(path, device)  # tracing fixes the device of the decoding grid
        files = {METADATA_FILE: ""}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*torch.jit.load")
            self.module = _serialization.load(path, "cpu", files)
        self.metadata = Metadata.from_json(files[METADATA_FILE], path)


FORMAT = Format(write, TorchScriptRuntime, frozenset({"batch_size", "dynamic", "dynamic_batch", "uint8", "bgr"}))
