"""One Sokoban move on a 6x6 board with one box. The moves are random, and resets are not timed."""

import argparse
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import gymnasium

from benchmarks.speed.work import Done
from ragenv.errors import require

_BOARDS, _MOVES = 500, 10


def ragenv(args: argparse.Namespace) -> Iterator[Done]:
    return _play(lambda: gymnasium.make("ragenv:ragenv/Sokoban-v0"), "{}", args.repeats)


def gem(args: argparse.Namespace) -> Iterator[Done]:
    kind = require("gem.envs.game_env.sokoban", "bench").SokobanEnv
    return _play(lambda: kind(dim_room=(6, 6), num_boxes=1), "\\boxed{{{}}}", args.repeats)


def _play(make: Callable[[], Any], form: str, repeats: int) -> Iterator[Done]:
    """Every repeat has new seeds. ragenv does not draw a position twice, as when a move is blocked."""
    rng, actions = Random(0), [form.format(move) for move in ("up", "down", "left", "right")]
    games = [(make(), rng.choices(actions, k=_MOVES)) for _ in range(_BOARDS * (repeats + 1))]
    for seed, (env, _) in enumerate(games):
        env.reset(seed=seed)
    for first in range(0, len(games), _BOARDS):
        calls = 0
        for env, moves in games[first : first + _BOARDS]:
            for move in moves:
                calls += 1
                if env.step(move)[2]:
                    break
        yield Done(calls, f"{calls} moves")
