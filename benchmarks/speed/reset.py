"""A new 6x6 Sokoban board with one box, from a seed that was not used before."""

import argparse
import itertools
from collections.abc import Callable, Iterator

import gymnasium

from benchmarks.speed.work import Done
from ragenv.errors import require

_BOARDS = 500


def ragenv(args: argparse.Namespace) -> Iterator[Done]:
    env = gymnasium.make("ragenv:ragenv/Sokoban-v0")
    return _resets(lambda seed: env.reset(seed=seed))


def textarena(args: argparse.Namespace) -> Iterator[Done]:
    env = require("textarena.envs.Sokoban.env", "bench").SokobanEnv(dim_room=(6, 6), num_boxes=1)
    return _resets(lambda seed: env.reset(num_players=1, seed=seed))


def _resets(reset: Callable[[int], object]) -> Iterator[Done]:
    for first in itertools.count(0, _BOARDS):
        for seed in range(first, first + _BOARDS):
            reset(seed)
        yield Done(_BOARDS)
