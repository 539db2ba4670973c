"""Draws a grid as an image. The grid is in the notation of `TextEnv.picture`."""

import functools

import numpy as np

from ragenv.images import Pixels

TILE = 16
"""The pixels along each side of a cell."""


def draw(grid: str) -> Pixels:
    """An RGB image of shape [rows * TILE, columns * TILE, 3]."""
    tiles = np.array([list(map(_tile, row)) for row in grid.split("\n")])
    rows, columns = tiles.shape[:2]
    return tiles.swapaxes(1, 2).reshape(rows * TILE, columns * TILE, 3)


@functools.cache
def _tile(symbol: str) -> Pixels:
    y, x = np.abs(np.indices((TILE, TILE)) - (TILE - 1) / 2)
    square = np.maximum(x, y)
    tile = np.full((TILE, TILE, 3), (236, 232, 222), dtype=np.uint8)
    if symbol == "#":
        tile[:] = (62, 66, 78)
        tile[square < 7] = (84, 90, 104)
    if symbol in "ox":
        tile[np.hypot(x, y) < 7.5] = (20, 24, 36)
    if symbol in ".+*":
        tile[(square > 6) | (x + y < 3)] = (208, 62, 62)
    if symbol in "$*":
        tile[square < 6] = (72, 158, 92) if symbol == "*" else (202, 146, 62)
    if symbol in "@+x":
        tile[np.hypot(x, y) < 5] = (52, 110, 206)
    return tile
