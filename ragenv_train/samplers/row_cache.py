"""Sampling from models that cannot run on prefix trees, such as those with recurrent layers."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ragenv_train.models.backbone import Backbone
from ragenv_train.models.layout import Branch
from ragenv_train.samplers.cursor import Cursor, first_half, longest_first

logger = logging.getLogger(__name__)

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # It differs by version and model.
_PROBE_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # As a share of the states' size.


class RowCache:
    """The model's own cache, with a row per reply, padded on the left. It holds `limit` tokens.

    A group's prompt is computed once, and its row is then repeated. Each turn computes its whole
    prompt, because a recurrent state cannot be cut back to an earlier token. Without
    `tokens_per_pass`, it does so in one pass.
    """

    def __init__(self, backbone: Backbone, limit: int, tokens_per_pass: int | None) -> None:
        self._backbone = backbone
        self._limit = limit
        self._tokens_per_pass = tokens_per_pass
        self._arguments = inspect.signature(backbone.model.forward).parameters
        self._cache_argument = next((n for n in _CACHE_ARGUMENTS if n in self._arguments), "")
        kinds = getattr(backbone.model.config.get_text_config(), "layer_types", None)
        self._attends = set(kinds or ()) != {"linear_attention"}
        self._cache: Any = None
        self._mask = self._hidden = torch.empty(0, 0)
        self._most_rows = 0  # Since the last prompts were computed.

    def advance(self, cursors: Sequence[Cursor]) -> dict[Cursor, int]:
        """Rows cannot be added to a cache. So when half have finished, all start anew together."""
        batch = [cursor for cursor in cursors if cursor.slot is not None]
        if not batch or (len(batch) < len(cursors) and 2 * len(batch) <= self._most_rows):
            batch = longest_first(cursors)
            batch = self._that_fit(batch, width=batch[0].length)
            self._prefill(batch)
        else:
            batch = self._that_fit(batch, width=self._mask.shape[1] + 1)
            self._decode(batch)
        for cursor in cursors:
            cursor.slot = None
        for row, cursor in enumerate(batch):
            cursor.slot = row
        return {cursor: row for row, cursor in enumerate(batch) if cursor.computed == cursor.length}

    def hidden(self, states: list[int]) -> Tensor:
        return self._hidden[states]

    def _that_fit(self, batch: list[Cursor], width: int) -> list[Cursor]:
        while len(batch) > 1 and len(batch) * width > self._limit:
            batch = first_half(batch)
            self._most_rows = len(batch)
        return batch

    def _prefill(self, batch: list[Cursor]) -> None:
        rows = [torch.from_numpy(cursor.ids[: cursor.length]) for cursor in batch]
        ids = nn.utils.rnn.pad_sequence(rows, True, padding_value=-1, padding_side="left")
        ids = ids.to(self._backbone.device)
        self._cache = None
        self._mask = ids[:, :0]
        self._most_rows = len(batch)
        columns_per_pass = max(1, (self._tokens_per_pass or ids.numel()) // len(batch))
        for columns in ids.split(columns_per_pass, dim=1):
            self._mask = torch.cat([self._mask, (columns >= 0).long()], dim=1)
            self._compute(columns.clamp(min=0))
        for cursor in batch:
            cursor.computed = cursor.length

    def _decode(self, batch: list[Cursor]) -> None:
        """Compute one more token of each row. Rows [0, 0, 2] repeat the first and drop the second."""
        device = self._backbone.device
        rows = [cursor.slot for cursor in batch]
        if rows != list(range(len(self._mask))):
            kept = torch.tensor(rows).to(device)
            self._cache.reorder_cache(kept)
            self._mask = self._mask[kept]
        self._mask = nn.functional.pad(self._mask, (0, 1), value=1)
        self._most_rows = max(self._most_rows, len(batch))
        ids = np.array([[cursor.ids[cursor.computed]] for cursor in batch])
        self._compute(torch.from_numpy(ids).to(device))
        for cursor in batch:
            cursor.computed += 1

    def _compute(self, ids: Tensor) -> None:
        new = slice(-ids.shape[1], None)
        mask = self._mask if self._attends else self._mask[:, new]  # Mamba sees only new tokens.
        given = {self._cache_argument: self._cache}
        if "position_ids" in self._arguments:
            given["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, new]
        with self._backbone.autocast():
            output = self._backbone.model(ids, attention_mask=mask, use_cache=True, **given)
        self._cache = output[self._cache_argument]
        self._hidden = output.last_hidden_state[:, -1].clone()


class NoCache:
    """Computes whole rows again for every token. It is for a model whose own cache does not work."""

    def __init__(self, backbone: Backbone, tokens_per_pass: int) -> None:
        self._backbone = backbone
        self._tokens_per_pass = tokens_per_pass
        self._hidden = torch.empty(0, 0)

    def advance(self, cursors: Sequence[Cursor]) -> dict[Cursor, int]:
        batch = longest_first(cursors)
        batch = batch[: max(1, self._tokens_per_pass // batch[0].length)]
        self._hidden = self._backbone(
            [Branch(each.ids[: each.length], each.nodes, each.length - 1) for each in batch]
        )
        return {cursor: row for row, cursor in enumerate(batch)}

    def hidden(self, states: list[int]) -> Tensor:
        return self._hidden[states]


@torch.inference_mode()
def own_cache_works(backbone: Backbone, splits_prompts: bool = False) -> bool:
    """Whether padded, repeated and dropped rows of the model's cache give what whole rows do."""
    cache = RowCache(backbone, limit=1000, tokens_per_pass=12 if splits_prompts else None)
    prompts = [Cursor(range(11, 11 + length)) for length in (12, 7, 3)]
    try:
        cache.advance(prompts)
        replies = [prompt.fork(2) for prompt in (prompts[2], prompts[0], prompts[2])]
        for first_token in (31, 41):
            for token, reply in enumerate(replies, first_token):
                reply.extend([token])
            found = cache.hidden(list(cache.advance(replies).values())).float()
    except Exception:  # Each model fails in its own way.
        logger.debug("The cache probe failed.", exc_info=True)
        return False
    expected = backbone([Branch(each.ids, each.nodes, each.length - 1) for each in replies]).float()
    error = (found - expected).norm() / expected.norm()
    return float(error) <= _PROBE_TOLERANCE[backbone.dtype]
