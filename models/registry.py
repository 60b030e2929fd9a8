"""Users' own blocks. A checkpoint holds their names and never their code, so it loads only once they are here."""

import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from repyolo.utils.system.errors import UserError

Block = TypeVar("Block", bound=Callable[..., Any])

BLOCKS: dict[str, Callable[..., Any]] = {}
HOW_TO_ADD = "For a module of your own, put @repyolo.block above its class, and name its file with --blocks (blocks=)."


def block(kind: Block) -> Block:
    """Make an `nn.Module` class a module that cfgs can name. It is built as `kind(input_channels, *args)`."""
    BLOCKS[kind.__name__] = kind
    return kind


def import_blocks(files: Iterable[str | Path]) -> None:
    """Run each Python file that the user named, once, so that it registers its blocks."""
    for path in (Path(file).expanduser().absolute() for file in files):
        if not path.is_file():
            raise UserError(f"--blocks {path}: no such file.")
        name = f"repyolo_blocks_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]}"
        specification = importlib.util.spec_from_file_location(name, path)
        if specification is None or specification.loader is None:
            raise UserError(f"--blocks {path}: expected a Python file.")
        if name in sys.modules:
            continue
        sys.modules[name] = module = importlib.util.module_from_spec(specification)
        sys.path.append(str(path.parent))  # for its own imports
        try:
            specification.loader.exec_module(module)
        except Exception as error:  # it is the user's code
            del sys.modules[name]
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
            raise UserError(f"{path}{f':{lines[-1]}' if lines else ''}: {type(error).__name__}: {error}") from error
        finally:
            sys.path.remove(str(path.parent))
