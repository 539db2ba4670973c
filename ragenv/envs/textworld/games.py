"""TextWorld's games: generated into a cache, or read from a folder."""

import functools
import importlib.metadata
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from ragenv.config.files import cache_root
from ragenv.envs.textworld.workers import worker_for
from ragenv.errors import Outage, UsageError, first_line
from ragenv.splits import Split, later_splits, split_version, task_id
from ragenv.tasks import hub
from ragenv.tasks.tables import Table, read_table
from ragenv.tasks.task_sets import Generated, TaskSet, from_files, pick_index

IdRange = tuple[int, int]

SPLIT_FILES: dict[Split, str] = {"train": "train", "val": "validation", "test": "test"}
DEFAULT_IDS = (1, 100_000)

_DRAWS_PER_ID = 20
_Z8_HEADER = 64


class GameFile(NamedTuple):
    id: str
    path: Path
    """The `.z8` file."""
    made_from: tuple[str, int] | None = None
    """The task and instance id that build it, if it is generated."""

    def build(self) -> None:
        """Compile a generated game, unless it is in the cache already."""
        if self.made_from and not self.path.exists():
            worker_for(self.path).make("build", *self.made_from, self.path)


class LazyGames:
    """Games that are made or fetched only when they are picked."""

    def __init__(self, keys: Sequence[object], fetch: Callable[..., GameFile]) -> None:
        self._keys = keys
        self._fetch = fetch
        self.count: int | None = len(keys)

    def pick(self, seed: int | None, index: object, rng: np.random.Generator) -> GameFile:
        return self._fetch(self._keys[pick_index(seed, index, rng, len(self._keys))])

    def seed_of(self, prefix: str, instance: int) -> int | None:
        """The seed that picks the game of this name, if it is one of these."""
        key = instance if isinstance(self._keys, range) else f"{prefix}_{instance}"
        return self._keys.index(key) if key in self._keys else None


def cache_folder(task: str) -> Path:
    return cache_root() / f"textworld-{importlib.metadata.version('textworld')}" / task


def generated(
    task: str, ids: IdRange | Mapping[Split, IdRange] | None, split: Split | None
) -> TaskSet[GameFile]:
    """A range for each split is used whole. One range for all is divided by content."""
    fetch = functools.partial(_generated_game, cache_folder(task), task)
    if isinstance(ids, Mapping):
        split = split or "train"
        if split not in ids:
            raise UsageError(f"instance_ids has no range for the {split} split.")
        return LazyGames(range(ids[split][0], ids[split][1] + 1), fetch)
    if ids and split is None:
        return LazyGames(range(ids[0], ids[1] + 1), fetch)
    first, last = ids or DEFAULT_IDS

    def candidates(rng: Random) -> Iterator[GameFile]:
        for _ in range(_DRAWS_PER_ID * (last - first + 1)):
            yield fetch(rng.randint(first, last))

    return Generated(candidates, split, f"among the instance ids {first} to {last}. Widen them.")


def stored(folder: str, lists: str | None, split: Split | None) -> TaskSet[GameFile]:
    """`lists` is a folder with train, validation and test.jsonl, which name each split's games."""
    if lists is None:
        return from_files(folder, split, _all_games)
    names = listed_names(lists, split or "train")
    if not folder.startswith(hub.PREFIX):
        for name in names:
            _stored_file(folder, name)  # A missing game fails now, and not in the middle of a run.
    return LazyGames(names, functools.partial(_stored_game, folder))


def listed_names(lists: str, split: Split) -> tuple[str, ...]:
    """The games that meow-tea-taro's lists give to a split, as file names without their suffix."""
    names = _game_names(read_table(f"{lists}/{SPLIT_FILES[split]}.jsonl"))
    return _without_held_out(names, lists, split) if split_version() > 1 else names


def _without_held_out(names: Sequence[str], lists: str, split: Split) -> tuple[str, ...]:
    """A game that several lists name is a test game, or else a validation game."""
    held_out = {name for other in later_splits(split) for name in _listed(lists, other)}
    kept = tuple(name for name in names if name not in held_out)
    if not kept:
        raise UsageError(f"{lists} leaves no {split} game: each is also in a held-out list.")
    return kept


