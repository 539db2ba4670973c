"""Plans many decoding steps at once, so that no step plans or copies what came before it.

The replies are put into blocks of close relatives, and each block's keys and values are gathered once,
with spare columns after them. Each step then fills one column per reply. Here are the columns of a
block of two replies, a and b, that share the prompt P, after two steps:

    columns   P P P a b a b . . . .
    a sees    x x x x . x .
    b sees    x x x . x . x
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from ragenv_train.models.layout import Branch, TreeLayout, aligned, lay_out
from ragenv_train.models.store import KeyValueStore
from ragenv_train.samplers.cursor import Cursor

# A block's replies read their shared prefix once, but each pays for the others' columns.
_REPLIES_PER_BLOCK = {"cpu": 8, "cuda": 16}
_MIN_STEPS = 32


def steps_per_plan(cursors: Sequence[Cursor]) -> int:
    """A plan's cost grows with the sequences' length, so a plan for long ones lasts longer."""
    steps = max(_MIN_STEPS, max(cursor.length for cursor in cursors) // 16)
    return min(steps, max(len(cursor.ids) - cursor.length for cursor in cursors))


class DecodingPlan:
    """B blocks of Q replies. Reply q of block b has the slot b * Q + q."""

    def __init__(
        self, cursors: Sequence[Cursor], store: KeyValueStore, device: torch.device
    ) -> None:
        """Each of `cursors` must have one token that is not computed. They get their slots."""
        last_computed = [
            Branch(
                cursor.ids[: cursor.computed], cursor.nodes[: cursor.computed], cursor.computed - 1
            )
            for cursor in cursors
        ]
        layout = lay_out(last_computed, device, max_queries=_REPLIES_PER_BLOCK[device.type])
        for cursor, slot in zip(cursors, layout.slots.tolist(), strict=True):
            cursor.slot = slot
        self.replies = len(cursors)
        self.steps_left = steps_per_plan(cursors)
        self._store = store
        self._blocks, self._size, self._filled = layout.visible.shape
        spare = (0, aligned(self.steps_left * self._size))
        self._keys = nn.functional.pad(layout.keys, spare)
        self._key_depths = nn.functional.pad(layout.key_depths, spare)
        self._visible = nn.functional.pad(layout.visible, spare)
        self._own_column = torch.eye(self._size, dtype=torch.bool, device=device)
        self._copies: dict[object, Tensor] = {}
        self._copied = 0  # Columns.

    @property
    def tokens(self) -> int:
        """For how many tokens it will hold a copy of the keys and values."""
        return self._keys.numel()

    def step(self, cursors: Sequence[Cursor], new: Sequence[Cursor]) -> TreeLayout | None:
        """Add the last node of each of `cursors`. Returns the pass that computes those of `new`.

        The others' nodes are in the store already, or are also the last node of one of `new`.
        """
        nodes, depths, queries = np.zeros((3, self._blocks * self._size), dtype=np.int64)
        slots = np.array([cursor.slot for cursor in cursors], dtype=np.int64)
        nodes[slots] = [cursor.nodes[cursor.length - 1] for cursor in cursors]
        depths[slots] = [cursor.length - 1 for cursor in cursors]
        new_slots = np.array([cursor.slot for cursor in new], dtype=np.int64)
        queries[new_slots] = np.arange(len(new))  # What the other slots compute is never read.

        device = self._keys.device
        tables = torch.from_numpy(np.stack([nodes, depths, queries])).to(device)
        tables = tables.view(3, self._blocks, self._size)
        columns = slice(self._filled, self._filled + self._size)
        self._keys[:, columns] = tables[0]
        self._key_depths[:, columns] = tables[1]
        self._visible[:, :, columns] = self._own_column
        self._filled += self._size
        self.steps_left -= 1
        if not new:
            return None

        width = aligned(self._filled)
        uncopied, self._copied = slice(self._copied, self._filled), self._filled
        return _StepLayout(
            positions=torch.from_numpy(depths[new_slots]).to(device),
            queries=tables[2],
            slots=torch.from_numpy(new_slots).to(device),
            # The first pass also fills the spare columns, as a masked NaN would still spread.
            keys=self._keys[:, uncopied] if self._copies else self._keys,
            key_depths=self._key_depths[:, :width],
            visible=self._visible[:, :, :width],
            first_node=int(nodes[new_slots[0]]),
            store=self._store,
            uncopied=uncopied,
            copies=self._copies,
        )


@dataclass(kw_only=True)
class _StepLayout(TreeLayout):
    """`keys` are only those of the columns `uncopied`. `copies` has the earlier ones."""

    uncopied: slice
    copies: dict[object, Tensor] = field(repr=False)

    def with_ancestors(self, name: object, rows: Tensor) -> Tensor:
        columns = super().with_ancestors(name, rows)
        if name in self.copies:
            self.copies[name][:, :, self.uncopied] = columns
        else:
            self.copies[name] = columns
        return self.copies[name][:, :, : self.visible.shape[-1]]
