"""The transition table of one of Gymnasium's toy-text games, and the best play by it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

_DISCOUNT = 0.99
_SWEEPS = 1500
_WIN_BONUS = 100.0  # Winning comes before the rewards on the way.


class Transition(NamedTuple):
    chance: float
    state: int
    reward: float
    ends: bool
    wins: bool


Transitions = tuple[tuple[tuple[Transition, ...], ...], ...]
"""By state and then by action, all that may happen."""


class Table:
    def __init__(
        self,
        listed: Mapping[int, Mapping[int, Sequence[tuple[float, int, float, bool]]]],
        is_goal: Callable[[int], bool],
    ) -> None:
        """`listed` is the game's attribute `P`."""
        self.transitions: Transitions = tuple(
            tuple(
                tuple(
                    Transition(chance, int(after), reward, ends, ends and is_goal(after))
                    for chance, after, reward, ends in listed[state][action]
                )
                for action in sorted(listed[state])
            )
            for state in sorted(listed)
        )

    @functools.cached_property
    def policy(self) -> list[int]:
        """The best action in each state."""
        return _best_actions(self.transitions)

    def after(self, state: int, action: int, luck: float = 0.0) -> Transition:
        """What happens, given a random number from 0 to 1."""
        for transition in self.transitions[state][action]:
            if (luck := luck - transition.chance) < 0:
                break
        return transition

    def path(self, state: int) -> list[int] | None:
        """In a game without chance, the best actions up to a win. None if it cannot be won."""
        actions = []
        for _ in self.transitions:
            actions.append(self.policy[state])
            transition = self.after(state, actions[-1])
            if transition.ends:
                return actions if transition.wins else None
            state = transition.state
        return None


@functools.lru_cache(maxsize=8)  # Each episode of a batch has its own copy of the game.
def _best_actions(transitions: Transitions) -> list[int]:
    """Value iteration."""
    rows = [
        (state, action, *transition)
        for state, by_action in enumerate(transitions)
        for action, possible in enumerate(by_action)
        for transition in possible
    ]
    states, actions, chances, afters, rewards, ends, wins = map(np.array, zip(*rows, strict=True))
    shape = len(transitions), len(transitions[0])
    places = np.ravel_multi_index((states, actions), shape)
    values = np.zeros(shape)
    for _ in range(_SWEEPS):
        future = np.where(ends, _WIN_BONUS * wins, _DISCOUNT * values.max(axis=1)[afters])
        before, values = values, np.bincount(places, chances * (rewards + future)).reshape(shape)
        if np.array_equal(values, before):
            break
    return list(map(int, values.argmax(axis=1)))
