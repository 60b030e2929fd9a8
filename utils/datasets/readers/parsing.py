"""JSON and XML files, within limits, and with errors that give the line."""

import codecs
import os
import re
from pathlib import Path
from typing import TypeVar
from xml.etree import ElementTree

import msgspec

from repyolo.utils.system.errors import UserError

MAX_ANNOTATION_BYTES = 8 * 2**30  # of a file that labels many images

Content = TypeVar("Content")


def _read(path: str | Path, max_bytes: int) -> bytes:
    if os.path.getsize(path) > max_bytes:
        raise UserError(f"{path}: larger than the limit of {max_bytes // 2**20:,} MB for such a file.")
    with open(path, "rb") as file:
        return file.read().removeprefix(codecs.BOM_UTF8)


def read_json(path: str | Path, kind: type[Content], title: str, max_bytes: int = MAX_ANNOTATION_BYTES) -> Content:
    content = _read(path, max_bytes)
    try:
        return msgspec.json.decode(content, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: not {title}'s format: {error}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        _refuse_other_encodings(content, path)
        position = re.search(r"\(byte (\d+)\)", str(error))
        offset = int(position[1]) if position else len(content)
        line = content.count(b"\n", 0, offset) + 1
        near = content[max(offset - 20, 0) : offset + 10].decode(errors="replace")
        raise UserError(f"{path}:{line}: not valid JSON near {near!r}: {error}.") from error


def read_xml(path: str | Path, max_bytes: int = MAX_ANNOTATION_BYTES) -> tuple[ElementTree.Element | None, bytes]:
    """The root, or None for an empty file; and the text, since ElementTree keeps no line numbers."""
    content = _read(path, max_bytes)
    if not content.strip():
        return None, content
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise UserError(f"{path}: it declares entities, which no labelling tool does.")
    try:
        return ElementTree.fromstring(content.lstrip()), content
    except ElementTree.ParseError as error:
        _refuse_other_encodings(content, path)
        raise UserError(f"{path}: not valid XML: {error}.") from error
    except (ValueError, LookupError) as error:
        raise UserError(
            f"{path}: its encoding cannot be read. Save it as UTF-8, and name that encoding in its first line."
        ) from error


def _refuse_other_encodings(content: bytes, path: str | Path) -> None:
    try:
        content.decode()
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: its encoding is not UTF-8. Save it as UTF-8.") from error


def number(text: str | None, title: str) -> float:
    try:
        return float(text or "")
    except ValueError:
        shown = (text or "").strip()[:40]
        raise ValueError(f"{title} must be a number with a decimal point, if any, not '{shown}'") from None
