"""Draws a board as an RGB array."""

import numpy as np
from numpy.typing import NDArray

from ragenv.envs.sokoban.board import NOTATION, Board

TILE = 16


def _tile(symbol: str) -> NDArray[np.uint8]:
    y, x = np.abs(np.indices((TILE, TILE)) - (TILE - 1) / 2)
    square = np.maximum(x, y)
    tile = np.full((TILE, TILE, 3), (236, 232, 222), dtype=np.uint8)
    if symbol == "#":
        tile[:] = (62, 66, 78)
        tile[square < 7] = (84, 90, 104)
    if symbol in ".+*":
        tile[(square > 6) | (x + y < 3)] = (208, 62, 62)
    if symbol in "$*":
        tile[square < 6] = (72, 158, 92) if symbol == "*" else (202, 146, 62)
    if symbol in "@+":
        tile[np.hypot(x, y) < 5] = (52, 110, 206)
    return tile


_TILES = {symbol: _tile(symbol) for symbol in NOTATION}


def draw(board: Board) -> NDArray[np.uint8]:
    """An image of shape [height * TILE, width * TILE, 3]."""
    return np.vstack([np.hstack([_TILES[symbol] for symbol in row]) for row in board.rows()])
