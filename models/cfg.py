"""Reading a model's YAML into a flat cfg: plain data, with macros expanded and every input counted from the start."""

from pathlib import Path
from typing import Any

from repyolo.models.macros import MACROS, Rows
from repyolo.utils.system.errors import UserError, reject_unknown_keys, suggest
from repyolo.utils.system.files import find_shipped
from repyolo.utils.system.yaml_files import read_yaml

Cfg = dict[str, Any]

DEFAULTS = {"nc": 80, "ch": 3, "depth_multiple": 1.0, "width_multiple": 1.0, "activation": "SiLU", "normalize": False}
REQUIRED = ("anchors", "backbone", "head")
MAX_LAYERS = 5000


def read_cfg(name: str | Path) -> Cfg:
    path = find_shipped(name, "cfg/training")
    return flatten(read_yaml(path), path)


def flatten(written: dict[str, Any], origin: object) -> Cfg:
    """Check a cfg as written, ours or YOLOv7's, and join its backbone and head into `layers`."""
    reject_unknown_keys(written, [*DEFAULTS, "repconv", *REQUIRED], origin)
    for key in REQUIRED:
        if not written.get(key):
            raise UserError(f"{origin}: '{key}' is missing.")
    cfg: Cfg = DEFAULTS | written
    for key in ("nc", "depth_multiple", "width_multiple"):
        if not isinstance(cfg[key], int if key == "nc" else int | float) or not cfg[key] > 0:
            raise UserError(f"{origin}: '{key}' must be a positive number, not {cfg[key]!r}.")
    for key in ("activation", "repconv"):
        if not isinstance(cfg.get(key, ""), str):
            raise UserError(f"{origin}: '{key}' must be a name, not {cfg[key]!r}. Leave it out for the default.")
    if not isinstance(cfg["normalize"], bool):
        raise UserError(f"{origin}: 'normalize' must be true or false, not {cfg['normalize']!r}.")
    if cfg.pop("ch") != 3:
        raise UserError(f"{origin}: 'ch' must be 3: images are read as RGB.")
    if not isinstance(cfg["backbone"], list) or not isinstance(cfg["head"], list):
        raise UserError(f"{origin}: 'backbone' and 'head' must be lists of [from, repeats, module, args].")

    flat, labels = Rows(), dict[str, int]()
    for row in cfg.pop("backbone") + cfg.pop("head"):
        number = len(flat.rows)
        try:
            _expand(row, flat, labels)
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise UserError(f"{origin}: layer {number}: {error}") from error
    return cfg | {"layers": flat.rows}


def _expand(row: Any, flat: Rows, labels: dict[str, int]) -> None:
    if not isinstance(row, list) or len(row) not in (4, 5) or not isinstance(row[3], list | dict):
        raise ValueError(f"expected [from, repeats, module, args], got {row!r}.")
    written, repeats, module, args, *label = row
    sources = [_resolve(one, len(flat.rows), labels) for one in (written if isinstance(written, list) else [written])]
    if module not in MACROS:
        flat.rows.append([sources if isinstance(written, list) else sources[0], repeats, module, args])
    elif repeats == 1 and isinstance(args, dict) and args.get("depth", 0) < MAX_LAYERS:
        MACROS[module](flat, *sources, **args)
    else:
        raise ValueError(f"{module} takes 1 for repeats and its arguments by name, such as {{width: 64}}.")
    if len(flat.rows) > MAX_LAYERS:
        raise ValueError(f"more than the limit of {MAX_LAYERS:,} layers.")
    if label:
        labels[label[0]] = len(flat.rows) - 1


def _resolve(source: int | str, number: int, labels: dict[str, int]) -> int:
    if isinstance(source, str):
        if source not in labels:
            raise ValueError(f"no earlier layer is labelled '{source}'. {suggest(source, labels)}")
        return labels[source]
    absolute = number + source if source < 0 else source
    if not isinstance(absolute, int) or not (0 <= absolute < number or (number, absolute) == (0, -1)):
        raise ValueError(f"reads from {source}, which is not an earlier layer.")
    return absolute
