"""`ragenv/TextArena-v0`: a game as one of its seats sees it."""

import functools
import json
from collections.abc import Callable
from random import Random
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from ragenv.config.validation import Settings
from ragenv.core import Observation, StepResult
from ragenv.envs.base import TaskEnv
from ragenv.envs.textarena.games import GameSpec, find_game
from ragenv.envs.textarena.match import MOVE_LIST, Match
from ragenv.envs.textarena.opponents import ModelOpponent, make_opponent
from ragenv.errors import Outage, UsageError
from ragenv.splits import Split, task_id
from ragenv.tasks.task_sets import Generated, Listed, SeededTask, from_seeds

_PROBES, _MOST_REPEATS = 12, 1
_MOST_MOVES_OF_OTHERS = 500
_MOST_STARTS = 5

_Opponent = Annotated[
    str | ModelOpponent | Callable[..., Any],
    BeforeValidator(lambda given: ModelOpponent.parse(given) if isinstance(given, dict) else given),
]


class TextArenaOptions(Settings):
    game: str = "TicTacToe-v0"
    """The game's id in TextArena."""
    game_options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the game, such as the size of its board."""
    players: PositiveInt | None = None
    """How many seats there are. By default there are two, or else as few as the game allows."""
    opponent: _Opponent = "random"
    """Who plays the other seats: `random`, your function as `file.py:name`, a model as
    `{url: URL, model: NAME}`, or `self`."""
    fixed_opponent: _Opponent = "random"
    """With `opponent=self`, who plays the other seats outside training."""
    seat: NonNegativeInt | None = None
    """The model's seat, from 0. By default, seed n plays seat n modulo the number of players."""
    view: Literal["messages", "board", "cells"] = "messages"
    """Whether an observation is all the new `messages`, the latest `board`, or only that board's
    `cells`, without its headings and ruled lines."""
    list_moves: bool = False
    """If true, the moves that the game lists become the listed actions."""


