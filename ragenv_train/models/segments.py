"""Attention over a prefix tree that copies no keys and needs no mask. It runs on a CPU.

A segment is a run of tokens with no fork in it. In depth-first order, the tokens that can see a
segment come right after it, so plain causal attention on two slices covers them all:

    0 - 1 - 2          keys      queries
    |   + - 3 - 4      [0]       [0, 1, 2, 3, 4, 5]
    + - 5              [1, 2]    ...

A token thus gets one result from each segment above it. These are averaged, each weighted by the sum
of its exponentiated scores, which gives the softmax over all of the token's ancestors.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ragenv_train.models.layout import Branch

# Unlike `scaled_dot_product_attention`, these also give and take the log of that sum.
_flash_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

# The kernel computes the scores of 512 keys at a time, also those that causality then hides.
_MAX_KEYS = 256


class Segment(NamedTuple):
    keys: slice
    queries: slice
    """The segment's own tokens, and all that descend from them."""


def find_segments(branches: Sequence[Branch]) -> list[Segment]:
    """The segments of a whole tree whose branches are in depth-first order."""
    count = sum(len(branch.ids) - branch.start for branch in branches)
    ends = np.zeros(count, dtype=np.int64)  # For each node, the one after its last descendant.
    for branch in branches:
        if branch.start < len(branch.nodes):
            ends[branch.nodes] = branch.nodes[-1] + 1
    forks = [0, *(np.flatnonzero(np.diff(ends)) + 1).tolist(), count]
    bounds = [0]
    for start, stop in itertools.pairwise(forks):
        pieces = math.ceil((stop - start) / _MAX_KEYS)
        bounds += [start + (stop - start) * piece // pieces for piece in range(1, pieces + 1)]
    return [
        Segment(keys=slice(start, stop), queries=slice(start, int(ends[start])))
        for start, stop in itertools.pairwise(bounds)
    ]


def attend_by_segments(
    query: Tensor, key: Tensor, value: Tensor, segments: list[Segment], scaling: float
) -> Tensor:
    """Query [1, heads, tokens, D] and key, value [1, key heads, tokens, D] -> the query's shape."""
    attention: Any = _SegmentAttention
    output: Tensor = attention.apply(query, key, value, segments, scaling)
    return output


class _SegmentAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: list[Segment], scaling: float
    ) -> Tensor:
        output = torch.zeros_like(query)
        log_sums = query.new_full(query.shape[:-1], -np.inf)
        for keys, queries in segments:
            part, part_log_sums = _flash_forward(
                query[:, :, queries], key[:, :, keys], value[:, :, keys], 0.0, True, scale=scaling
            )
            so_far = log_sums[:, :, queries]
            share = (part_log_sums - so_far).sigmoid()
            output[:, :, queries].lerp_(part, share[..., None])
            torch.logaddexp(so_far, part_log_sums, out=so_far)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.segments, ctx.scaling = segments, scaling
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        """Given the whole output and sums, the kernel yields each segment's exact share."""
        query, key, value, output, log_sums = ctx.saved_tensors
        query_grad = torch.zeros_like(query)
        key_grad, value_grad = torch.empty_like(key), torch.empty_like(value)
        for keys, queries in ctx.segments:
            query_part, key_grad[:, :, keys], value_grad[:, :, keys] = _flash_backward(
                gradients[0][:, :, queries],
                query[:, :, queries],
                key[:, :, keys],
                value[:, :, keys],
                output[:, :, queries],
                log_sums[:, :, queries],
                0.0,
                True,
                scale=ctx.scaling,
            )
            query_grad[:, :, queries].add_(query_part)
        return query_grad, key_grad, value_grad, None, None
