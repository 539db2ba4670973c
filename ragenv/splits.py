"""A task's id is a hash of its content and decides its split, so no seed can leak a task."""

import contextlib
import hashlib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Literal, get_args

Split = Literal["train", "val", "test"]

SPLITS: tuple[Split, ...] = get_args(Split)

TEST_SEEDS = range(1 << 30, 1 << 31)
"""The seeds of the test tasks, in an environment that has no splits of its own."""

SplitVersion = Literal[1, 2]
"""Which rules split the tasks of a file. A stored run keeps those under which it was trained."""

_SPLIT_BY_REMAINDER: dict[int, Split] = {0: "val", 1: "test"}
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2064\ufe0f\ufeff]")

_version: ContextVar[SplitVersion] = ContextVar("split_version", default=2)


def task_id(content: str) -> str:
    """The id of the task with this canonical text. It is the same in every process and version."""
    return hashlib.blake2b(content.encode(), digest_size=8).hexdigest()


def text_id(text: str) -> str:
    """The id of a task that a person wrote. Its Unicode form and its white space do not count."""
    return task_id(" ".join(normal_form(text).split()))


def normal_form(text: str) -> str:
    """One spelling for texts that read alike, whichever editor or system saved them."""
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))


def split_of(task_id: str) -> Split:
    """One tenth of all tasks are for validation and one tenth for testing."""
    return _SPLIT_BY_REMAINDER.get(int(task_id, 16) % 10, "train")


def in_split_of(other: str, task_id: str) -> str:
    """`task_id` with its last decimal digit changed, so that it falls in the split of the id `other`."""
    return f"{int(task_id, 16) // 10 * 10 + int(other, 16) % 10:016x}"


def later_splits(split: Split) -> tuple[Split, ...]:
    """The splits that take a task away from `split` if both list it: test first, then validation."""
    return SPLITS[: SPLITS.index(split) : -1]


def canonical_grid(rows: Sequence[str]) -> str:
    """One text for a grid and all its rotations and mirror images: the least of the eight."""
    columns = list(map("".join, zip(*rows, strict=True)))
    views = ["\n".join(lines) for lines in (rows, rows[::-1], columns, columns[::-1])]
    half_turns = [view[::-1] for view in views]
    return min(views + half_turns)


def split_version() -> SplitVersion:
    return _version.get()


@contextlib.contextmanager
def using_split_version(version: SplitVersion) -> Iterator[None]:
    """Environments that are made in this block split their files by that version's rules."""
    token = _version.set(version)
    try:
        yield
    finally:
        _version.reset(token)