class TextArenaEnv(TaskEnv[SeededTask]):
    """Play one seat of a game. `options` are the fields of `TextArenaOptions`."""

    is_slow = True
    task_count = None

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        self._options = settings = TextArenaOptions.parse(options)
        self._game = find_game(settings.game, settings.players, json.dumps(settings.game_options))
        _check(settings, self._game)
        plays_itself = settings.opponent == "self"
        fixed = settings.fixed_opponent if plays_itself else settings.opponent
        self._opponent = make_opponent(fixed)
        self.blocking = isinstance(fixed, ModelOpponent)
        self.self_play_seats = self._game.players if plays_itself else 1
        self.has_splits = _starts_differ(self._game)
        whole_game = SeededTask(task_id(self._game.id), seed=0)
        self.tasks = _starts(self._game, split) if self.has_splits else Listed([whole_game])
        self._split = split or "train"

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        given = options or {}
        self._shared: dict[str, Match] | None = given.get("shared")
        self._seed = seed
        self._given_seat = given.get("seat", self._options.seat)
        observation, info = super().reset(seed=seed, options=options)
        if self._game.players > 1:
            info |= {"seat": self._seat, "metrics": self._results()}
        return observation, info

    def begin(self, task: SeededTask) -> str:
        # In a game that always starts alike, the splits differ only in their random numbers.
        self._rng = Random(f"{self._split} {self.np_random.integers(1 << 62)}")
        turn = self._rng.randrange(1 << 30) if self._seed is None else self._seed
        self._seat = turn % self._game.players if self._given_seat is None else self._given_seat
        seed = task.seed if self.has_splits else self._rng.getrandbits(32)
        if self._shared is None:
            self._start_alone(seed)
        else:
            self._match = self._shared.setdefault("match", Match(self._game, seed))
        self._shown, self._is_paid = 0, False
        told = self._match.told(self._seat)
        rules = "\n".join(str(message) for message in told if message.kind == "PROMPT")
        if self._options.view == "messages":
            self.instructions, self.goal = "Play this game to win.", rules
        else:
            self.instructions = rules
        return self._observe()

    def play(self, action: str) -> StepResult:
        if self.is_waiting:
            raise Outage("It is another seat's turn.")
        is_valid = self._match.rewards is not None or self._match.play(action)
        self._let_others_play()
        observation, reward, terminated, truncated, info = self.catch_up()
        return observation, reward, terminated, truncated, info | {"valid": is_valid}

    @property
    def is_waiting(self) -> bool:  # type: ignore[override]
        return self._match.rewards is None and self._match.seat != self._seat

    def catch_up(self) -> StepResult:
        rewards = self._match.rewards
        reward = 0.0 if rewards is None or self._is_paid else rewards[self._seat]
        self._is_paid = rewards is not None
        results = self._results()
        info: dict[str, Any] = {"success": bool(results["win"])}
        if self._game.players > 1:
            invalid = self._match.invalid_moves
            info["metrics"] = results | {"others_invalid": sum(invalid) - invalid[self._seat]}
        return self._observe(), reward, rewards is not None, False, info

    def forfeit(self) -> None:
        self._match.forfeit()

    def _start_alone(self, seed: int) -> None:
        """Play up to the model's first move. A game that ends before that move is started again."""
        for _ in range(_MOST_STARTS):
            self._match = Match(self._game, seed)
            self._let_others_play()
            if self._match.rewards is None:
                return
        moves = "; ".join(map(str, self._match.moves[-2:]))
        raise Outage(f"The game ends before the model's turn. {self._match.reason} {moves:.300}")

    def _let_others_play(self) -> None:
        for _ in range(_MOST_MOVES_OF_OTHERS):
            if self._shared is not None or not self.is_waiting:
                return
            self._match.play(self._opponent(self._match, self._rng))
        raise Outage(f"The other seats made {_MOST_MOVES_OF_OTHERS} moves in a row.")

    def _results(self) -> dict[str, float]:
        """`win`, `draw` and `loss`, as 0 or 1. An unfinished game is a loss, so stalling gains nothing."""
        rewards = self._match.rewards
        if rewards is None:
            return {"win": 0.0, "draw": 0.0, "loss": 1.0}
        own, best = rewards[self._seat], max(rewards.values())
        is_draw = len(rewards) > 1 and min(rewards.values()) == best and own <= 0
        is_win = own >= 1 if len(rewards) == 1 else own == best and not is_draw
        return {
            "win": float(is_win),
            "draw": float(is_draw),
            "loss": float(not (is_win or is_draw)),
        }

    def _observe(self) -> str:
        match = self._match
        self.actions = None
        if self.is_waiting:
            return ""
        told = match.told(self._seat)
        new, self._shown = told[self._shown :], len(told)
        boards = [str(message) for message in told if message.kind == "GAME_BOARD"]
        if match.rewards is not None:
            return "\n".join([f"The game is over. {match.reason}", *map(str, match.moves)])
        if self._options.list_moves:
            self.actions = match.listed_moves() or None
        if self._options.view == "messages":
            own_moves = [m for m in new if (m.sender, m.kind) == (self._seat, "PLAYER_ACTION")]
            text = "\n".join(str(message) for message in new if message not in own_moves)
        elif boards:
            text = f"You are Player {self._seat}.\n{boards[-1]}"
        else:
            raise UsageError(f"{self._game.id} shows no board. Set view=messages.")
        if self.actions:  # The prompt lists them.
            text = MOVE_LIST.sub("", text).rstrip("\n")
        if self._options.view == "cells":
            text = f"Player {self._seat}\n{_cells(MOVE_LIST.sub('', boards[-1]))}"
        return text or "It is your turn."


def _cells(board: str) -> str:
    """`"Board:\\n X | 1 \\n---+---\\n 2 | O"` -> `"X 1\\n2 O"`"""
    rows = [" ".join(line.replace("|", " ").split()) for line in board.splitlines()]
    return "\n".join(row for row in rows if row.strip("-+= ") and not row.endswith(":"))


def _check(settings: TextArenaOptions, game: GameSpec) -> None:
    if game.players == 1 and settings.opponent != "random":
        raise UsageError(f"{game.id} has one player, and so no opponent.")
    if settings.seat is not None and (settings.seat >= game.players or settings.opponent == "self"):
        raise UsageError(f"seat must be below {game.players}, and cannot go with opponent=self.")
    if settings.fixed_opponent != "random" and settings.opponent != "self":
        raise UsageError("fixed_opponent has no effect without opponent=self.")


@functools.lru_cache(maxsize=256)
def _starts_differ(game: GameSpec) -> bool:
    """Whether the game starts in enough different ways to hold some out."""
    contents = {Match(game, seed).content() for seed in range(_PROBES)}
    return len(contents) >= _PROBES - _MOST_REPEATS


@functools.lru_cache(maxsize=256)
def _starts(game: GameSpec, split: Split | None) -> Generated[SeededTask]:
    return from_seeds(lambda seed: game.id + Match(game, seed).content(), split, f"in {game.id}.")
