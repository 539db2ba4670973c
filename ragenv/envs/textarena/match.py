"""One play of a TextArena game, with what each seat has been told."""

import copy
import enum
import json
import re
from typing import Any, NamedTuple

from ragenv.envs.own_globals import OwnGlobals
from ragenv.envs.textarena.games import GameSpec

BRACKETED = re.compile(r"\[([^\[\]\n]+)\]")
MOVE_LIST = re.compile(
    r"(?i)(?:available|valid|legal|possible) (?:moves|actions)[^:\n]*:\s*(.*\[.*)"
)

_GAME = -1
_LONGEST_MOVE = 4000


class GameMessage(NamedTuple):
    sender: int
    text: str
    kind: str
    """The name of one of TextArena's observation types, such as `PROMPT` or `GAME_BOARD`."""

    def __str__(self) -> str:
        if self.sender == _GAME:
            return self.text.strip("\n")
        # Later lines are indented, so that no player can pose as the game.
        return f"Player {self.sender}: " + "\n    ".join(self.text.splitlines())


class Match:
    def __init__(self, game: GameSpec, seed: int) -> None:
        self.game = game
        self.globals = OwnGlobals(seed)
        self.moves: list[GameMessage] = []
        self.rewards: dict[int, float] | None = None
        """Each seat's reward, once the game is over."""
        self.reason = ""
        self.invalid_moves = [0] * game.players
        self._latest: list[GameMessage] = []
        """What the seat whose turn it is was last told."""
        self._told: list[list[GameMessage]] = [[] for _ in range(game.players)]
        with self.globals.in_place():
            self._env = game.start(seed)
            self._collect()

    def told(self, seat: int) -> list[GameMessage]:
        """All that `seat` has been told, or is about to be."""
        return self._told[seat] + _messages(self._env.state.observations.get(seat, ()))

    def listed_moves(self) -> list[str]:
        """The moves that the game lists for this turn, without their brackets."""
        for message in reversed(self._latest):
            if message.sender == _GAME and (lists := MOVE_LIST.findall(message.text)):
                return list(dict.fromkeys(BRACKETED.findall(lists[-1])))
        return []

    def play(self, move: str) -> bool:
        """Make a move for the seat whose turn it is. Returns whether the game took it as valid."""
        seat, move = self.seat, self._formatted(move)
        self.moves.append(GameMessage(seat, move, "PLAYER_ACTION"))
        with self.globals.in_place():
            try:
                is_over, is_valid = _step(self._env, seat, move)
            except Exception:  # Some games raise on a move that they cannot read.
                self._told[seat].append(
                    GameMessage(_GAME, "That move cannot be read.", "GAME_ADMIN")
                )
                self.invalid_moves[seat] += 1
                return False
            earlier = self._latest
            self._collect()
            if not is_valid:  # The moves that were listed for this turn still stand.
                self._latest = earlier + self._latest
            if is_over:
                rewards, details = self._env.close()
                self.rewards = {
                    n: _as_reward((rewards or {}).get(n, 0)) for n in range(len(self._told))
                }
                self.reason = str(details[0].get("reason") or "")
        self.invalid_moves[seat] += not is_valid
        return is_valid

    def forfeit(self) -> None:
        """End the game as a loss for the seat whose turn it is."""
        self.rewards = {n: -1.0 if n == self.seat else 1.0 for n in range(len(self._told))}
        self.reason = f"Player {self.seat} made no move."

    def is_legal(self, move: str) -> bool:
        """Try the move on a copy of the game."""
        with OwnGlobals(0).in_place():
            try:
                return _step(copy.deepcopy(self._env), self.seat, self._formatted(move))[1]
            except Exception:
                return False

    def content(self) -> str:
        """What the players are told, and any secret that the game's state holds as plain data."""
        state = json.dumps(self._env.state.game_state, skipkeys=True, default=lambda _: None)
        return "\n".join([state, *(str(m) for n in range(len(self._told)) for m in self.told(n))])

    def _formatted(self, move: str) -> str:
        move = move[:_LONGEST_MOVE].encode(errors="replace").decode()
        return f"[{move}]" if self.game.wants_brackets and "[" not in move else move

    def _collect(self) -> None:
        seat, observations = self._env.get_observation()
        self.seat = int(seat)
        self._latest = _messages(observations)
        self._told[self.seat] += self._latest


def _step(env: Any, seat: int, move: str) -> tuple[bool, bool]:
    """Whether the game is over after the move, and whether the move was valid."""
    is_over, _ = env.step(move)
    state = env.state
    has_forfeited = is_over and state.game_info[seat].get("invalid_move")
    must_try_again = not is_over and state.current_player_id == seat and _errors(state, seat)
    return bool(is_over), not (has_forfeited or must_try_again)


def _as_reward(given: Any) -> float:
    """A seat's reward. After a second invalid move, a few games give an error message: a loss."""
    return -1.0 if isinstance(given, str) else float(given)


def _errors(state: Any, seat: int) -> int:
    count = getattr(state, "error_count", 0)
    return int(count.get(seat, 0) if isinstance(count, dict) else count)


def _messages(observations: Any) -> list[GameMessage]:
    """A few games put their echo of a move in the wrong fields, and it is left out."""
    well_formed = (each for each in observations if isinstance(each[2], enum.Enum))
    return [GameMessage(sender, str(text), kind.name) for sender, text, kind in well_formed]
