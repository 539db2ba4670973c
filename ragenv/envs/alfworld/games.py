"""Finds ALFWorld's games in a folder, and gives each to a split."""

import functools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ragenv.console.progress import counting
from ragenv.envs.textworld.games import listed_names
from ragenv.errors import UsageError, first_line
from ragenv.splits import Split, task_id
from ragenv.tasks.task_sets import Listed, from_files

Rooms = Literal["seen", "unseen"]

SUFFIX = ".tw-pddl"

_PARTS = ("pddl_domain", "grammar", "pddl_problem")
_HOW_TO_GET = "Set options.games or $ALFWORLD_DATA to the folder that alfworld-download has filled."
_SUBFOLDERS: dict[Split, str] = {"train": "train", "val": "valid_seen", "test": "valid_unseen"}
# meow-tea-taro moves all the games into one folder, under names such as alfworld_valid_seen_7.
_MOVED = re.compile(rf"alfworld_(\w+)_\d+{SUFFIX}")
_COMMENT = re.compile(r";.*")
# What a goal asks for, and the type of such a task. ALFWorld leaves out the first two kinds.
_TYPE_BY_CONDITION = {
    "issliced": None,
    "inreceptacleobject": None,
    "istoggled": "look",
    "isclean": "clean",
    "ishot": "heat",
    "iscool": "cool",
    "=": "pick_two",
}


class GameFile(NamedTuple):
    id: str
    path: Path
    task_type: str


class View(NamedTuple):
    """What a game shows after some commands."""

    feedback: str
    commands: tuple[str, ...]
    """The admissible commands, sorted."""
    won: bool
    changed: bool
    """Whether the last command did more than look at something."""


def default_folder() -> str:
    return os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld"


def in_download(folder: str, split: Split, val_rooms: Rooms) -> Listed[GameFile]:
    """A split's games in ALFWorld's download, or in a part of it. Other folders are split by hash."""
    root = _existing(folder)
    if (root / "json_2.1.1").is_dir():
        root /= "json_2.1.1"
    places = _places(root, root.stat().st_mtime_ns)
    if not places:
        return from_files(str(root), split, _games)
    subfolders: dict[Split, str] = {**_SUBFOLDERS, "val": f"valid_{val_rooms}"}
    if split == "test" and root.name == "valid_seen":  # The user has asked for just these games.
        subfolders["test"] = "valid_seen"
    elif split == "val" and root.name == "valid_unseen":
        subfolders["val"] = "valid_unseen"
    if subfolders[split] not in places:
        raise UsageError(
            f"{root} has no {subfolders[split]} games, so there is no {split} split. Use another "
            "split, or name each split's folder: options.games={train: FOLDER, val: FOLDER, test: FOLDER}."
        )
    files = {each: places[name] for each, name in subfolders.items() if name in places}
    return from_files(files, split, _games)


def in_folders(
    folders: Mapping[Split, str | tuple[str, ...] | None], split: Split
) -> Listed[GameFile]:
    """A split's games, where the user has given each split its own folders."""
    return from_files(folders, split, lambda folder: _games(str(_existing(folder))))


def in_lists(folder: str, lists: str, split: Split) -> Listed[GameFile]:
    """The games of one folder that meow-tea-taro's lists give to a split."""
    names = listed_names(lists, split)
    if path := next((name for name in names if "/" in name), None):
        raise UsageError(
            f"A list in {lists} has the path {path!r}. It must name games of {folder}."
        )
    return _named(_existing(folder), names)


def read(path: Path) -> dict[str, Any]:
    """A game's file, in which at least the parts that are played are whole."""
    try:
        game = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise damaged(path, f"it is not JSON: {first_line(error)}") from error
    for part in _PARTS:
        if not (isinstance(game, dict) and isinstance(game.get(part), str)):
            raise damaged(path, f"it has no {part}")
    return dict(game)


def damaged(path: Path, cause: str) -> UsageError:
    return UsageError(f"{path} is not a whole ALFWorld game: {cause}. Download it again.")


def sections(problem: str) -> tuple[str, str, str]:
    """A PDDL problem in lower case and without comments, cut before its facts and before its goal."""
    text = _COMMENT.sub("", problem).lower()
    facts, goal = text.index("(:init"), text.index("(:goal")
    return text[:facts], text[facts:goal], text[goal:]


def _existing(folder: str) -> Path:
    path = Path(folder).expanduser().absolute()
    if not path.is_dir():
        raise UsageError(f"There is no folder {path}. {_HOW_TO_GET}")
    return path


@functools.lru_cache(maxsize=16)
def _places(root: Path, _modified: int) -> dict[str, str]:
    """Where the games of each of ALFWorld's own splits are: in a folder, or under a file pattern."""
    names = _SUBFOLDERS.values()
    if root.name in ("valid_seen", "valid_unseen"):
        return {root.name: str(root)}
    if subfolders := {name: str(root / name) for name in names if (root / name).is_dir()}:
        return subfolders
    moved = {match[1] for path in root.iterdir() if (match := _MOVED.fullmatch(path.name))}
    return {name: str(root / f"alfworld_{name}_*{SUFFIX}") for name in names if name in moved}


def _games(place: str) -> tuple[GameFile, ...]:
    """The games that ALFWorld would play, in a folder or under a pattern that `_places` gave."""
    path = Path(place)
    if not path.is_dir():
        return _matching(path.parent, (path.name,), path.parent.stat().st_mtime_ns)
    patterns = (f"*{SUFFIX}", f"*/*{SUFFIX}", f"*/*/*{SUFFIX}")  # The last is TASK/TRIAL/game.
    return _matching(path, patterns, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=16)
def _matching(folder: Path, patterns: tuple[str, ...], _modified: int) -> tuple[GameFile, ...]:
    found = sorted(path for pattern in patterns for path in folder.glob(pattern))
    paths = [path for path in found if not path.name.startswith(".")]  # macOS adds ._ files.
    if not paths:
        raise UsageError(f"{folder} holds no {SUFFIX} file. {_HOW_TO_GET}")
    return _playable(paths, folder)


@functools.lru_cache(maxsize=16)
def _named(folder: Path, names: tuple[str, ...]) -> Listed[GameFile]:
    return Listed(_playable([folder / f"{name}{SUFFIX}" for name in names], folder))


def _playable(paths: list[Path], folder: Path) -> tuple[GameFile, ...]:
    games = tuple(filter(None, map(_game, counting("Reading ALFWorld's games", paths, "games"))))
    if not games:
        raise UsageError(
            f"None of the {len(paths)} games in {folder} is both marked as solvable and of one of "
            "ALFWorld's six task types."
        )
    return games


def _game(path: Path) -> GameFile | None:
    """None if ALFWorld leaves the game out. The id ignores the wording, which its versions change."""
    game = read(path)
    if not game.get("solvable"):
        return None
    try:
        _, facts, goal = sections(game["pddl_problem"])
    except ValueError:
        raise damaged(path, "its pddl_problem has no facts or no goal") from None
    conditions = set(re.findall(r"\(\s*([\w=]+)", goal))
    kinds = (kind for condition, kind in _TYPE_BY_CONDITION.items() if condition in conditions)
    if (task_type := next(kinds, "pick")) is None:
        return None
    # The order of the facts does not count.
    content = " ".join(sorted(" ".join(facts.replace(")", " ").split()).split(" (")) + goal.split())
    return GameFile(task_id(content), path, task_type)
