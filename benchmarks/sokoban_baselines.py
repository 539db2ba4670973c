"""How hard Sokoban boards are: optimal lengths, random play, and the best fixed move string.

python benchmarks/sokoban_baselines.py
"""

import argparse
import random
from collections.abc import Callable, Sequence
from statistics import fmean

import gymnasium

from ragenv.config import EnvSettings, StreamSettings
from ragenv.envs.sokoban.board import DIRECTIONS
from ragenv.rollout import EnvStateManager
from ragenv.splits import Split

ENV_ID = "ragenv/Sokoban-v0"
MOVES = list(DIRECTIONS)


class Boards:
    """The boards that a run's stream would hold."""

    def __init__(self, split: Split, count: int, first_seed: int) -> None:
        stream = StreamSettings(groups=count, first_seed=first_seed)
        with EnvStateManager({"sokoban": EnvSettings(id=ENV_ID)}, stream, split=split) as manager:
            self._seeds = [seed for _, seed in manager.tasks(0)]
        self._env = gymnasium.make(ENV_ID, split=split)

    def optimal_length(self) -> float:
        lengths = []
        for seed in self._seeds:
            self._env.reset(seed=seed)
            lengths.append(len(self._env.get_wrapper_attr("solve")()))
        return fmean(lengths)

    def success(self, moves: Callable[[], Sequence[str]]) -> float:
        wins = 0
        for seed in self._seeds:
            self._env.reset(seed=seed)
            wins += any(self._env.step(move)[2] for move in moves())
        return wins / len(self._seeds)


def best_fixed_moves(boards: Boards, budget: int, tries: int, rng: random.Random) -> list[str]:
    """Hill climbing, which changes up to three moves at a time."""
    best, best_success = rng.choices(MOVES, k=budget), 0.0
    for _ in range(tries):
        moves = list(best)
        for _ in range(rng.randint(1, 3)):
            moves[rng.randrange(budget)] = rng.choice(MOVES)
        if (success := boards.success(moves.copy)) >= best_success:
            best, best_success = moves, success
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moves", type=int, default=10, help="the action budget")
    parser.add_argument("--tries", type=int, default=1000, help="move strings to try")
    args = parser.parse_args()
    rng = random.Random(0)
    blind = best_fixed_moves(Boards("train", 1000, 0), args.moves, args.tries, rng)
    print(f"Best fixed moves, found on other training boards: {' '.join(blind)}")
    print(f"{'boards':<12}{'optimal':>8}{'random':>8}{'fixed':>8}")
    streams = {"2000 train": Boards("train", 2000, 10_000), "256 val": Boards("val", 256, 123)}
    for name, boards in streams.items():
        chance = fmean(boards.success(lambda: rng.choices(MOVES, k=args.moves)) for _ in range(20))
        fixed = boards.success(blind.copy)
        print(f"{name:<12}{boards.optimal_length():>8.2f}{chance:>8.1%}{fixed:>8.1%}")


if __name__ == "__main__":
    main()
