"""TorchScript, for libtorch and older tools. PyTorch deprecates it in favour of pt2."""

import io
import zipfile
from pathlib import Path

from repyolo.formats.jit import jit_function
from repyolo.formats.metadata import FILE_INSIDE
from repyolo.formats.writers.base import Export, Writer


def write(export: Export, path: Path) -> None:
    saved = io.BytesIO()
    traced = jit_function("trace")(export.network, export.example, check_trace=False)
    jit_function("save")(traced, saved, {FILE_INSIDE: export.metadata.to_json()})
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as kept:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):  # source locations, with this computer's paths
                kept.writestr(name, source.read(name))


WRITER = Writer(write, frozenset({"batch_size", "dynamic", "dynamic_batch", "uint8", "bgr"}))
