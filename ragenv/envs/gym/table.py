"""The transition table of one of Gymnasium's toy-text games, and the best play by it."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DISCOUNT = 0.99
_SWEEPS = 1500
_WIN_BONUS = 100.0  # Winning comes before the rewards on the way.
_RANDOM_PLANS = 16
_SMALLEST_GAIN = 1e-4

Listed = Mapping[int, Mapping[int, Sequence[tuple[float, int, float, bool]]]]
"""A game's `P`. By state and action: each outcome's chance, next state, reward and whether it ends."""


def table_of(listed: Listed, is_goal: Callable[[int], bool]) -> "Table":
    """Each episode of a batch has its own copy of the game, and they all get the same table."""
    rows = tuple(
        (state, action, chance, int(after), reward, ends, ends and is_goal(after))
        for state, by_action in listed.items()
        for action, outcomes in by_action.items()
        for chance, after, reward, ends in outcomes
        if chance
    )
    return _shared_table(rows)


class Table:
    """Each array has an entry for each outcome of each action in each state."""

    def __init__(self, rows: Sequence[tuple[Any, ...]]) -> None:
        columns = map(np.array, zip(*rows, strict=True))
        self._state, self._action, self._chance, self._after, *rest = columns
        self._reward, self._ends, self._wins = rest
        self._shape = self._state.max() + 1, self._action.max() + 1
        self._place = np.ravel_multi_index((self._state, self._action), self._shape)
        self._values = self._action_values()

    def best_action(self, state: int) -> int:
        return int(self._values[state].argmax())

    def after(self, state: int, action: int) -> tuple[int, bool | None]:
        """In a game without chance, the next state, and whether it wins. None if the game goes on."""
        row = np.argmax(self._place == state * self._shape[1] + action)
        return int(self._after[row]), bool(self._wins[row]) if self._ends[row] else None

    def path(self, state: int) -> list[int] | None:
        """In a game without chance, the best actions up to a win. None if it cannot be won."""
        actions = []
        for _ in self._values:
            actions.append(self.best_action(state))
            state, won = self.after(state, actions[-1])
            if won is not None:
                return actions if won else None
        return None

    def blind_plan(self, starts: Sequence[int], length: int) -> tuple[int, ...]:
        """In a game of chance, fixed actions that win often from these states.

        It improves the commonest starts' best paths and some random plans, one move at a time.
        """
        chances = np.bincount(starts, minlength=self._shape[0]) / len(starts)
        drafts = np.random.default_rng(0).integers(self._shape[1], size=(_RANDOM_PLANS, length))
        paths = [self.path(state) for state, _ in Counter(starts).most_common(_RANDOM_PLANS)]
        plans = [*drafts.tolist(), *(np.resize(path, length).tolist() for path in paths if path)]
        return max(self._improved(plan, chances) for plan in plans)[1]

    def _action_values(self) -> NDArray[np.float64]:
        """[states, actions], by value iteration."""
        values = np.zeros(self._shape)
        for _ in range(_SWEEPS):
            onward = _DISCOUNT * values.max(axis=1)[self._after]
            returns = self._reward + np.where(self._ends, _WIN_BONUS * self._wins, onward)
            new = np.bincount(self._place, self._chance * returns).reshape(self._shape)
            if np.array_equal(new, values):
                break
            values = new.astype(np.float64)
        return values

    def _improved(self, plan: list[int], start: Any) -> tuple[float, tuple[int, ...]]:
        """The chance of a win and the plan, once no change of one move would raise that chance."""
        won = -1.0
        while True:
            before, won, chances = won, 0.0, start
            for move, wins in enumerate(self._chances_to_win(plan)):
                by_action = chances @ wins
                if by_action.max() > by_action[plan[move]]:
                    plan[move] = int(by_action.argmax())
                flow = chances[self._state] * self._chance * (self._action == plan[move])
                won += flow @ self._wins
                chances = np.bincount(self._after, flow * ~self._ends, self._shape[0])
            if won < before + _SMALLEST_GAIN:
                return won, tuple(plan)

    def _chances_to_win(self, plan: Sequence[int]) -> list[Any]:
        """For each move, [states, actions]: the chance to win by that action and the plan's rest."""
        later, by_move = np.zeros(self._shape[0]), []
        for action in reversed(plan):
            wins = self._chance * np.where(self._ends, self._wins, later[self._after])
            by_move.append(np.bincount(self._place, wins).reshape(self._shape))
            later = by_move[-1][:, action]
        return by_move[::-1]


_shared_table = functools.lru_cache(maxsize=8)(Table)
