"""How hard Sokoban boards are: optimal lengths, random play, and the best fixed move string.

python benchmarks/sokoban_baselines.py
"""

import argparse
from statistics import fmean

import gymnasium
import numpy as np
from numpy.typing import NDArray

from ragenv.config import EnvSettings, StreamSettings
from ragenv.envs.sokoban.board import DIRECTIONS, Board
from ragenv.envs.sokoban.search import solve
from ragenv.rollout import EnvStateManager
from ragenv.splits import Split

ENV_ID = "ragenv/Sokoban-v0"
MOVES = list(DIRECTIONS)
WON = 0


class Boards:
    """The boards of a run's stream, as one table: `after[move, position]`. Position 0 is a win."""

    def __init__(self, split: Split, count: int, first_seed: int) -> None:
        stream = StreamSettings(groups=count, first_seed=first_seed)
        with EnvStateManager({"sokoban": EnvSettings(id=ENV_ID)}, stream, split=split) as manager:
            seeds = [seed for _, seed in manager.tasks(0)]
        env = gymnasium.make(ENV_ID, split=split)
        positions: list[Board] = []
        for seed in seeds:
            env.reset(seed=seed)
            positions.append(env.get_wrapper_attr("board"))
        self.optimal = fmean(len(solve(board) or ()) for board in positions)
        self.starts = np.arange(1, len(positions) + 1)
        numbers: dict[Board, int] = {}
        table = [[WON] * len(MOVES)]
        for board in positions:  # Grows as new positions are met.
            reached = [board.move(move) for move in MOVES]
            for new in reached:
                if not new.solved and new not in numbers:
                    positions.append(new)
                    numbers[new] = len(positions)
            table.append([numbers.get(new, WON) for new in reached])
        self.after = np.array(table).T.copy()

    def random_success(self, budget: int) -> float:
        """The exact chance that uniformly random moves win."""
        chance = (np.arange(self.after.shape[1]) == WON).astype(float)
        for _ in range(budget):
            chance = chance[self.after].mean(axis=0)
        return float(chance[self.starts].mean())

    def fixed_success(self, moves: list[int]) -> float:
        positions = self.starts
        for move in moves:
            positions = self.after[move][positions]
        return float(np.mean(positions == WON))

    def best_moves(self, positions: NDArray[np.int64], budget: int) -> tuple[int, list[int]]:
        """The most wins of any move string, and that string, by trying them all."""
        if not budget:
            return len(positions) - int(np.count_nonzero(positions)), []
        tried = [self.best_moves(after[positions], budget - 1) for after in self.after]
        return max((wins, [move, *rest]) for move, (wins, rest) in enumerate(tried))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moves", type=int, default=10, help="the action budget")
    budget = parser.parse_args().moves
    tuning = Boards("train", 2000, 0)
    _, blind = tuning.best_moves(tuning.starts, budget)
    print("Best fixed moves, on other training boards:", *(MOVES[move] for move in blind))
    print(f"{'boards':<12}{'optimal':>8}{'random':>8}{'fixed':>8}")
    streams = {"2000 train": Boards("train", 2000, 10_000), "256 val": Boards("val", 256, 123)}
    for name, boards in streams.items():
        chance, fixed = boards.random_success(budget), boards.fixed_success(blind)
        print(f"{name:<12}{boards.optimal:>8.2f}{chance:>8.1%}{fixed:>8.1%}")


if __name__ == "__main__":
    main()
