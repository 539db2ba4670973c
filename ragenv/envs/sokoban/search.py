"""Breadth-first search backwards from the solved position.

Going backwards (the player pulls boxes) meets only positions that can be won, so the generator and
the oracle share it. Player cells are handled as one set per box layout, a whole set at a time.
"""

from collections.abc import Iterator

from ragenv.envs.sokoban.board import DIRECTIONS, Board, cells

Layer = dict[int, int]
"""Box layout -> the player cells from which it takes a given number of moves to win."""

SOLVE_BUDGET = 200_000


def layers(width: int, floor: int, targets: int, budget: int, beam: int = 0) -> Iterator[Layer]:
    """Yield the positions 0, 1, 2, ... moves from a win, until `budget` layouts were expanded.

    With a `beam`, the search then goes on from only that many layouts per layer, those with the
    most boxes off their targets. Its positions are still won in that many moves, or in fewer.
    """
    layer = {targets: floor & ~targets}
    seen = dict(layer)
    while layer:
        yield layer
        budget -= len(layer)
        if budget < 0:
            # Fewest boxes on targets first, and among those the most player cells.
            ranked = sorted(layer, key=lambda b: ((b & targets).bit_count(), -layer[b].bit_count()))
            layer = {boxes: layer[boxes] for boxes in ranked[:beam]}
        reached: Layer = {}
        for boxes, players in layer.items():
            free = floor & ~boxes
            walked = (players << 1 | players >> 1 | players << width | players >> width) & free
            reached[boxes] = reached.get(boxes, 0) | walked
            # A pull needs a box on one side of the player and a free cell on the other. With the
            # player at 7 and stride 1, the box at 6 moves to 7 and the player steps back to 8.
            for stride in (1, width):
                for cell in cells(players & (boxes << stride) & (free >> stride)):
                    pulled = boxes ^ (1 << cell) ^ (1 << (cell - stride))
                    reached[pulled] = reached.get(pulled, 0) | (1 << (cell + stride))
                for cell in cells(players & (boxes >> stride) & (free << stride)):
                    pulled = boxes ^ (1 << cell) ^ (1 << (cell + stride))
                    reached[pulled] = reached.get(pulled, 0) | (1 << (cell - stride))
        layer = {}
        for boxes, players in reached.items():
            known = seen.get(boxes, 0)
            if players & ~known:
                layer[boxes] = players & ~known
                seen[boxes] = known | players


def contains(layer: Layer, board: Board) -> bool:
    return bool((layer.get(board.boxes, 0) >> board.player) & 1)


def solve(board: Board, budget: int = SOLVE_BUDGET) -> list[str] | None:
    """A shortest win, or None if there is none or the budget runs out first."""
    nearer: list[Layer] = []
    for layer in layers(board.width, board.floor, board.targets, budget):
        if contains(layer, board):
            break
        nearer.append(layer)
    else:
        return None
    moves = []
    for layer in reversed(nearer):
        moves.append(next(move for move in DIRECTIONS if contains(layer, board.move(move))))
        board = board.move(moves[-1])
    return moves
