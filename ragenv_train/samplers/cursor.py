"""A sequence that is being sampled, and the interface of the caches that compute such sequences."""

import copy
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from ragenv.chat.message import PlacedImages
from ragenv_train.models.layout import prefix_keys, shared_length


class Cursor:
    """A growing sequence, `ids[:length]`, whose first `computed` tokens are in the cache."""

    def __init__(self, prompt: Sequence[int], images: PlacedImages = ()) -> None:
        self.ids = np.fromiter(prompt, np.int64, len(prompt))
        self.images = images
        self.keys = prefix_keys(self.ids, images)
        """Sequences share a prefix as far as these are equal. A sampled token's key is its id."""
        self.length = len(prompt)
        self.computed = 0
        self.nodes = np.empty_like(self.ids)
        """In a prefix tree, the node of each computed token."""
        self.slot: int | None = None
        """Its place among the sequences that are being decoded together, if it has one."""

    def fork(self, room: int) -> "Cursor":
        """A copy to which `room` tokens can be added."""
        fork = copy.copy(self)
        spare = np.empty(room, dtype=np.int64)
        fork.ids = np.concatenate([self.ids, spare])
        fork.keys = fork.ids if self.keys is self.ids else np.concatenate([self.keys, spare])
        fork.nodes = np.concatenate([self.nodes, spare])
        return fork

    def extend(self, ids: Sequence[int]) -> None:
        self.ids[self.length : self.length + len(ids)] = ids
        if self.keys is not self.ids:
            self.keys[self.length : self.length + len(ids)] = ids
        self.length += len(ids)

    def forget(self) -> None:
        """The cache no longer has any of it."""
        self.computed = 0
        self.slot = None

    def shared_length(self, other: "Cursor") -> int:
        return shared_length(self.keys[: self.length], other.keys[: other.length])


class Cache(Protocol):
    """Computes sequences, and keeps at most a fixed number of their tokens."""

    def advance(self, cursors: Sequence[Cursor]) -> dict[Cursor, int]:
        """Compute more of some sequences. Returns those that are now whole, each with its state.

        Sequences with equal states are equal. The states hold until the next call.
        """
        ...

    def hidden(self, states: list[int]) -> Tensor:
        """The hidden state [H] of the last token, for each of `states`."""
        ...


def longest_first(cursors: Sequence[Cursor]) -> list[Cursor]:
    """The order in which sequences get room. Episodes near their end go first, and then free theirs."""
    return sorted(cursors, key=lambda cursor: -cursor.length)


def first_half(cursors: list[Cursor]) -> list[Cursor]:
    return cursors[: (len(cursors) + 1) // 2]
