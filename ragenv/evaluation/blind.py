"""Searches for the fixed sequence of listed actions that wins the most training tasks."""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, cast

import numpy as np

from ragenv.console.progress import counting
from ragenv.envs.gym.env import GymEnv
from ragenv.envs.gym.table import Table
from ragenv.envs.sokoban.board import Board
from ragenv.envs.sokoban.env import SokobanEnv
from ragenv.rollout.game import Game, listed_spelling

Plan = tuple[str, ...]

_UNKNOWN, _WON, _LOST = -1, 0, 1
_MANY_TASKS = 1500
_REPEATED_MOVES = 10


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
    """Find the plan that wins most. `game` must have been reset."""
    env = game.env
    if not isinstance(env, GymEnv):
        return _search(game, first_seed, actions, length)
    if env.table and env.deterministic:
        return _search(game, first_seed, env.names, length)
    if env.table:
        starts = []
        for seed in range(first_seed, first_seed + _MANY_TASKS):
            game.reset(seed)
            starts.append(env.state_in_table)
        return tuple(env.names[index] for index in env.table.blind_plan(starts, length))
    # Its episodes are long, and replaying each of them would cost the square of their length.
    plan = _search(game, first_seed, env.names, min(length, _REPEATED_MOVES))
    return tuple(itertools.islice(itertools.cycle(plan), length))


def _search(game: Game, first_seed: int, actions: Sequence[str], length: int) -> Plan:
    """`states[p, t]` is the state in which plan p leaves task t."""
    graph = _graph_for(game, actions, length)
    # Where equal states can be recognised, a wide beam meets few new ones.
    task_count, width = (_MANY_TASKS, 2000) if graph.merges_states else (200, 6)
    starts = Counter(map(graph.start, range(first_seed, first_seed + task_count)))
    weights = np.array(list(starts.values()))
    states = np.array([list(starts)], dtype=np.int32)
    plans: list[Plan] = [()]
    for _ in counting("Searching", range(length), "moves ahead"):
        candidates = graph.successors(states)
        # Plans that leave every task in the same state are as good as one another.
        distinct = np.array(list({row.tobytes(): n for n, row in enumerate(candidates)}.values()))
        wins = (candidates[distinct] == _WON) @ weights
        kept = distinct[np.argsort(-wins, kind="stable")[:width]]
        plans = [(*plans[n // len(actions)], actions[n % len(actions)]) for n in kept]
        states = candidates[kept]
    return plans[0]


class _Graph:
    """The states that have been met, by number. `_WON` and `_LOST` lead only to themselves.

    An environment cannot be copied, so each state is reached by playing its task from the start.
    """

    def __init__(self, game: Game, actions: Sequence[str]) -> None:
        self._game, self._actions = game, actions
        self.merges_states = bool(game.env.deterministic and game.picture)
        self._numbers: dict[Hashable, int] = {}
        self._places: dict[int, Any] = {}  # For each state, what `after` needs to go on from it.
        self._next = [[_WON] * len(actions), [_LOST] * len(actions)]  # [state][action]

    def start(self, seed: int) -> int:
        return self._reach(seed, ())

    def after(self, place: Any, action: str) -> int:
        seed, plan = place
        return self._reach(seed, (*plan, action))

    def successors(self, states: np.ndarray) -> np.ndarray:
        """[plans, tasks] -> [plans * actions, tasks]. With 4 actions, row 9 is plan 2, then action 1."""
        for number in np.flatnonzero(np.bincount(states.ravel())).tolist():  # A faster np.unique.
            if self._next[number][0] == _UNKNOWN:
                place = self._places[number]
                self._next[number] = [self.after(place, action) for action in self._actions]
        after = np.array(self._next, dtype=np.int32)[states]  # [plans, tasks, actions]
        return np.reshape(after.transpose(0, 2, 1), (-1, states.shape[1]))

    def _reach(self, seed: int, plan: Plan) -> int:
        if (won := plan_wins(self._game, seed, plan)) is not None:
            return _WON if won else _LOST
        key = self._game.env.picture if self.merges_states else (seed, plan)
        return self._number(key, place=(seed, plan))

    def _number(self, key: Hashable, place: Any) -> int:
        if key not in self._numbers:
            self._numbers[key] = number = len(self._next)
            self._places[number] = place
            self._next.append([_UNKNOWN] * len(self._actions))
        return self._numbers[key]


class _SokobanGraph(_Graph):
    """The same graph, made many times faster: a board is its whole state, so no task is replayed."""

    def start(self, seed: int) -> int:
        self._game.reset(seed)
        board = cast(SokobanEnv, self._game.env).board
        return self._number(board, place=board)

    def after(self, place: Board, action: str) -> int:
        board = place.move(action)
        return _WON if board.solved else self._number(board, place=board)


class _TableGraph(_Graph):
    """The same graph for a game without chance that lists its transitions. No task is replayed."""

    def __init__(self, game: Game, actions: Sequence[str], table: Table) -> None:
        super().__init__(game, actions)
        self._table, self.merges_states = table, True

    def start(self, seed: int) -> int:
        self._game.reset(seed)
        state = cast(GymEnv, self._game.env).state_in_table
        return self._number(state, place=state)

    def after(self, place: int, action: str) -> int:
        state, won = self._table.after(place, self._actions.index(action))
        return self._number(state, place=state) if won is None else _WON if won else _LOST


def _graph_for(game: Game, actions: Sequence[str], length: int) -> _Graph:
    env = game.env
    if isinstance(env, GymEnv) and env.table:
        return _TableGraph(game, actions, env.table)
    # A subclass may have other rules, and a board does not know when its episode is truncated.
    is_plain_sokoban = type(env) is SokobanEnv and length < (env.max_steps or 0)
    return (_SokobanGraph if is_plain_sokoban else _Graph)(game, actions)
