"""Computes prompts and draws tokens, in passes of a few fixed shapes.

A CUDA graph always reads and writes the same tensors. So each pass copies its inputs into the runner's
buffers, padded to a power of two. Row 0 of the page table belongs to the padding.

A pass that holds part of an image runs without a graph, since the host puts in the image's features.
Any other pass is one of text. In Qwen-VL, images shift the rotary positions of the text after them.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ragenv.rollout import Sampling
from ragenv_train.kernels import drawing
from ragenv_train.kernels.paged_attention import Queries
from ragenv_train.kernels.paged_cache import PAGE
from ragenv_train.models.policy import Policy
from ragenv_train.models.precision import product_in_fp32
from ragenv_train.models.vision import Tokens
from ragenv_train.samplers.cursor import Cursor
from ragenv_train.samplers.paged.graphs import Graphs
from ragenv_train.samplers.paged.network import Network
from ragenv_train.samplers.paged.pages import Pages

BURST = 8
"""The most tokens that a reply draws between two looks by the host."""

_BLOCK = 16  # A prompt is computed in blocks of this many tokens.
_LEAST_REPLIES = 4  # In a decoding pass, with its padding.

# The rows of the buffer of inputs, which has a column for each token of a pass. Only a model with
# shifted positions has the last row.
_IDS, _POSITIONS, _SEQUENCES, _LAST_POSITIONS, _STEP, _SHIFTS = range(6)


class Runner:
    """A step is one call of `prepare`, and then `draw` or `hidden` for the sequences it returns."""

    def __init__(
        self, policy: Policy, max_replies: int, tokens_per_pass: int, longest: int
    ) -> None:
        """`longest` is a guess at the longest sequence. A longer one has the graphs captured anew."""
        device = policy.backbone.device
        self._policy = policy
        self.network = Network(policy.backbone)
        self.graphs = Graphs(device)
        self._vision = policy.backbone.vision
        self._has_shifts = bool(self._vision and self._vision.processor.has_grid)
        replies = _padded(max_replies, _LEAST_REPLIES)
        zeros = functools.partial(torch.zeros, device=device)
        self._table = zeros(1 + replies, math.ceil(longest / PAGE), dtype=torch.int32)
        columns = max(replies, _padded(tokens_per_pass, _BLOCK))
        self._inputs = zeros(_SHIFTS + self._has_shifts, columns, dtype=torch.int64)
        self._uniforms = zeros(BURST, replies, dtype=torch.float64)
        self._drawn = zeros(BURST, 2, replies, dtype=torch.float64)  # Tokens, and their log-probs.
        self._hidden = zeros(replies, policy.output_layer.in_features)
        self._table_rows: dict[Cursor, int] = {}
        self._reply_shifts: dict[Cursor, int] = {}
        self._tokens_per_pass = tokens_per_pass
        self.reset(0, tokens_per_pass)

    def reset(self, cache_tokens: int, tokens_per_pass: int) -> None:
        """Forget all sequences, and free the cache. The next step takes memory for one of this size."""
        self._pages = Pages(math.ceil(cache_tokens / PAGE))
        if tokens_per_pass < self._tokens_per_pass:  # The larger passes' graphs hold their memory.
            self.graphs.forget()
        self._tokens_per_pass = tokens_per_pass
        self.network.caches.resize(0)

    def try_out_graphs(self) -> None:
        """Run a pass of nothing but padding, to see whether the model can be captured."""
        self.network.caches.resize(1)
        self._inputs.zero_()
        self.graphs.try_out(lambda: self._forward(_LEAST_REPLIES, block=1))

    def prepare(self, cursors: Sequence[Cursor], steps: int) -> list[Cursor]:
        """Compute all but the last token of the first `cursors`, and return those that fit.

        Each has room in the cache for `steps` more tokens.
        """
        if self.network.caches.pages != 1 + self._pages.count:
            self.network.caches.resize(1 + self._pages.count)
        running = self._pages.schedule(cursors, steps)
        self._table_rows = {cursor: row for row, cursor in enumerate(running, start=1)}
        self._send_table(running)
        if self._has_shifts:
            self._reply_shifts = {cursor: self._reply_shift(cursor) for cursor in running}
        if unread := [cursor for cursor in running if cursor.computed < cursor.length - 1]:
            self._prefill(np.concatenate(list(self._blocks(unread)), axis=1))
        for cursor in unread:
            cursor.computed = cursor.length - 1
        return running

    def draw(
        self, cursors: Sequence[Cursor], sampling: Sampling, uniforms: Sequence[Sequence[float]]
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Draw a token for each of a sequence's `uniforms`. Returns tokens and log-probs in that shape.

        The tokens past a reply's end are drawn too, and mean nothing.
        """
        count, steps = len(cursors), len(uniforms[0])
        size, parts = self._send_last_tokens(cursors)
        _send(np.array(uniforms).T, self._uniforms[:steps, :count])
        step = functools.partial(self._drawing_step, size, sampling)
        for _ in range(steps):
            self._run((size, sampling), step, parts)
            parts = []  # A drawn token is never a placeholder.
        tokens, logprobs = self._drawn[:steps, :, :count].cpu().numpy().transpose(1, 2, 0)
        return tokens.astype(np.int64), logprobs.copy()

    def hidden(self, cursors: Sequence[Cursor]) -> Tensor:
        """The hidden state of each sequence's last token. It holds until the next call."""
        size, parts = self._send_last_tokens(cursors)
        output = self._hidden[:size]
        self._run((size, "hidden"), lambda own: output.copy_(self._forward(size, 1, own)), parts)
        return output[: len(cursors)]

    def _run(
        self, name: Hashable, compute: Callable[[list[Tokens]], object], parts: list[Tokens]
    ) -> None:
        if parts:
            compute(parts)
        else:
            self.graphs.run(name, lambda: compute([]))

    def _send_table(self, cursors: Sequence[Cursor]) -> None:
        pages = [self._pages.of(cursor) for cursor in cursors]
        table = np.zeros((len(pages), max(map(len, pages))), dtype=np.int32)
        for row, own in zip(table, pages, strict=True):
            row[: len(own)] = own
        if table.shape[1] > self._table.shape[1]:
            self._table = self._table.new_zeros(len(self._table), 2 * table.shape[1])
            self.graphs.forget()
        _send(table, self._table[1 : 1 + len(table), : table.shape[1]])

    def _blocks(self, cursors: Sequence[Cursor]) -> Iterator[NDArray[np.int64]]:
        """The inputs for each sequence's uncomputed tokens. The last is repeated to fill its block."""
        for cursor in cursors:
            count = math.ceil((cursor.length - 1 - cursor.computed) / _BLOCK) * _BLOCK
            positions = np.minimum(cursor.computed + np.arange(count), cursor.length - 2)
            inputs = np.zeros((len(self._inputs), count), dtype=np.int64)
            inputs[_IDS], inputs[_POSITIONS] = cursor.ids[positions], positions
            inputs[_SEQUENCES] = self._table_rows[cursor]
            if self._has_shifts:
                inputs[_SHIFTS] = self._shifts(cursor, positions)
            yield inputs

    def _shifts(self, cursor: Cursor, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """For tokens of text, the rotary position minus the index in the sequence."""
        assert self._vision
        shifts: NDArray[np.int64] = self._vision.positions(Tokens(cursor.images, indices))[0]
        return shifts - indices

    def _reply_shift(self, cursor: Cursor) -> int:
        """A reply comes after all the images, so its tokens have one shift."""
        if cursor in self._reply_shifts:
            return self._reply_shifts[cursor]
        return int(self._shifts(cursor, np.array([cursor.length]))[0])

    def _prefill(self, inputs: NDArray[np.int64]) -> None:
        most = max(1, self._tokens_per_pass // _BLOCK) * _BLOCK
        for start in range(0, inputs.shape[1], most):
            size, parts = self._send_inputs(inputs[:, start : start + most], least=_BLOCK)
            self._run((size, "prompts"), functools.partial(self._forward, size, _BLOCK), parts)

    def _send_last_tokens(self, cursors: Sequence[Cursor]) -> tuple[int, list[Tokens]]:
        columns = [
            (each.ids[each.length - 1], each.length - 1, self._table_rows[each], len(each.ids) - 1)
            for each in cursors
        ]
        inputs = np.zeros((len(self._inputs), len(cursors)), dtype=np.int64)
        inputs[:_STEP] = np.array(columns).T
        if self._has_shifts:
            inputs[_SHIFTS] = [self._reply_shifts[each] for each in cursors]
        return self._send_inputs(inputs, least=_LEAST_REPLIES)

    def _send_inputs(self, columns: NDArray[np.int64], least: int) -> tuple[int, list[Tokens]]:
        """Pad them with zeros. Returns the padded size, and the pass's parts if it needs them."""
        count = columns.shape[1]
        inputs = np.zeros((len(columns), _padded(count, least)), dtype=np.int64)
        inputs[:, :count] = columns
        _send(inputs, self._inputs[:, : inputs.shape[1]])
        return int(inputs.shape[1]), self._parts(inputs)

    def _parts(self, inputs: NDArray[np.int64]) -> list[Tokens]:
        """A pass's tokens by sequence, with its padding. The list is empty if they are all text."""
        if not self._vision or self._policy.reserved_ids[0] not in inputs[_IDS]:
            return []
        images = {row: cursor.images for cursor, row in self._table_rows.items()}
        runs = np.split(inputs, 1 + np.flatnonzero(np.diff(inputs[_SEQUENCES])), axis=1)
        return [Tokens(images.get(run[_SEQUENCES, 0], ()), run[_POSITIONS]) for run in runs]

    def _forward(self, size: int, block: int, parts: Sequence[Tokens] = ()) -> Tensor:
        inputs = self._inputs[:, :size]
        where = Queries(inputs[_POSITIONS], inputs[_SEQUENCES], self._table, block)
        rotary = where.positions + inputs[_SHIFTS] if self._has_shifts else where.positions
        return self.network(inputs[_IDS], rotary, where, parts)

    def _drawing_step(self, size: int, sampling: Sampling, parts: Sequence[Tokens]) -> None:
        """Draw a token for each reply, and make it the input of the next step."""
        inputs = self._inputs[:, :size]
        step = inputs[_STEP, :1]
        logits, scale = self._logits(self._forward(size, 1, parts), sampling)
        uniforms = self._uniforms.index_select(0, step)[0, :size] if sampling.temperature else None
        tokens, logprobs = drawing.draw(logits, scale, uniforms)
        drawn = torch.stack([tokens.double(), logprobs.double()])
        self._drawn[:, :, :size].index_copy_(0, step, drawn[None])
        inputs[_IDS].copy_(tokens)
        # A reply that has used up its tokens stays at its last position, and so within its pages.
        inputs[_POSITIONS].add_(1).clamp_(max=inputs[_LAST_POSITIONS])
        step.add_(1)

    def _logits(self, hidden: Tensor, sampling: Sampling) -> tuple[Tensor, float]:
        """Logits, and the factor by which they are still to be multiplied."""
        policy = self._policy
        if sampling.truncates or not policy.has_linear_logits:
            return policy.distribution(hidden, sampling).logprobs, 1.0
        weight = policy.output_layer.weight
        logits = product_in_fp32(hidden.to(weight.dtype), weight.T)
        return logits, policy.logit_factor / (sampling.temperature or 1.0)


def _padded(count: int, least: int) -> int:
    return max(least, 1 << (count - 1).bit_length())


def _send(values: NDArray[np.generic], buffer: Tensor) -> None:
    """The host does not wait for the passes that are still under way."""
    buffer.copy_(torch.from_numpy(np.ascontiguousarray(values)), non_blocking=True)
