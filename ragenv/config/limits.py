"""Bounds on a settings file, so that a few lines cannot grow until they hang the loader.

OmegaConf bounds what YAML aliases expand to. It bounds neither nesting nor `${}` references.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping

import yaml

from ragenv.errors import UsageError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 10_000
MAX_FILES = 256
TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"

_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.-]+)")


def check_text(text: str) -> None:
    """Run this first: deep nesting crashes OmegaConf's parser, and a long file is slow to refuse."""
    depth = values = 0
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        if isinstance(event, yaml.NodeEvent):
            values += 1
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        if values > MAX_VALUES:
            raise ValueError(f"it has over {MAX_VALUES:,} values")


def check_depth(value: object, depth: int = 1) -> None:
    """Aliases and dotted keys can nest a loaded value more deeply than its text shows."""
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        for child in value.values() if isinstance(value, dict) else value:
            check_depth(child, depth + 1)


def check_references(flat: Mapping[str, object]) -> None:
    """Refuse `${}` references that form a cycle, a long chain or a huge expansion.

    Each round follows the references one step further, until no key's size grows any more.
    """
    targets = _reference_targets(flat)
    sizes = dict.fromkeys(targets, 1)
    for _ in range(MAX_DEPTH):
        previous = sizes
        sizes = {key: 1 + sum(previous.get(name, 1) for name in targets[key]) for key in targets}
        if sizes == previous:
            return
        largest = max(sizes, key=sizes.__getitem__)
        if sizes[largest] > MAX_VALUES:
            raise UsageError(f"{largest}: its references expand to over {MAX_VALUES:,} values.")
    growing = next(key for key in sizes if sizes[key] != previous[key])
    raise UsageError(f"{growing}: its references form a cycle, or a chain of over {MAX_DEPTH}.")


def _reference_targets(flat: Mapping[str, object]) -> dict[str, list[str]]:
    """`{"a.x": 1, "a.y": 2, "b": "${a}"}` -> `{"b": ["a.x", "a.y"]}`."""
    keys_under = defaultdict(list)
    for key in flat:
        for prefix in _prefixes(key):
            keys_under[prefix].append(key)
    targets = defaultdict(list)
    for key, value in flat.items():
        for text in value if isinstance(value, list) else [value]:
            for dots, name in _REFERENCE.findall(str(text)):
                if dots:  # A relative name: in `a.b`, `${.c}` is `a.c` and `${..c}` is `c`.
                    name = ".".join([*key.split(".")[: -len(dots)], name])
                # `${a.0}` reaches into the list `a`, which is a single key of `flat`.
                lists = [prefix for prefix in _prefixes(name) if prefix in flat and prefix != key]
                targets[key].extend(keys_under.get(name) or lists)
    return targets


def _prefixes(key: str) -> list[str]:
    """`"a.b.c"` -> `["a", "a.b", "a.b.c"]`."""
    return list(itertools.accumulate(key.split("."), "{}.{}".format))
