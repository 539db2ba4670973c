"""Where a sampler keeps the keys, values and hidden states of the nodes that it has computed."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class KeyValueStore:
    """Named buffers with a row per node. They grow by doubling, but not past `limit` rows."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._buffers: dict[object, Tensor] = {}

    def write(self, name: object, first: int, rows: Tensor) -> Tensor:
        """Store `rows` for the nodes from `first` on, and return the buffer of all nodes."""
        stop = first + len(rows)
        buffer = self._buffers.get(name)
        if buffer is None or len(buffer) < stop:
            size = min(2 ** stop.bit_length(), self._limit)
            grown = rows.new_empty((size, *rows.shape[1:]))
            if buffer is not None:
                grown[:first] = buffer[:first]
            buffer = self._buffers[name] = grown
        buffer[first:stop] = rows
        return buffer

    def read(self, name: object) -> Tensor:
        return self._buffers[name]

    def keep(self, nodes: NDArray[np.int64]) -> None:
        """Keep the rows of `nodes`, which become the nodes 0, 1, 2 and so on."""
        for buffer in self._buffers.values():
            buffer[: len(nodes)] = buffer[torch.from_numpy(nodes).to(buffer.device)]
