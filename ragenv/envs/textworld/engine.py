"""The worker process: builds games and plays them. Only this process imports textworld.

A request names a game and all the commands so far, so any worker, a new one too, can answer it.
Open games are kept, and so the usual request costs one move.
"""

import contextlib
import fcntl
import functools
import os
import pkgutil
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import textworld
import textworld.challenges
from textworld.envs.wrappers.tw_inform7 import Inform7Data
from textworld.generator.data import KnowledgeBase

from ragenv.envs.textworld.challenges import read_task_name
from ragenv.envs.textworld.workers import CUSTOM_TASK, GameState
from ragenv.errors import UsageError

_MAX_OPEN_GAMES = 128
_SECONDS_BETWEEN_LOOKS = 0.2
_STATUS_LINE = re.compile(r"\n?> {20,}.*\Z|\n>\s*\Z")
_ROOM = re.compile(r"-= (.+?) =-")
_CLOSING = re.compile(r"You scored \d+ out of.*|Would you like to RESTART.*", re.DOTALL)


def describe(task: str, instance: int, path: Path) -> None:
    """Write the game's `.json`, which is enough for its task id, without compiling the game."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".building-") as folder:
        draft = Path(folder, "game.json")
        _design(task, instance).save(str(draft))
        draft.replace(path.with_suffix(".json"))


def build(task: str, instance: int, path: Path) -> None:
    """Compile the game to `path`, atomically. The lock keeps two processes from both doing it."""
    with (path.parent / f".lock-{instance % 64}").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists() and path.with_suffix(".json").exists():
            return
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".building-") as folder:
            draft = Path(folder, "game.z8")
            options = textworld.GameOptions()
            options.path = str(draft)
            textworld.generator.compile_game(_design(task, instance), options)
            draft.with_suffix(".json").replace(path.with_suffix(".json"))
            draft.replace(path)


@functools.lru_cache(maxsize=16)
def _design(task: str, instance: int) -> Any:
    """The game that `tw-make` gives for this seed."""
    options = textworld.GameOptions()
    options.seeds = instance
    custom = CUSTOM_TASK.fullmatch(task)
    if custom is None:
        challenge, settings = read_task_name(task)
        return textworld.challenges.CHALLENGES[challenge][1](settings, options)
    options.kb = KnowledgeBase.default()  # Otherwise its rules are parsed anew for each game.
    options.nb_rooms, options.nb_objects, length = map(int, custom.groups())
    chaining = options.chaining
    chaining.min_breadth = chaining.min_depth = 1
    chaining.max_breadth = 5
    chaining.min_length = chaining.max_length = chaining.max_depth = length
    return textworld.generator.make_game(options)


@dataclass(eq=False)
class _OpenGame:
    key: tuple[Path, str]
    env: Any
    max_score: int
    latest: Any
    history: tuple[str, ...] = ()


_open_games: list[_OpenGame] = []  # The most recently used is last.


def play(path: Path, history: tuple[str, ...], listing: str) -> GameState:
    """The state after `history`. `listing` is `admissible_commands`, `policy_commands` or empty."""
    resumable = [
        game
        for game in _open_games
        if game.key == (path, listing) and game.history == history[: len(game.history)]
    ]
    if resumable:
        game = max(resumable, key=lambda game: len(game.history))
        _open_games.remove(game)
    else:
        game = _load(path, listing)
    for command in history[len(game.history) :]:
        game.latest = game.env.step(command)[0]
    game.history = history
    _open_games.append(game)
    if len(_open_games) > _MAX_OPEN_GAMES:
        _open_games.pop(0).env.close()
    return _state(game, listing)


def _load(path: Path, listing: str) -> _OpenGame:
    extras = {listing: True} if listing else {}
    infos = textworld.EnvInfos(description=True, inventory=True, **extras)
    has_json = path.with_suffix(".json").exists()
    env = textworld.start(str(path), infos, wrappers=[] if has_json else [Inform7Data])
    env.seed(1)
    first = env.reset()
    max_score = first.get("max_score") or re.findall(r"\d+", env._send("tw-print max_score"))[0]
    return _OpenGame((path, listing), env, int(max_score), latest=first)


def _state(game: _OpenGame, listing: str) -> GameState:
    latest = game.latest
    feedback = _STATUS_LINE.sub("", latest.feedback)
    goal = ""
    if not game.history:  # The banner is drawn in dollar signs, and the goal follows it.
        opening, mark, room = feedback.partition("-= ")
        goal = " ".join(opening.rpartition("$$")[2].split())
        feedback = mark + room
    feedback = _ROOM.sub("", _CLOSING.sub("", feedback))
    room_name = _ROOM.search(latest.description or "")
    return GameState(
        goal=goal,
        room=room_name[1] if room_name else "",
        feedback=" ".join(feedback.split()),
        inventory=" ".join((latest.inventory or "").split()),
        surroundings=latest.description or "",
        score=latest.score or 0,
        max_score=game.max_score,
        won=bool(latest.won),
        lost=bool(latest.lost),
        commands=tuple(latest.get(listing) or ()),
    )


_OPERATIONS: dict[str, Callable[..., object]] = {"describe": describe, "build": build, "play": play}


def main() -> None:
    """The arguments are the descriptor of the connection to the host, and a scratch folder."""
    warnings.simplefilter("ignore")  # Jericho warns of every game that is not a classic.
    descriptor, scratch = sys.argv[1:]
    threading.Thread(target=_end_with_host, args=(os.getppid(), scratch), daemon=True).start()
    with contextlib.suppress(EOFError, OSError):  # The host has gone.
        _serve(Connection(int(descriptor)))
    _end(scratch)


def _serve(host: Connection) -> None:
    host.send("ready")
    while True:
        name, arguments, seconds = host.recv()
        signal.alarm(int(seconds) + 5)  # Ends a worker that is stuck where no other thread can run.
        try:
            operation = _OPERATIONS.get(name) or pkgutil.resolve_name(name)
            reply = True, operation(*arguments)
        except UsageError as error:
            reply = False, error
        except Exception as error:
            reply = False, f"{type(error).__name__}: {error}"
        signal.alarm(0)
        host.send(reply)


def _end_with_host(host_pid: int, scratch: str) -> None:
    """A host that is killed cannot stop its workers, so each looks out for that itself."""
    while os.getppid() == host_pid:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    _end(scratch)


def _end(scratch: str) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # This worker's own group, which holds the compiler too.


if __name__ == "__main__":
    main()
