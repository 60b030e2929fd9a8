"""torch.export's archive."""

import json
import re
import zipfile
from pathlib import Path

import torch

from repyolo.formats.runtimes.base import Metadata
from repyolo.formats.writers.base import Export, Format, ModuleRuntime
from repyolo.utils.system.errors import UserError
from repyolo.utils.system.machine import select_device

METADATA_FILE = "repyolo.json"
_PLAIN_ENTRY = re.compile(
    r".*\.json|.*/(weight|tensor)_\d+|.*/(archive_format|archive_version|byteorder|version|serialization_id)"
)


def write(export: Export, path: Path) -> None:
    if torch.__version__ < "2.9":
        raise UserError(f"--format pt2 needs torch 2.9 or later: {torch.__version__} would pickle the weights.")
    program = export.program
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # with this computer's paths
    inputs, program.example_inputs = program.example_inputs, None  # they would be pickled
    try:
        torch.export.save(program, path, extra_files={METADATA_FILE: export.metadata.to_json()})
    finally:
        program.example_inputs = inputs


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

        files, self.device = {METADATA_FILE: ""}, select_device(device)
        program = torch.export.load(path, extra_files=files)
        self.metadata = Metadata.from_json(files[METADATA_FILE], path)
        self.module = move_to_device_pass(program, self.device).module()


FORMAT = Format(write, Pt2Runtime, frozenset({"batch_size", "dynamic", "dynamic_batch", "uint8", "bgr"}))
