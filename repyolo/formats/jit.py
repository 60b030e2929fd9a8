"""TorchScript's functions, which torch 2.16 has taken out of `torch.jit` but still has."""

import importlib
from typing import Any

import torch

from repyolo.utils.system.errors import UserError

_PRIVATE_HOMES = {"trace": "_trace", "save": "_serialization", "load": "_serialization"}


def jit_function(name: str) -> Any:
    try:
        return getattr(torch.jit, name, None) or getattr(
            importlib.import_module(f"torch.jit.{_PRIVATE_HOMES[name]}"), name
        )
    except (ImportError, AttributeError) as error:
        raise UserError(f"torch {torch.__version__} no longer has TorchScript. Use --format pt2.") from error
