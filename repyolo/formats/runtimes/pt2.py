"""torch.export's archive."""

import json
import re
import zipfile
from pathlib import Path

import torch

from repyolo.formats.metadata import FILE_INSIDE, Metadata
from repyolo.formats.runtimes.pytorch import ModuleRuntime
from repyolo.utils.system.errors import UserError
from repyolo.utils.system.machine import select_device

_PLAIN_ENTRY = re.compile(
    r".*\.json|.*/(weight|tensor)_\d+|.*/(archive_format|archive_version|byteorder|version|serialization_id)"
)


def _refuse_pickles(path: Path) -> None:
    """`torch.export.load` unpickles without restriction whatever is not raw tensor data."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            pickled = entry.file_size and not _PLAIN_ENTRY.fullmatch(entry.filename)
            if entry.filename.endswith("_config.json"):
                payloads = json.loads(archive.read(entry))["config"].values()
                pickled = any(
                    one["use_pickle"] or not _PLAIN_ENTRY.fullmatch("/" + one["path_name"]) for one in payloads
                )
            if pickled:
                raise UserError(
                    f"{path}: refused: {entry.filename} is pickled. Export it again, with torch 2.9 or later."
                )


class Pt2Runtime(ModuleRuntime):
    def __init__(self, path: Path, device: str, precision: str) -> None:
        _refuse_pickles(path)
        from torch.export.passes import move_to_device_pass

        files, self.device = {FILE_INSIDE: ""}, str(select_device(device))
        program = torch.export.load(path, extra_files=files)
        self.metadata = Metadata.from_json(files[FILE_INSIDE], path)
        self.module = move_to_device_pass(program, self.device).module()


RUNTIME = Pt2Runtime
