"""Random boards whose shortest solution lies in a given range.

A room is carved by a random walk, and the boxes are pulled off their targets as far as the range of
solution lengths allows. The constants follow RAGEN's generator, to give boards as hard as its own.
"""

import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from ragenv.envs.sokoban.board import DIRECTIONS, Board, cells
from ragenv.envs.sokoban.search import Layer, contains, layers
from ragenv.errors import UsageError
from ragenv.splits import Split
from ragenv.tasks.task_sets import Generated

_WALK_STEPS_PER_SIDE = 1.7
_TURN_PROBABILITY = 0.35
_STAMPS = (  # Each step of the walk clears one of these shapes, as (down, right) offsets.
    ((0, -1), (0, 0), (0, 1)),
    ((-1, 0), (0, 0), (1, 0)),
    ((0, -1), (0, 0), (1, 0)),
    ((0, 1), (0, 0), (1, 0)),
    ((0, -1), (0, 0), (1, -1), (1, 0)),
)
_HEADINGS = tuple(DIRECTIONS.values())
_SEARCH_BUDGET = 20_000
_BEAM = 32
# Settings are accepted if a board turns up within the first effort. A reset may spend a hundred
# times that, so accepted settings do not fail later by bad luck.
_TRIAL_EFFORT = 400_000
_RESET_EFFORT = 100 * _TRIAL_EFFORT


@dataclass(frozen=True)
class BoardGenerator:
    height: int
    width: int
    num_boxes: int
    shortest: int
    longest: int

    def boards(self, rng: random.Random, effort: int) -> Iterator[Board]:
        """Yield boards until `effort` is spent: one unit per carving step and layout searched."""
        steps = int(_WALK_STEPS_PER_SIDE * (self.height + self.width))
        while effort > 0:
            effort -= steps
            floor = self._carve(rng, steps)
            if floor.bit_count() <= 2 * self.num_boxes:
                continue
            targets = sum(1 << cell for cell in rng.sample(list(cells(floor)), self.num_boxes))
            search = layers(self.width, floor, targets, _SEARCH_BUDGET, _BEAM)
            searched = list(islice(search, self.longest + 1))
            effort -= sum(map(len, searched))
            if sum(map(len, searched[: self.shortest - 1])) > _SEARCH_BUDGET:
                continue  # Only the exact part of the search can rule out a shorter solution.
            if board := self._place(rng, floor, targets, searched[self.shortest :]):
                yield board

    def _carve(self, rng: random.Random, steps: int) -> int:
        bottom, right = self.height - 2, self.width - 2
        row, column = rng.randint(1, bottom), rng.randint(1, right)
        heading = rng.choice(_HEADINGS)
        floor = 0
        for _ in range(steps):
            if rng.random() < _TURN_PROBABILITY:
                heading = rng.choice(_HEADINGS)
            row = min(max(row + heading[0], 1), bottom)
            column = min(max(column + heading[1], 1), right)
            for down, across in rng.choice(_STAMPS):
                if 1 <= row + down <= bottom and 1 <= column + across <= right:
                    floor |= 1 << ((row + down) * self.width + column + across)
        return floor

    def _place(
        self, rng: random.Random, floor: int, targets: int, in_range: list[Layer]
    ) -> Board | None:
        """Choose among the positions in range one whose boxes are farthest from the targets."""
        starts: Layer = {}  # Nothing may start on a target.
        for layer in in_range:
            for boxes, players in layer.items():
                if not boxes & targets and players & ~targets:
                    starts.setdefault(boxes, players & ~targets)
        if not starts:
            return None
        spreads = {boxes: self._spread(boxes, targets) for boxes in starts}
        farthest = max(spreads.values())
        boxes = rng.choice([boxes for boxes, spread in spreads.items() if spread == farthest])
        player = rng.choice(list(cells(starts[boxes])))
        board = Board(self.height, self.width, floor, targets, boxes, player)
        if rng.random() < (0.8 if farthest == 1 else 0.5):
            wandered = _wander(rng, board)
            if any(contains(layer, wandered) for layer in in_range):
                return wandered
        return board

    def _spread(self, boxes: int, targets: int) -> int:
        """The summed distance from each box to its nearest target."""
        target_places = [divmod(cell, self.width) for cell in cells(targets)]
        box_places = (divmod(cell, self.width) for cell in cells(boxes))
        return sum(min(abs(r - y) + abs(c - x) for y, x in target_places) for r, c in box_places)


@functools.lru_cache(maxsize=64)
def generated(generator: BoardGenerator, split: Split | None) -> Generated[Board]:
    """The boards of a split. Settings that give none are refused now, and not at some reset."""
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
    trial = Generated(functools.partial(generator.boards, effort=_TRIAL_EFFORT), split, remedy)
    trial.draw(0)
    return Generated(functools.partial(generator.boards, effort=_RESET_EFFORT), split, remedy)


def _wander(rng: random.Random, board: Board) -> Board:
    """Walk one to three cells without pushing, so that the first move is not always a push."""
    visited = {board.player}
    for _ in range(3):
        moved = [board.move(direction) for direction in DIRECTIONS]
        options = [to for to in moved if to.boxes == board.boxes and to.player not in visited]
        if not options:
            break
        board = rng.choice(options)
        visited.add(board.player)
        if rng.random() < 0.5:
            break
    return board