def _listed(lists: str, split: Split) -> set[str]:
    """The games of a list that may be missing."""
    path = f"{lists}/{SPLIT_FILES[split]}.jsonl"
    return set(_game_names(read_table(path))) if hub.local_file(path, optional=True) else set()


@functools.lru_cache(maxsize=1 << 14)
def _generated_game(folder: Path, task: str, instance: int) -> GameFile:
    path = folder / f"{task}_{instance}.z8"
    if not path.with_suffix(".json").exists():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            worker_for(path).make("describe", task, instance, path)
        except OSError as error:
            raise UsageError(f"Cannot write to {folder}; set RAGENV_CACHE: {error}") from error
        except Outage as error:
            if "QuestGenerationError" not in str(error):
                raise
            raise UsageError(
                f"{task} has no quest for instance {instance}. Add rooms or objects, or shorten it."
            ) from error
    return GameFile(_content_id(path), path, (task, instance))


@functools.lru_cache(maxsize=1024)
def cooking_walkthrough(path: Path) -> tuple[str, ...]:
    """The commands with which a cooking game was made to be won; none for another kind of game."""
    metadata = json.loads(path.with_suffix(".json").read_bytes())["metadata"]
    if "recipe" not in metadata:
        return ()
    return tuple(command.lower() for command in metadata.get("walkthrough", ()))


@functools.lru_cache(maxsize=8)
def _game_names(table: Table) -> tuple[str, ...]:
    names = []
    for row in table.rows:
        prefix, instance = row.find("task_prefix"), row.find("instance_id")
        if prefix is None or instance is None:
            raise row.missing("task_prefix" if prefix is None else "instance_id")
        names.append(f"{prefix}_{str(instance).removesuffix('.0')}")
    return tuple(names)


def _all_games(folder: str) -> tuple[GameFile, ...]:
    names = tuple(name[:-3] for name in hub.list_folder(folder) if name.endswith(".z8"))
    if not names:
        raise UsageError(f"{folder} holds no .z8 file. A .json alone has no text to play.")
    return _named_games(folder, names)


@functools.lru_cache(maxsize=8)
def _named_games(folder: str, names: tuple[str, ...]) -> tuple[GameFile, ...]:
    return tuple(_stored_game(folder, name) for name in names)


def _stored_file(folder: str, name: str) -> Path:
    # meow-tea-taro's lists say tw_dense for the files that its scripts call tw_simple.
    for stem in dict.fromkeys([name, name.replace("tw_dense", "tw_simple")]):
        if path := hub.local_file(f"{folder}/{stem}.z8", optional=True):
            return path.absolute()
    raise UsageError(f"{folder} has no game {name}.z8.")


@functools.lru_cache(maxsize=1 << 14)
def _stored_game(folder: str, name: str) -> GameFile:
    path = _stored_file(folder, name)
    hub.local_file(f"{folder}/{path.stem}.json", optional=True)  # It lands beside the game.
    with path.open("rb") as file:
        header = file.read(_Z8_HEADER)
    # Byte 0 is the format's version, and bytes 26 and 27 give the file's length in units of 8.
    is_z8 = len(header) == _Z8_HEADER and header[0] == 8
    if not is_z8 or path.stat().st_size < 8 * int.from_bytes(header[26:28]):
        raise UsageError(f"{path} is not a whole .z8 game.")
    return GameFile(_content_id(path), path)


def _content_id(path: Path) -> str:
    """The task id: a hash of the world's facts and the quest or, with no `.json`, of the file."""
    json_path = path.with_suffix(".json")
    if not json_path.exists():
        return task_id(path.read_bytes().hex())
    try:
        game = json.loads(json_path.read_bytes())
        names = {key: str(entity["name"]) for key, entity in game["infos"]}
        facts = sorted(
            " ".join([fact["name"], *(names[argument["name"]] for argument in fact["arguments"])])
            for fact in game["world"]
        )
        return task_id(json.dumps([facts, game["metadata"].get("walkthrough")]))
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{json_path} is not a TextWorld game: {first_line(error)}") from error
