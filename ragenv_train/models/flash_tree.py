"""Attention over a prefix tree by FlashAttention, with no mask.

Each branch becomes a sequence. Its queries are its new tokens, and its keys are a copy of those on its
whole path. The tree of `layout.py` gives three sequences:

    0 - 1 - 2          queries    keys
    |   + - 3 - 4      0 1 2      0 1 2
    + - 5              3 4        0 1 3 4
                       5          0 5

Many branches on a long prefix make many copies. So the branches are taken in runs of bounded size, and
the backward pass makes each run's copies again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ragenv_train.kernels import flash
from ragenv_train.models.layout import Branch

KEYS_PER_RUN = 1 << 16
_PADDING = 128  # The backward kernel's working memory has this many more rows for each sequence.


class Run(NamedTuple):
    """Neighbouring branches that one call of the kernel serves."""

    queries: slice
    paths: Tensor  # [keys] The nodes of each branch in turn.
    sequences: flash.Sequences


def find_runs(branches: Sequence[Branch], device: torch.device) -> list[Run]:
    """`branches` are those of a whole tree."""
    groups: list[list[Branch]] = []
    room = 0
    for branch in branches:
        if branch.start == len(branch.nodes):
            continue
        cost = len(branch.nodes) + _PADDING
        if cost > room:
            groups.append([])
            room = KEYS_PER_RUN
        groups[-1].append(branch)
        room -= cost
    return [_run(group, device) for group in groups]


def _run(branches: list[Branch], device: torch.device) -> Run:
    counts = np.array(
        [(0, 0), *((len(nodes) - start, len(nodes)) for _, nodes, start, _ in branches)]
    )
    query_bounds, key_bounds = (
        torch.from_numpy(column.cumsum(dtype=np.int32)).to(device) for column in counts.T
    )
    first = branches[0]
    return Run(
        queries=slice(int(first.nodes[first.start]), int(branches[-1].nodes[-1]) + 1),
        paths=torch.from_numpy(np.concatenate([branch.nodes for branch in branches])).to(device),
        sequences=flash.Sequences(query_bounds, key_bounds, *counts.max(0).tolist()),
    )


def attend_by_runs(
    heads: Tensor, key_heads: int, runs: list[Run], scaling: float, window: int | None
) -> Tensor:
    """`heads` [tokens, query heads + 2 * key heads, D] has the queries, the keys and the values."""
    attention: Any = _RunAttention
    output: Tensor = attention.apply(heads, heads.shape[1] - 2 * key_heads, runs, (scaling, window))
    return output


class _RunAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, first_key: int, runs: list[Run], scoring: Any) -> Tensor:
        results = [flash.forward(_copies(heads, first_key, run, scoring)) for run in runs]
        output = _joined([each[0] for each in results])
        ctx.save_for_backward(heads, output, *(tensor for each in results for tensor in each[1:]))
        ctx.first_key, ctx.runs, ctx.scoring = first_key, runs, scoring
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        """A shared key gets a gradient from each of its copies. They are added up in fp32."""
        heads, output, *others = ctx.saved_tensors
        per_run = len(others) // len(ctx.runs)
        query_grads = []
        summed = heads.new_zeros(heads[:, ctx.first_key :].shape, dtype=torch.float32)
        for number, run in enumerate(ctx.runs):
            query_grad, *of_copies = flash.backward(
                _copies(heads, ctx.first_key, run, ctx.scoring),
                (output[run.queries], *others[number * per_run : (number + 1) * per_run]),
                gradients[0][run.queries],
            )
            query_grads.append(query_grad)
            summed.index_add_(0, run.paths, torch.cat(of_copies, dim=1).float())
        return torch.cat([_joined(query_grads), summed.to(heads.dtype)], dim=1), None, None, None


def _copies(heads: Tensor, first_key: int, run: Run, scoring: Any) -> flash.Attention:
    keys, values = heads[:, first_key:].index_select(0, run.paths).chunk(2, dim=1)
    return flash.Attention(heads[run.queries, :first_key], keys, values, run.sequences, *scoring)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
