"""Mistakes that the user can put right."""

import difflib
import importlib
from collections.abc import Collection, Iterable
from types import ModuleType


class UserError(Exception):
    """Bad input. The message names the file, the cause and the cure; the scripts print it without a traceback."""

    exit_status = 2
    label = "error: "


class JobFailed(UserError):
    """The input was accepted, but the result is wrong or incomplete."""

    exit_status = 1


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them all."""
    known = list(known)
    nearest = difflib.get_close_matches(str(word), known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Known: {', '.join(known)}."


def reject_unknown_keys(keys: Iterable[object], known: Collection[str], where: object) -> None:
    complaints = [f"{where}: unknown key '{key}'. {suggest(key, known)}" for key in keys if key not in known]
    if complaints:
        raise UserError("\n".join(complaints))


def first_few(items: Iterable[object], limit: int = 5) -> str:
    texts = [str(item) for item in items]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit:,} more" if len(texts) > limit else "")


def need(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f'{error.name} is not installed. In a clone of repyolo, run: pip install ".[{extra}]"'
        ) from error
