"""Where an environment's boards come from: the generator or a level file."""

import functools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ragenv.envs.sokoban.board import Board
from ragenv.envs.sokoban.generator import Generator
from ragenv.envs.sokoban.levels import read_levels
from ragenv.errors import UsageError
from ragenv.splits import Split, task_id
from ragenv.tasks.sources import Generated

# Settings are accepted if a board turns up within the first effort. A reset may spend a hundred
# times that, so accepted settings do not fail later by bad luck.
_TRIAL_EFFORT = 400_000
_RESET_EFFORT = 100 * _TRIAL_EFFORT


class Task(NamedTuple):
    id: str
    board: Board


@functools.lru_cache(maxsize=64)
def generated(generator: Generator, split: Split | None) -> Generated[Task]:
    size = f"size=({generator.height}, {generator.width})"
    inside = (generator.height - 2) * (generator.width - 2)
    if inside <= 2 * generator.num_boxes or max(generator.height, generator.width) < 5:
        raise UsageError(
            f"{size} is too small for num_boxes={generator.num_boxes}: inside the outer wall there "
            "must be a cell for the player, each box and each target, and three in a line for a "
            "push."
        )
    remedy = (
        f"with {size}, num_boxes={generator.num_boxes} and solution_length=({generator.shortest}, "
        f"{generator.longest}). Raise size, lower num_boxes or widen solution_length."
    )
    Generated(functools.partial(_draw, generator, _TRIAL_EFFORT), split, remedy).draw(0)
    return Generated(functools.partial(_draw, generator, _RESET_EFFORT), split, remedy)


def level_tasks(path: str) -> tuple[Task, ...]:
    return _named(read_levels(Path(path)))


@functools.lru_cache(maxsize=8)
def _named(boards: tuple[Board, ...]) -> tuple[Task, ...]:
    return tuple(Task(task_id(board.canonical()), board) for board in boards)


def _draw(generator: Generator, effort: int, rng: random.Random) -> Iterator[Task]:
    return (Task(task_id(board.canonical()), board) for board in generator.boards(rng, effort))
