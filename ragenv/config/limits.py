"""Bounds on a settings file, so that a few lines cannot grow until they hang the loader."""

import itertools
import re
from collections.abc import Mapping

import yaml

from ragenv.errors import UsageError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 10_000
MAX_FILES = 256

_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.-]+)")


def check_yaml(text: str) -> None:
    """Reads only events, so that nothing is built. An alias counts for all that it stands for."""
    anchors: dict[str | None, tuple[int, int]] = {}  # values, depth
    open_: list[tuple[str | None, int]] = []  # anchor, values before it
    deepest, values = [0], 0
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_.append((event.anchor, values))
            deepest.append(len(open_))
            anchors[event.anchor] = (MAX_VALUES, 0)  # Within itself, it has no end.
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth = open_.pop(), deepest.pop()
            anchors[anchor] = (values - before, depth - len(open_))
            deepest[-1] = max(deepest[-1], depth)
        elif isinstance(event, yaml.AliasEvent):
            size, depth = anchors.get(event.anchor, (1, 0))
            values, deepest[-1] = values + size, max(deepest[-1], len(open_) + depth)
        else:
            values += isinstance(event, yaml.ScalarEvent)
        if deepest[-1] > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if values > MAX_VALUES:
            raise ValueError(f"with its aliases written out, it has over {MAX_VALUES:,} values")


def check_references(flat: Mapping[str, object]) -> None:
    """`flat` has dotted keys. Each `${key}` counts for all the references behind it."""
    below: dict[str, list[str]] = {}
    for key in flat:
        for prefix in _prefixes(key):
            below.setdefault(prefix, []).append(key)
    targets: dict[str, list[str]] = {}
    for key, value in flat.items():
        for text in value if isinstance(value, list) else [value]:
            for dots, name in _REFERENCE.findall(str(text)):
                name = ".".join([*key.split(".")[: -len(dots)], name]) if dots else name
                # A name may also reach into a list, which is one key here.
                found = below.get(name) or [
                    each for each in _prefixes(name) if each in flat and each != key
                ]
                targets.setdefault(key, []).extend(found)
    counts = dict.fromkeys(targets, 1)
    for _ in range(MAX_DEPTH):
        before = counts
        counts = {key: 1 + sum(before.get(each, 1) for each in targets[key]) for key in targets}
        if counts == before:
            return
        if counts[worst := max(counts, key=counts.__getitem__)] > MAX_VALUES:
            raise UsageError(f"{worst}: its references expand to over {MAX_VALUES:,} values.")
    key = next(key for key in counts if counts[key] != before[key])
    raise UsageError(f"{key}: its references form a cycle, or a chain of over {MAX_DEPTH}.")


def _prefixes(key: str) -> list[str]:
    return list(itertools.accumulate(key.split("."), "{}.{}".format))
