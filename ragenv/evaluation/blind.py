"""Searches for the fixed sequence of listed actions that wins the most training tasks."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from ragenv.rollout.game import Game, listed_spelling

Plan = tuple[str, ...]

_UNKNOWN, _WON, _LOST = -1, 0, 1


def plan_wins(game: Game, seed: int, plan: Plan) -> bool | None:
    """Whether the plan wins, whatever the game's limits. None if the episode goes on after it."""
    game.reset(seed)
    for written in plan:
        if (action := listed_spelling(written, game.actions)) is not None:
            game.step(action)
        if game.ending:
            return game.success
    return None


def beam_search(game: Game, first_seed: int, actions: Sequence[str], length: int) -> Plan:
    """Find the plan that wins most. `game` must have been reset.

    `states[p, t]` is the state in which plan p leaves task t.
    """
    graph = _Graph(game, actions)
    # Where equal states can be recognised, a wide beam meets few new ones.
    task_count, width = (1500, 2000) if graph.merges_states else (200, 6)
    starts = Counter(graph.state(seed, ()) for seed in range(first_seed, first_seed + task_count))
    weights = np.array(list(starts.values()))
    states = np.array([list(starts)], dtype=np.int32)
    plans: list[Plan] = [()]
    for _ in range(length):
        candidates = graph.successors(states)
        # Plans that leave every task in the same state are as good as one another.
        distinct = np.array(list({row.tobytes(): n for n, row in enumerate(candidates)}.values()))
        wins = (candidates[distinct] == _WON) @ weights
        kept = distinct[np.argsort(-wins, kind="stable")[:width]]
        plans = [(*plans[n // len(actions)], actions[n % len(actions)]) for n in kept]
        states = candidates[kept]
    return plans[0]


class _Graph:
    """The states that have been met, by number. `_WON` and `_LOST` lead only to themselves."""

    def __init__(self, game: Game, actions: Sequence[str]) -> None:
        self._game, self._actions = game, actions
        self.merges_states = bool(game.env.deterministic and game.picture)
        self._numbers: dict[Hashable, int] = {}
        self._paths: dict[int, tuple[int, Plan]] = {}  # A seed and a plan that reach each state.
        self._next = [[_WON] * len(actions), [_LOST] * len(actions)]  # [state][action]

    def state(self, seed: int, plan: Plan) -> int:
        if (won := plan_wins(self._game, seed, plan)) is not None:
            return _WON if won else _LOST
        key = self._game.env.picture if self.merges_states else (seed, plan)
        if key not in self._numbers:
            self._numbers[key] = number = len(self._next)
            self._paths[number] = (seed, plan)
            self._next.append([_UNKNOWN] * len(self._actions))
        return self._numbers[key]

    def successors(self, states: np.ndarray) -> np.ndarray:
        """[plans, tasks] -> [plans * actions, tasks]. With 4 actions, row 9 is plan 2, then action 1."""
        for number in np.flatnonzero(np.bincount(states.ravel())).tolist():  # A faster np.unique.
            if self._next[number][0] == _UNKNOWN:
                seed, plan = self._paths[number]
                self._next[number] = [self.state(seed, (*plan, action)) for action in self._actions]
        after = np.array(self._next, dtype=np.int32)[states]  # [plans, tasks, actions]
        return np.reshape(after.transpose(0, 2, 1), (-1, states.shape[1]))
