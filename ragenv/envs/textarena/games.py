"""Which of TextArena's games can be played offline, and by how many."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ragenv.envs.own_globals import OwnGlobals
from ragenv.errors import UsageError, first_line, require, suggest

_MOST_PLAYERS = 15
_NEEDS_THE_NETWORK = {
    "downloads word lists": re.compile(r"\bnltk\b|\bword_lists\b"),
    "calls a hosted model": re.compile(r"OpenRouter"),
}


@dataclass(frozen=True)
class GameSpec:
    id: str
    players: int
    options: str
    """The game's own keyword arguments, as JSON."""

    def start(self, seed: int) -> Any:
        """The library's environment. Without its wrappers, it gives only each turn's new messages."""
        env = require("textarena", "textarena").make(f"{self.id}-raw", **json.loads(self.options))
        env.reset(num_players=self.players, seed=seed)
        return env

    @property
    def wants_brackets(self) -> bool:
        """Whether every move stands in brackets, unlike a line of talk."""
        wrappers = _registry()[self.id].default_wrappers or ()
        return any(wrapper.__name__ == "ActionFormattingWrapper" for wrapper in wrappers)


def names() -> list[str]:
    """The games' ids, without those that only choose other wrappers."""
    return [name for name in _registry() if f"{name}-raw" in _registry()]


def need_of_network(name: str) -> str | None:
    """What the game would do online. Its source is read, as some games go online when imported."""
    module = _registry()[name].entry_point.partition(":")[0]
    package = Path(require("textarena", "textarena").__file__).parent
    path = package.parent.joinpath(*module.split(".")).with_suffix(".py")
    source = path.read_text("utf-8") if path.exists() else ""
    return next((need for need, sign in _NEEDS_THE_NETWORK.items() if sign.search(source)), None)


@functools.lru_cache(maxsize=256)
def find_game(name: str, players: int | None, options: str) -> GameSpec:
    """The game, for `players` or else for as few as it takes."""
    known = names()
    spellings = {each.lower(): each for each in known}
    name = spellings.get(name.lower()) or spellings.get(f"{name.lower()}-v0") or name
    if name not in known:
        raise UsageError(f"TextArena has no game '{name}'. {suggest(name, known, list_all=False)}")
    if need := need_of_network(name):
        raise UsageError(f"{name} {need}, and ragenv plays only games that need no network.")
    errors = []
    for count in [players] if players else [2, 1, *range(3, _MOST_PLAYERS + 1)]:
        game = GameSpec(name, count, options)
        try:
            with OwnGlobals(0).in_place():
                env = game.start(seed=0)
            return GameSpec(name, env.state.num_players, options)  # Some ignore what they are told.
        except SyntaxError:
            raise UsageError(f"TextArena's {name} needs a later version of Python.") from None
        except Exception as error:  # A game refuses a number of players in many ways.
            errors.append(error)
    # The commonest error is the one about the number of players, so any other says more.
    cause = min(errors, key=lambda one: sum(type(each) is type(one) for each in errors))
    raise UsageError(f"TextArena cannot start {name}: {type(cause).__name__}: {first_line(cause)}")


def _registry() -> dict[str, Any]:
    registry: dict[str, Any] = require("textarena.envs.registration", "textarena").ENV_REGISTRY
    return registry
