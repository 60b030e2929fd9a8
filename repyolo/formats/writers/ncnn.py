"""ncnn, converted from TorchScript by pnnx."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from repyolo.formats.metadata import FILE_BESIDE
from repyolo.formats.writers import torchscript
from repyolo.formats.writers.base import Export, Writer
from repyolo.utils.system.errors import need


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
    (path / FILE_BESIDE).write_text(export.metadata.to_json())


WRITER = Writer(write, frozenset({"fp16"}))
