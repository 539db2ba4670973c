"""Searches for the fixed sequence of listed actions that wins the most training tasks."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from ragenv.rollout.pool import Env

Plan = tuple[str, ...]

_UNKNOWN, _WON, _LOST = -1, 0, 1
# Tasks and beam width. Where equal states can be recognised, a wide beam revisits few new ones.
_WITH_PICTURES, _WITHOUT = (1500, 2000), (200, 6)


def outcome(env: Env, seed: int, plan: Plan) -> bool | None:
    """Whether the plan wins; None if the episode goes on after it."""
    env.reset(seed=seed)
    for action in plan:
        *_, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            return bool(info.get("success"))
    return None


def beam_search(env: Env, first_seed: int, actions: Sequence[str], length: int) -> Plan:
    graph = _Graph(env, actions)
    count, width = _WITH_PICTURES if graph.merges else _WITHOUT
    starts = Counter(graph.state(seed, ()) for seed in range(first_seed, first_seed + count))
    weights, states = np.array(list(starts.values())), np.array([list(starts)], dtype=np.int32)
    plans: list[Plan] = [()]
    for _ in range(length):
        longer = graph.successors(states)
        # Plans that leave every task in the same state are as good as one another.
        distinct = np.array(list({row.tobytes(): n for n, row in enumerate(longer)}.values()))
        kept = distinct[np.argsort(-((longer[distinct] == _WON) @ weights), kind="stable")[:width]]
        plans = [(*plans[n // len(actions)], actions[n % len(actions)]) for n in kept]
        states = longer[kept]
    return plans[0]


class _Graph:
    """The states that have been met, each with a seed and a plan that reach it."""

    def __init__(self, env: Env, actions: Sequence[str]) -> None:
        self._env, self._actions = env, actions
        inner = env.unwrapped
        self.merges = bool(getattr(inner, "picture", "") and getattr(inner, "deterministic", True))
        self._numbers: dict[Hashable, int] = {}
        self._ways: list[tuple[int, Plan]] = [(0, ()), (0, ())]
        self._after = [[_WON] * len(actions), [_LOST] * len(actions)]

    def state(self, seed: int, plan: Plan) -> int:
        if (won := outcome(self._env, seed, plan)) is not None:
            return _WON if won else _LOST
        name = getattr(self._env.unwrapped, "picture", "") if self.merges else (seed, plan)
        if name not in self._numbers:
            self._numbers[name] = len(self._ways)
            self._ways.append((seed, plan))
            self._after.append([_UNKNOWN] * len(self._actions))
        return self._numbers[name]

    def successors(self, states: np.ndarray) -> np.ndarray:
        """[plans, tasks] -> [plans * actions, tasks]."""
        for number in np.flatnonzero(np.bincount(states.ravel())).tolist():
            if self._after[number][0] == _UNKNOWN:
                seed, plan = self._ways[number]
                self._after[number] = [
                    self.state(seed, (*plan, action)) for action in self._actions
                ]
        after = np.array(self._after, dtype=np.int32)[states]
        return np.reshape(after.transpose(0, 2, 1), (-1, states.shape[1]))
