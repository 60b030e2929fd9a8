"""torch.export's archive."""

from pathlib import Path

import torch

from repyolo.formats.metadata import FILE_INSIDE
from repyolo.formats.writers.base import Export, Writer
from repyolo.utils.system.errors import UserError


def write(export: Export, path: Path) -> None:
    if torch.__version__ < "2.9":
        raise UserError(f"--format pt2 needs torch 2.9 or later: {torch.__version__} would pickle the weights.")
    program = export.program
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # with this computer's paths
    inputs, program.example_inputs = program.example_inputs, None  # they would be pickled
    try:
        torch.export.save(program, path, extra_files={FILE_INSIDE: export.metadata.to_json()})
    finally:
        program.example_inputs = inputs


WRITER = Writer(write, frozenset({"batch_size", "dynamic", "dynamic_batch", "uint8", "bgr"}))
