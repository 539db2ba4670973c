"""torch's FlashAttention on sequences of unequal length. It needs no Triton.

Queries [tokens, heads, D] and keys and values [tokens, key heads, D] hold their sequences end to end.
A sequence may have fewer queries than keys. Its queries are then those of its last tokens.

The public `varlen_attn` would keep the keys and values for the backward pass, so these call the two
operators behind it. Those exist only on CUDA. On a CPU, the plain twins stand in.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Sequences(NamedTuple):
    query_bounds: Tensor  # [sequences + 1] int32
    key_bounds: Tensor  # [sequences + 1] int32
    most_queries: int
    most_keys: int


class Attention(NamedTuple):
    """The arguments that the forward and the backward pass share."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    sequences: Sequences
    scaling: float
    window: int | None
    """A token sees this many positions, its own included."""


def plain_forward(given: Attention) -> tuple[Tensor, ...]:
    query_bounds, key_bounds = (itertools.pairwise(each.tolist()) for each in given.sequences[:2])
    outputs = []
    for own_queries, own_keys in zip(query_bounds, key_bounds, strict=True):
        queries = given.queries[slice(*own_queries)].transpose(0, 1)
        keys, values = (each[slice(*own_keys)].transpose(0, 1) for each in given[1:3])
        depths = torch.arange(keys.shape[1], device=keys.device)
        distances = depths[-queries.shape[1] :, None] - depths
        seen = (distances >= 0) & (distances < (given.window or len(depths)))
        output = nn.functional.scaled_dot_product_attention(
            queries, keys, values, seen, scale=given.scaling, enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return (torch.cat(outputs),)


def forward(given: Attention) -> tuple[Tensor, ...]:
    """The output [tokens, heads, D], and then what else `backward` needs."""
    if given.queries.is_cpu:
        return plain_forward(given)
    results = torch.ops.aten._flash_attention_forward.default(
        given.queries, given.keys, given.values, *_sizes(given.sequences),
        dropout_p=0.0, return_debug_mask=False, **_mask_and_scale(given),
    )  # fmt: skip
    return tuple(results[:4])


def plain_backward(
    given: Attention, results: tuple[Tensor, ...], gradient: Tensor
) -> tuple[Tensor, ...]:
    queries, keys, values = (each.detach().requires_grad_() for each in given[:3])
    with torch.enable_grad():
        [output] = plain_forward(given._replace(queries=queries, keys=keys, values=values))
    return torch.autograd.grad(output, (queries, keys, values), gradient)


def backward(given: Attention, results: tuple[Tensor, ...], gradient: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the queries, keys and values. `results` are those of `forward`."""
    if given.queries.is_cpu:
        return plain_backward(given, results, gradient)
    output, log_sums, rng_state, unused = results
    gradients = torch.ops.aten._flash_attention_backward.default(
        gradient.contiguous(), given.queries, given.keys, given.values, output, log_sums,
        *_sizes(given.sequences),
        dropout_p=0.0, rng_state=rng_state, unused=unused, **_mask_and_scale(given),
    )  # fmt: skip
    return tuple(gradients)


def _sizes(sequences: Sequences) -> Sequences:
    """With one query to a sequence, the kernel would take a short cut that is meant for decoding."""
    return sequences._replace(most_queries=max(2, sequences.most_queries))


def _mask_and_scale(given: Attention) -> dict[str, object]:
    return {
        "is_causal": not given.window,
        "window_size_left": given.window - 1 if given.window else -1,
        "window_size_right": 0,
        "scale": given.scaling,
    }
