"""An environment's tasks: drawn by a generator or listed in files, and always within one split.

A split that the user gives wins. Otherwise the hash of a task's content decides.
"""

import functools
import itertools
import logging
import os
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Generic, Protocol, TypeVar, get_args

import numpy as np
from pydantic import BeforeValidator

from ragenv.errors import UsageError
from ragenv.splits import Split, split_of

logger = logging.getLogger(__name__)

_ALL_SPLITS = frozenset(get_args(Split))
_MAX_DRAWS = 20_000


class HasId(Protocol):
    @property
    def id(self) -> str:
        """The task's `ragenv.splits.task_id`."""


T = TypeVar("T", bound=HasId)
T_co = TypeVar("T_co", covariant=True)


def paths_as_text(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: paths_as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(paths_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_Names = str | tuple[str, ...]
Files = Annotated[str | dict[Split, _Names | None], BeforeValidator(paths_as_text)]
"""One file for all splits, or one or several for each. Null holds a split out of the training file."""


class Source(Protocol[T_co]):
    count: int | None
    """How many tasks there are; None if they are generated."""

    def pick(self, seed: int | None, index: object, rng: np.random.Generator) -> T_co:
        """The task for `reset(seed=seed, options={"index": index})`, which has seeded `rng`."""


@dataclass(eq=False)
class Generated(Generic[T]):
    """The first task of the split among those that `candidates` yields for a seeded generator."""

    candidates: Callable[[random.Random], Iterable[T]]
    split: Split | None
    remedy: str
    count: int | None = None

    def pick(self, seed: int | None, index: object, rng: np.random.Generator) -> T:
        if index is not None:
            raise UsageError("The index option needs tasks from a file; generated ones go by seed.")
        return self.draw(rng.bit_generator.random_raw())

    @functools.lru_cache(maxsize=4096)  # noqa: B019 - The members of a group all ask for one task.
    def draw(self, seed: int) -> T:
        split = self.split or "train"
        for task in itertools.islice(self.candidates(random.Random(seed)), _MAX_DRAWS):
            if split_of(task.id) == split:
                return task
        raise UsageError(f"Found no {split} task {self.remedy}")


class Listed(Generic[T]):
    """An index follows the file's order. Consecutive seeds meet every task once, shuffled."""

    def __init__(self, tasks: Sequence[T]) -> None:
        self.tasks = tasks
        self.count: int | None = len(tasks)
        self._shuffled = sorted(tasks, key=lambda task: task.id)

    def pick(self, seed: int | None, index: object, rng: np.random.Generator) -> T:
        tasks = self._shuffled if index is None else self.tasks
        return tasks[pick_index(seed, index, rng, len(tasks))]


def pick_index(seed: int | None, index: object, rng: np.random.Generator, count: int) -> int:
    """Which of `count` tasks a reset asks for: by `index`, else by `seed`, else at random."""
    if index is None:
        return int(rng.integers(count)) if seed is None else seed % count
    if not isinstance(index, int | np.integer) or not 0 <= index < count:
        raise UsageError(f"index={index!r}: the tasks are numbered 0 to {count - 1}.")
    return int(index)


def from_files(
    files: str | Mapping[Split, _Names | None],
    split: Split | None,
    read: Callable[[str], Sequence[T]],
) -> Listed[T]:
    """The tasks of `split`; with no split, those of the one file or of the training file.

    A split that is not named takes the other held-out split's file. One that has none is held out
    of the training file by hash. `read` must cache.
    """

    def read_all(names: _Names) -> _ByIdentity[T]:
        parts = (names,) if isinstance(names, str) else names
        return _joined(tuple(_ByIdentity(read(name)) for name in parts))

    if isinstance(files, str):
        return _select(files, read_all(files), frozenset([split]) if split else _ALL_SPLITS)
    split = split or "train"
    train = files.get("train")
    held_out = {
        "val": files.get("val", files.get("test")),
        "test": files.get("test", files.get("val")),
    }
    if names := held_out.get(split):
        if train:
            _report_overlap(str(train), read_all(train), str(names), read_all(names))
        return _select(str(names), read_all(names), _ALL_SPLITS)
    if train is None:
        raise UsageError(f"There is no file for the {split} split.")
    splits: set[str] = {split}
    if split == "train":  # A split that has its own file takes no share of the training file.
        splits |= {other for other in held_out if held_out[other]}
    return _select(str(train), read_all(train), frozenset(splits))


@dataclass(frozen=True)
class _ByIdentity(Generic[T]):
    """Makes a list a cache key, so that a group's environments share one reading of a file."""

    tasks: Sequence[T]

    def __hash__(self) -> int:
        return id(self.tasks)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.tasks is self.tasks


@functools.lru_cache(maxsize=16)
def _joined(parts: tuple[_ByIdentity[T], ...]) -> _ByIdentity[T]:
    return _ByIdentity([task for part in parts for task in part.tasks])


@functools.lru_cache(maxsize=16)
def _select(name: str, file: _ByIdentity[T], splits: frozenset[str]) -> Listed[T]:
    tasks = [task for task in file.tasks if split_of(task.id) in splits]
    if not tasks:
        split = "train" if "train" in splits else min(splits)
        raise UsageError(
            f"None of the {len(file.tasks)} tasks in {name} falls in the {split} split. Add tasks, "
            "or give each split its own file: {train: FILE, val: FILE}."
        )
    return Listed(tasks)


@functools.lru_cache(maxsize=16)
def _report_overlap(
    train_name: str, train: _ByIdentity[T], name: str, held_out: _ByIdentity[T]
) -> None:
    train_ids = {task.id for task in train.tasks}
    if overlap := sum(task.id in train_ids for task in held_out.tasks):
        total = len(held_out.tasks)
        logger.warning("%d of the %d tasks in %s are also in %s.", overlap, total, name, train_name)
