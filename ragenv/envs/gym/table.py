"""The transition table of one of Gymnasium's toy-text games, and the best play by it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DISCOUNT = 0.99
_SWEEPS = 1500
_WIN_BONUS = 100.0  # Winning comes before the rewards on the way.
_BEAM_WIDTH = 100
_WEIGHTS_OF_PROMISE = (0.001, 0.3, 0.9)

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

    def path(self, state: int) -> list[int] | None:
        """In a game without chance, the best actions up to a win. None if it cannot be won."""
        actions = []
        for _ in self._values:
            actions.append(self.best_action(state))
            row = np.argmax(self._place == state * self._shape[1] + actions[-1])
            if self._ends[row]:
                return actions if self._wins[row] else None
            state = self._after[row]
        return None

    def blind_plan(self, starts: Sequence[int], length: int) -> tuple[int, ...]:
        """The fixed actions that win most often from these states, as far as a beam search finds."""
        chances = np.bincount(starts, minlength=self._shape[0]) / len(starts)
        return max(self._beam(chances, length, weight) for weight in _WEIGHTS_OF_PROMISE)[1]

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

    def _beam(self, start: Any, length: int, weight: float) -> tuple[float, tuple[int, ...]]:
        """The best plan's chance of a win, and the plan.

        A plan is ranked by its wins so far, plus `weight` times the promise of where it may be now.
        """
        best = self._values.max(axis=1)
        promise = weight * (best - best.min()) / (np.ptp(best) or 1)
        states, actions = self._shape
        targets = self._action * states + self._after
        beam: list[tuple[float, tuple[int, ...], Any]] = [(0.0, (), start)]
        for _ in range(length):
            longer = {}
            for won, plan, chances in beam:
                flow = chances[self._state] * self._chance
                wins = won + np.bincount(self._action, flow * self._wins)
                onward = np.bincount(targets, flow * ~self._ends, actions * states)
                for action, after in enumerate(onward.reshape(actions, states)):
                    longer[wins[action], after.tobytes()] = (wins[action], (*plan, action), after)
            ranked = sorted(longer.values(), key=lambda each: -each[0] - each[2] @ promise)
            beam = ranked[:_BEAM_WIDTH]
        return max(each[:2] for each in beam)


_shared_table = functools.lru_cache(maxsize=8)(Table)
