"""The command line, made from the option classes. It imports nothing heavy until a job starts."""

import argparse
import atexit
import gc
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import Field, fields
from typing import Any, NoReturn

from repyolo.api import JOBS, start
from repyolo.options import Options, flag_name, value_type
from repyolo.utils.system.errors import UserError, suggest


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def _add_flag(parser: argparse.ArgumentParser, declared: "Field[Any]") -> None:
    rules, (kind, takes_list) = declared.metadata, value_type(declared)
    settings: dict[str, Any]
    if kind is bool:
        settings = {"action": argparse.BooleanOptionalAction if declared.default else "store_true"}
    elif takes_list:
        settings = {"type": kind, "nargs": "+"}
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


class Terminated(KeyboardInterrupt):
    """SIGTERM, which must leave what Ctrl-C leaves."""


@contextmanager
def _owning_process() -> Iterator[None]:
    """The settings that are right for a process that does nothing else, and that a library must leave to its host."""
    from repyolo.utils.system.console import owning_console
    from repyolo.utils.system.machine import keep_freed_memory

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a repeat must not cut the tidying short
        raise Terminated

    keep_freed_memory()
    atexit.register(gc.freeze)  # or Python spends half a second searching torch's objects for cycles as it exits
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        with owning_console():
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def run(job: str, arguments: Sequence[str] | None = None, program: str | None = None) -> None:
    """Run a job as a command: a user's mistake is a short message and exit status 2."""
    try:
        options = parse(JOBS[job].options, sys.argv[1:] if arguments is None else arguments, program)
        with _owning_process():
            start(job, options)
    except UserError as error:
        print(f"{error.label}{error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt as stop:
        sys.exit(128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT))


def main() -> None:
    parser = argparse.ArgumentParser(prog="repyolo", description="`repyolo JOB --help` lists a job's flags.")
    parser.add_argument("job", choices=JOBS)
    job = parser.parse_args(sys.argv[1:2]).job
    run(job, sys.argv[2:], f"repyolo {job}")
