"""An environment's tasks: drawn by a generator or listed in files, and always within one split.

A split that the user gives wins. Otherwise the hash of a task's content decides.
"""

import functools
import itertools
import logging
import os
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Generic, Protocol, TypeVar

import numpy as np
from pydantic import BeforeValidator

from ragenv.errors import UsageError
from ragenv.splits import Split, split_of

logger = logging.getLogger(__name__)

_SPLITS = ("train", "val", "test")
_MAX_DRAWS = 20_000


class Named(Protocol):
    @property
    def id(self) -> str:
        """The task's `ragenv.splits.task_id`."""
        ...


T = TypeVar("T", bound=Named)
T_co = TypeVar("T_co", covariant=True)


def _as_text(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_Names = str | tuple[str, ...]
Files = Annotated[str | dict[Split, _Names | None], BeforeValidator(_as_text)]
"""One file for all splits, or one or several for each. Null holds a split out of the training file."""


class Source(Protocol[T_co]):
    count: int | None
    """How many tasks there are; None if they are generated."""

    def pick(self, seed: int | None, index: object, rng: np.random.Generator) -> T_co:
        """The task for `reset(seed=seed, options={"index": index})`, which has seeded `rng`."""
        ...


class Generated(Generic[T]):
    """The first task of the split among those that `candidates` yields for a seeded generator."""

    count: int | None = None

    def __init__(
        self, candidates: Callable[[random.Random], Iterable[T]], split: Split | None, remedy: str
    ) -> None:
        self._candidates, self._split, self._remedy = candidates, split or "train", remedy

    def pick(self, seed: int | None, index: object, rng: np.random.Generator) -> T:
        if index is not None:
            raise UsageError("The index option needs tasks from a file; generated ones go by seed.")
        return self.draw(rng.bit_generator.random_raw())

    @functools.lru_cache(maxsize=4096)  # noqa: B019 - The members of a group all ask for one task.
    def draw(self, seed: int) -> T:
        for task in itertools.islice(self._candidates(random.Random(seed)), _MAX_DRAWS):
            if split_of(task.id) == self._split:
                return task
        raise UsageError(f"Found no {self._split} task {self._remedy}")


class Listed(Generic[T]):
    """An index follows the file's order. Consecutive seeds meet every task once, shuffled."""

    def __init__(self, tasks: Sequence[T]) -> None:
        self.tasks = tasks
        self.count: int | None = len(tasks)
        self._shuffled = sorted(tasks, key=lambda task: task.id)

    def pick(self, seed: int | None, index: object, rng: np.random.Generator) -> T:
        count = len(self.tasks)
        if index is None:
            return self._shuffled[int(rng.integers(count)) if seed is None else seed % count]
        return self.tasks[checked_index(index, count)]


def checked_index(index: object, count: int) -> int:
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

    def tasks(names: _Names) -> _Same[T]:
        parts = (names,) if isinstance(names, str) else names
        return _Same(_joined(tuple(_Same(read(name)) for name in parts)))

    if isinstance(files, str):
        return _part(files, tasks(files), frozenset([split] if split else _SPLITS))
    split = split or "train"
    own = {"val": files.get("val", files.get("test")), "test": files.get("test", files.get("val"))}
    train = files.get("train")
    if name := own.get(split):
        if train:
            _report_overlap(str(train), tasks(train), str(name), tasks(name))
        return _part(str(name), tasks(name), frozenset(_SPLITS))
    if train is None:
        raise UsageError(f"There is no file for the {split} split.")
    taken = [split, *(other for other in own if own[other] and split == "train")]
    return _part(str(train), tasks(train), frozenset(taken))


class _Same(Generic[T]):
    """A list as a cache key, by identity: a group's environments share one reading of a file."""

    def __init__(self, tasks: Sequence[T]) -> None:
        self.tasks = tasks

    def __hash__(self) -> int:
        return id(self.tasks)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.tasks is self.tasks


@functools.lru_cache(maxsize=16)
def _joined(parts: tuple[_Same[T], ...]) -> Sequence[T]:
    return [task for part in parts for task in part.tasks]


@functools.lru_cache(maxsize=16)
def _part(name: str, read: _Same[T], splits: frozenset[str]) -> Listed[T]:
    tasks = [task for task in read.tasks if split_of(task.id) in splits]
    if not tasks:
        split = "train" if "train" in splits else min(splits)
        raise UsageError(
            f"None of the {len(read.tasks)} tasks in {name} falls in the {split} split. Add tasks, "
            "or give each split its own file: {train: FILE, val: FILE}."
        )
    return Listed(tasks)


@functools.lru_cache(maxsize=16)
def _report_overlap(train_name: str, train: _Same[T], name: str, held_out: _Same[T]) -> None:
    seen = {task.id for task in train.tasks}
    if shared := sum(task.id in seen for task in held_out.tasks):
        total = len(held_out.tasks)
        logger.warning("%d of the %d tasks in %s are also in %s.", shared, total, name, train_name)
