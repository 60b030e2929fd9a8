"""YAML from users: bounded in size and expansion, with errors that give the line."""

from pathlib import Path
from typing import Any

import yaml

from repyolo.utils.system.errors import UserError
from repyolo.utils.system.files import read_text

MAX_BYTES = 2**20
MAX_VALUES = 200_000  # with every alias expanded


def read_yaml(path: Path, as_text: bool = False) -> dict[Any, Any]:
    """Read a mapping. With `as_text` every scalar stays as typed, so that classes may be called `no` or `007`."""
    return parse_yaml(read_text(path, MAX_BYTES), path, as_text)


def parse_yaml(text: str, path: object, as_text: bool = False) -> dict[Any, Any]:
    """`path` is what errors name."""
    try:
        loader = (yaml.BaseLoader if as_text else yaml.SafeLoader)(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path}: expected lines of the form `key: value`.")
        _check_tree(root, path)
        content: dict[Any, Any] = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Put a path with backslashes in single quotes." if "escape" in str(error.problem) else ""
        hint += " The file has no-break spaces; retype them as plain ones." if "\xa0" in text else ""
        raise UserError(f"{path}:{line}: not valid YAML: {error.problem}.{hint}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from error
    except RecursionError as error:
        raise UserError(f"{path}: nested too deeply.") from error
    return content


def _check_tree(root: yaml.Node, path: object) -> None:
    """Refuse runaway aliases, and repeated keys, of which PyYAML would silently keep the last."""
    pending, count = [root], 0
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.ScalarNode):
            continue
        count += len(node.value)
        if count > MAX_VALUES:
            raise UserError(f"{path}: expands to more than the limit of {MAX_VALUES:,} values.")
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
            continue
        seen = set()
        for key, value in node.value:
            pending += [key, value]
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise UserError(f"{path}:{key.start_mark.line + 1}: '{key.value}' is given twice. Keep one.")
                seen.add(key.value)
