"""Where an environment's boards come from: the generator or a level file, within one split."""

import functools
import random
from pathlib import Path
from typing import NamedTuple

from ragenv.envs.sokoban.board import Board
from ragenv.envs.sokoban.generator import Generator
from ragenv.envs.sokoban.levels import read_levels
from ragenv.errors import UsageError
from ragenv.splits import Split, split_of, task_id

# Settings are accepted if a board turns up within the first effort. A reset may spend a hundred
# times that, so accepted settings do not fail later by bad luck.
_TRIAL_EFFORT = 400_000
_RESET_EFFORT = 100 * _TRIAL_EFFORT


class Task(NamedTuple):
    id: str
    board: Board


@functools.lru_cache(maxsize=1024)  # The members of a group all ask for the same board.
def generated_task(
    generator: Generator, split: Split, seed: int, effort: int = _RESET_EFFORT
) -> Task:
    for board in generator.boards(random.Random(seed), effort):
        name = task_id(board.canonical())
        if split_of(name) == split:
            return Task(name, board)
    raise UsageError(
        f"Found no {split} board with size=({generator.height}, {generator.width}), "
        f"num_boxes={generator.num_boxes} and solution_length=({generator.shortest}, "
        f"{generator.longest}). Raise size, lower num_boxes or widen solution_length."
    )


def check_feasible(generator: Generator, split: Split) -> None:
    inside = (generator.height - 2) * (generator.width - 2)
    if inside <= 2 * generator.num_boxes or max(generator.height, generator.width) < 5:
        raise UsageError(
            f"size=({generator.height}, {generator.width}) is too small for "
            f"num_boxes={generator.num_boxes}: inside the outer wall there must be a cell for the "
            "player, each box and each target, and three in a line for a push."
        )
    generated_task(generator, split, 0, _TRIAL_EFFORT)


def file_tasks(path: Path, split: Split | None) -> tuple[Task, ...]:
    tasks = _select(read_levels(path), split)
    if not tasks:
        raise UsageError(f"None of the levels in {path} falls in the {split} split; add levels.")
    return tasks


@functools.lru_cache(maxsize=8)
def _select(boards: tuple[Board, ...], split: Split | None) -> tuple[Task, ...]:
    tasks = (Task(task_id(board.canonical()), board) for board in boards)
    return tuple(task for task in tasks if split in (None, split_of(task.id)))
