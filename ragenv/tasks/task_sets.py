"""An environment's tasks: drawn by a generator or listed in files, and always within one split.

A split that the user gives wins. Otherwise the hash of a task's content decides. A task that two files
share belongs to the test split before the validation split, and to either before training.
"""

import functools
import itertools
import logging
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from pydantic import BeforeValidator

from ragenv.errors import UsageError
from ragenv.splits import SPLITS, Split, later_splits, split_of, split_version, task_id

logger = logging.getLogger(__name__)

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
"""One file for all splits, or one or several for each. The training file supplies any other split."""


class TaskSet(Protocol[T_co]):
    count: int | None
    """How many tasks there are; None if they are generated."""

    def pick(self, seed: int | None, index: object, rng: np.random.Generator) -> T_co:
        """The task for `reset(seed=seed, options={"index": index})`, which has seeded `rng`."""


@dataclass(eq=False)
class Generated(Generic[T]):
    """Tasks without end. A seed gives the first of its `candidates` that falls in the split."""

    candidates: Callable[[random.Random], Iterable[T]]
    split: Split | None
    """None means the training split."""
    remedy: str
    """How the error "Found no val task ..." ends."""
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


class SeededTask(NamedTuple):
    """A task that another library makes from a seed."""

    id: str
    seed: int


def from_seeds(
    content: Callable[[int], str], split: Split | None, remedy: str
) -> Generated[SeededTask]:
    """Another library's tasks. `content(seed)` is the text that tells one task from another."""

    def candidates(rng: random.Random) -> Iterator[SeededTask]:
        while True:
            seed = rng.getrandbits(32)
            yield SeededTask(task_id(content(seed)), seed)

    return Generated(candidates, split, remedy)


class Listed(Generic[T]):
    """A fixed list of tasks. An index follows its order. Consecutive seeds give each once, shuffled."""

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

    `read` must return the same object for a file that has not changed.
    """
    version = split_version()
    named: dict[Split, _Names | None] = {"train": files} if isinstance(files, str) else dict(files)
    if version == 1 or not named.get("train"):  # One held-out file then serves both splits.
        named.setdefault("test", named.get("val"))
        named.setdefault("val", named["test"])
    contents = tuple(
        _Content(each, names, tuple(map(read, (names,) if isinstance(names, str) else names)))
        for each, names in named.items()
        if names
    )
    return _listed(contents, split if isinstance(files, str) else split or "train", version)


@dataclass(frozen=True, eq=False)
class _Content(Generic[T]):
    """The tasks in one split's files. It is a cache key, so that environments share one reading."""

    split: Split
    names: _Names
    files: tuple[Sequence[T], ...]

    def __hash__(self) -> int:
        return hash((self.split, self.names, *map(id, self.files)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Content) and hash(other) == hash(self)


@functools.lru_cache(maxsize=32)
def _listed(contents: tuple[_Content[T], ...], split: Split | None, version: int) -> Listed[T]:
    names = {each.split: each.names for each in contents}
    given = {each.split: [task for file in each.files for task in file] for each in contents}
    if split is None:
        return Listed(given["train"])
    file = split if split in given else "train"
    if file not in given:
        raise UsageError(f"There is no file for the {split} split.")
    tasks = given[file]
    for other in later_splits(file) if version > 1 else ():
        is_one_set = file == "val" and names[file] == names.get(other)  # As the user asked.
        if other in given and not is_one_set:
            ids = {task.id for task in given[other]}
            before, tasks = len(tasks), [task for task in tasks if task.id not in ids]
            if file == split and len(tasks) < before:
                _report_shared(before - len(tasks), not tasks, names[file], names[other], split)
    if file != "train":
        return Listed(tasks)

    lacking = [each for each in SPLITS[1:] if each not in given]
    split_by_id = _split_by_hash(tasks, lacking, at_least_one=version > 1)
    if in_split := [task for task in tasks if split_by_id[task.id] == split]:
        return Listed(in_split)
    raise UsageError(
        f"None of the {len(tasks)} tasks in {names['train']} falls in the {split} split. Add "
        "tasks, or give each split its own file: {train: FILE, val: FILE, test: FILE}."
    )


def _report_shared(count: int, is_all: bool, file: _Names, other: _Names, split: Split) -> None:
    shared = f"of the tasks in {file} are also in {other}"
    if is_all:
        raise UsageError(
            f"All {shared}, so none is left for the {split} split. Give that file alone, and "
            "ragenv splits it."
        )
    logger.warning("%d %s, and are left out of %s.", count, shared, split)


def _split_by_hash(
    tasks: Sequence[T], lacking: Sequence[Split], at_least_one: bool
) -> dict[str, Split]:
    """The split of each task in the training file, which also supplies the `lacking` splits."""
    splits: dict[str, Split] = {task.id: split_of(task.id) for task in tasks}
    splits = {id: split if split in lacking else "train" for id, split in splits.items()}
    # A small training file beside one held-out file still gives a task to the other split.
    if at_least_one and len(lacking) == 1 and len(splits) > 1 and len(set(splits.values())) == 1:
        first = min(splits)
        splits = {id: lacking[0] if id == first else "train" for id in splits}
    return splits
