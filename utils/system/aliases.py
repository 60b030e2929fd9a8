"""Letting a clone's `models` and `utils` be imported under those names too, as in other YOLO repositories."""

import importlib
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Alias(Loader):
    """Loading a folder twice would give two `Conv` classes, and `isinstance` would then skip layers silently."""

    def __init__(self, package: str) -> None:
        self.package = package

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.startswith(f"{self.package}.") else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"repyolo.{module.__name__}")


def alias_package(name: str) -> None:
    """Make `name` and everything below it the same modules as `repyolo.name`."""
    sys.modules[name] = importlib.import_module(f"repyolo.{name}")
    sys.meta_path.insert(0, _Alias(name))
