"""A task's id is a hash of its content and decides its split, so no seed can leak a task."""

import hashlib
from collections.abc import Sequence
from typing import Literal

Split = Literal["train", "val", "test"]

_SPLIT_BY_REMAINDER: dict[int, Split] = {0: "val", 1: "test"}


def task_id(content: str) -> str:
    """The id of the task with this canonical text. It is the same in every process and version."""
    return hashlib.blake2b(content.encode(), digest_size=8).hexdigest()


def split_of(task_id: str) -> Split:
    """One tenth of all tasks are for validation and one tenth for testing."""
    return _SPLIT_BY_REMAINDER.get(int(task_id, 16) % 10, "train")


def canonical_grid(rows: Sequence[str]) -> str:
    """One text for a grid and all its rotations and mirror images: the least of the eight."""
    columns = list(map("".join, zip(*rows, strict=True)))
    views = ["\n".join(lines) for lines in (rows, rows[::-1], columns, columns[::-1])]
    half_turns = [view[::-1] for view in views]
    return min(views + half_turns)
