"""This module parses YAML within limits, and reads numbers and text as people mean them."""

import re
from collections.abc import Collection
from typing import Any

import yaml

from model_bridges.errors import UserError

MAX_BYTES = 1 << 20
MAX_NESTING = 16
MAX_VALUES = 100_000
"""Counted with aliases expanded: a few lines of nested aliases can stand for billions of values."""
_TAG = "tag:yaml.org,2002:"


def parse_yaml(text: bytes | str, origin: str, text_keys: Collection[str] = ()) -> Any:
    """The values of the dotted `text_keys` stay text, even `007`."""
    try:
        _check_depth(text, origin)
        if (node := yaml.compose(text, yaml.SafeLoader)) is None:
            return None
        _check_nodes(node, origin, text_keys)
        return yaml.SafeLoader("").construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML in UTF-8 or UTF-16: {str(error).splitlines()[0]}.") from None


def _check_depth(text: bytes | str, origin: str) -> None:
    """Runs on the event stream, since building the nodes recurses."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise _too_deep(origin)


def _check_nodes(root: yaml.Node, origin: str, text_keys: Collection[str]) -> None:
    """An alias is followed each time that it is used."""
    pending, count, deepest = [(root, "", 0)], 1, 0
    while pending:
        node, path, depth = pending.pop()
        deepest = max(deepest, depth)
        if isinstance(node, yaml.ScalarNode):
            _retag(node, path.removesuffix(".") in text_keys)
        elif (count := count + len(node.value)) > MAX_VALUES:
            raise UserError(f"{origin} expands to more than {MAX_VALUES:,} values, the limit for a config.")
        elif isinstance(node, yaml.SequenceNode):
            pending += [(item, "[].", depth + 1) for item in node.value]
        else:
            seen = set()
            for key, value in node.value:
                place = f"{origin} line {key.start_mark.line + 1}"
                if not isinstance(key, yaml.ScalarNode):
                    raise UserError(f"{place} has a list or a section as a key. Put text in braces in quotes.")
                if key.value in seen:
                    raise UserError(f"{place} sets `{key.value}` again; keep one.")
                seen.add(key.value)
                pending.append((value, f"{path}{key.value:.100}."[:100], depth + 1))
    if deepest > MAX_NESTING:
        raise _too_deep(origin)


def _retag(node: yaml.ScalarNode, is_text: bool) -> None:
    if is_text and node.tag in (f"{_TAG}int", f"{_TAG}float", f"{_TAG}timestamp"):
        node.tag = f"{_TAG}str"
    elif node.tag == f"{_TAG}int":
        node.value = re.sub(r"^([-+]?)0[0_]*(?=\d)", r"\1", node.value)  # YAML 1.1 takes 0100 for octal.


def _too_deep(origin: str) -> UserError:
    return UserError(f"{origin} is nested more than {MAX_NESTING} levels deep, the limit for a config.")
