"""The command line, made from the option classes. It imports nothing heavy until a job starts."""

import argparse
import atexit
import gc
import sys
import types
from collections.abc import Sequence
from dataclasses import Field, fields
from typing import Any, NoReturn, get_args, get_origin

from repyolo.api import JOBS, start
from repyolo.options import Options, flag_name
from repyolo.utils.system.errors import UserError, suggest


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def _add_flag(parser: argparse.ArgumentParser, declared: "Field[Any]") -> None:
    rules, kind = declared.metadata, declared.type
    kind = get_args(kind)[0] if isinstance(kind, types.UnionType) else kind
    settings: dict[str, Any]
    if kind is bool:
        settings = {"action": argparse.BooleanOptionalAction if declared.default else "store_true"}
    elif get_origin(kind) is list:
        settings = {"type": get_args(kind)[0], "nargs": "+"}
    else:
        settings = {"type": kind} | ({"nargs": "?", "const": rules["bare"]} if "bare" in rules else {})
    if kind is not bool:
        settings["metavar"] = "|".join(rules["choices"]) if "choices" in rules else declared.name.split("_")[-1].upper()
    shows_default = (
        kind is not bool and isinstance(declared.default, str | int | float) and declared.default not in ("", 0, -1)
    )
    help = rules["help"].replace("%", "%%") + (f" (default: {declared.default})" if shows_default else "")
    parser.add_argument(flag_name(declared.name), *rules["aliases"], help=help, default=argparse.SUPPRESS, **settings)


def parse(kind: type[Options], arguments: Sequence[str], program: str | None = None) -> Options:
    parser = _Parser(prog=program, description=kind.__doc__)
    for declared in fields(kind):
        _add_flag(parser, declared)
    refused = {flag.replace("_", "-"): reason for flag, reason in kind.REFUSED.items()}
    spelled = []
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if flag.startswith("--"):
            if reason := refused.get(flag.replace("_", "-")):
                raise UserError(f"{flag} is not supported: {reason}.")
            flag = flag.replace("_", "-")  # YOLOv7 and torch's launcher spell some flags with underscores
        spelled.append(flag + equals + value)

    given, unknown = parser.parse_known_args(spelled)
    if unknown and unknown[0].startswith("-"):
        hint = suggest(unknown[0], [flag_name(declared.name) for declared in fields(kind)])
        raise UserError(f"unknown flag {unknown[0]}. {hint}")
    if unknown:
        raise UserError(f"'{unknown[0]}' belongs to no flag, or follows one that takes a single value. See --help.")
    return kind(**vars(given))


def run(job: str, arguments: Sequence[str] | None = None, program: str | None = None) -> None:
    """Run a job as a command: a user's mistake is a short message and exit status 2."""
    atexit.register(gc.freeze)  # or Python spends half a second searching torch's objects for cycles as it exits
    try:
        start(job, parse(JOBS[job].options, sys.argv[1:] if arguments is None else arguments, program))
    except UserError as error:
        print(f"{error.label}{error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    parser = argparse.ArgumentParser(prog="repyolo", description="`repyolo JOB --help` lists a job's flags.")
    parser.add_argument("job", choices=JOBS)
    job = parser.parse_args(sys.argv[1:2]).job
    run(job, sys.argv[2:], f"repyolo {job}")
