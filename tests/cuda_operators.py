"""Operators that torch has only for CUDA, written from their documentation for the stand-in device."""

import torch

aten = torch.ops.aten


def _product(left, right, out_dtype):
    assert left.dtype == right.dtype == torch.bfloat16
    return left.to(out_dtype) @ right.to(out_dtype)


def _attention(
    query, key, value, query_bounds, key_bounds, most_queries, most_keys, is_causal, options
):
    """Each sequence's last query is aligned with its last key."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert query_bounds.is_contiguous() and key_bounds.is_contiguous()
    assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key))
    assert query_bounds.diff().max() <= most_queries and key_bounds.diff().max() <= most_keys
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    owners = [
        torch.arange(len(b) - 1).repeat_interleave(b.diff()) for b in (query_bounds, key_bounds)
    ]
    from_end = [
        bounds[owner + 1] - torch.arange(len(owner))
        for bounds, owner in zip((query_bounds, key_bounds), owners, strict=True)
    ]
    behind = from_end[1] - from_end[0][:, None]
    left, right = options["window_size_left"], 0 if is_causal else options["window_size_right"]
    seen = (owners[0][:, None] == owners[1]) & ((behind <= left) | (left < 0))
    seen &= (-behind <= right) | (right < 0)
    key, value = (
        each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value)
    )
    scores = torch.einsum("qhd,khd->hqk", query, key) * options["scale"]
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    return weights, key, value


def _flash_forward(query, key, value, *others, **options):
    *sizes, dropout, is_causal, _ = others
    assert not dropout and query.dtype == key.dtype == value.dtype == torch.bfloat16
    with torch.autocast("cpu", enabled=False):
        weights, _, value = _attention(
            query.float(), key.float(), value.float(), *sizes, is_causal, options
        )
        output = torch.einsum("hqk,khd->qhd", weights, value).bfloat16().contiguous()
    log_sums = torch.zeros(query.shape[1], len(query))
    return output, log_sums, torch.zeros(2), torch.zeros(()), torch.zeros(0)


def _flash_backward(gradient, query, key, value, output, log_sums, *others, **options):
    *sizes, _, is_causal, _, _ = others
    assert gradient.dtype == output.dtype == torch.bfloat16 and gradient.shape == output.shape
    assert log_sums.shape == (query.shape[1], len(query))
    key_heads = key.shape[1]
    gradient, query, output = gradient.float(), query.float(), output.float()
    weights, key, value = _attention(query, key.float(), value.float(), *sizes, is_causal, options)
    through_values = torch.einsum("qhd,khd->hqk", gradient, value)
    by_score = (
        weights * (through_values - (gradient * output).sum(-1).T[..., None]) * options["scale"]
    )
    by_key = torch.einsum("hqk,qhd->khd", by_score, query)
    by_value = torch.einsum("hqk,qhd->khd", weights, gradient)
    grouped = [each.unflatten(1, (key_heads, -1)).sum(2) for each in (by_key, by_value)]
    return tuple(
        each.bfloat16() for each in (torch.einsum("hqk,khd->qhd", by_score, key), *grouped)
    )


CUDA_ONLY = {
    aten.mm.dtype: _product,
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: _flash_backward,
}
