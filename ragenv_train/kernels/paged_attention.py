"""Causal attention to keys and values that lie in pages.

The FlashAttention in torch 2.11 takes no page table, so this is a kernel of our own. It follows the
same method (Dao et al., 2022): it reads the keys a tile at a time, and keeps a running softmax.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ragenv_train.kernels.paged_cache import PAGE, LayerCache, cache_at

_TILE_BYTES = 16 << 10  # Of queries, or of keys. A few tiles must fit in a GPU's shared memory.
_LEAST_SIDE = 16  # Of a matrix that Triton multiplies.


class Queries(NamedTuple):
    """Where the tokens of a pass stand. They come in blocks, each from one sequence."""

    positions: Tensor  # [tokens] They never fall within a block.
    sequences: Tensor  # [tokens] Each token's row of the table.
    table: Tensor  # [sequences, pages]
    block: int


def plain_attend(
    queries: Tensor,
    cache: LayerCache,
    where: Queries,
    scaling: float,
    window: int | None = None,
    cap: float | None = None,
) -> Tensor:
    depths = torch.arange(where.table.shape[1] * PAGE, device=queries.device)
    distances = where.positions[:, None] - depths
    unseen = (distances < 0) | (distances >= (window or len(depths)))
    rows = where.table[where.sequences][:, depths // PAGE] * PAGE + depths % PAGE
    # A row that was never written may hold NaN.
    stored = cache.rows[rows].float().masked_fill(unseen[:, :, None, None], 0)
    keys, values = stored.chunk(2, dim=2)  # [tokens, depths, key heads, D]
    groups = queries.float().unflatten(1, (cache.key_heads, -1))
    scores = torch.einsum("thgd,tkhd->thgk", groups, keys) * scaling
    if cap:
        scores = (scores / cap).tanh() * cap
    weights = scores.masked_fill(unseen[:, None, None], -torch.inf).softmax(-1)
    return torch.einsum("thgk,tkhd->thgd", weights, values).flatten(1, 2).to(queries.dtype)


def attend(
    queries: Tensor,
    cache: LayerCache,
    where: Queries,
    scaling: float,
    window: int | None = None,
    cap: float | None = None,
) -> Tensor:
    """Queries [tokens, heads, D] -> [tokens, heads, D]. The tokens' own keys must be in the cache.

    A token sees the last `window` positions, and `cap` squeezes its scores, as in Gemma 2.
    """
    tokens, heads, dim = queries.shape
    group = heads // cache.key_heads
    columns = max(_LEAST_SIDE, triton.next_power_of_2(dim))
    tile = min(128, max(_LEAST_SIDE, _TILE_BYTES // (columns * queries.itemsize)))
    per_program = min(where.block, max(1, tile // triton.next_power_of_2(group)))
    rows = max(_LEAST_SIDE, triton.next_power_of_2(per_program * group))
    output = torch.empty_like(queries)
    _attend[tokens // per_program, cache.key_heads](
        queries, output, cache.address, where.positions, where.sequences, where.table,
        where.table.stride(0), scaling, window, cap, cache.key_heads, group, dim, PAGE, per_program,
        rows, tile if rows == _LEAST_SIDE else min(tile, 64), columns,
        num_warps=8 if rows > 64 else 4, num_stages=2,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    queries: tl.tensor,
    output: tl.tensor,
    address: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    scaling: tl.tensor,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program serves one key head for `TOKENS` tokens of one sequence.

    Its rows are the `GROUP` queries that each token has for that key head. Spare rows repeat the last.
    """
    first_token = tl.program_id(0).to(tl.int64) * TOKENS
    key_head = tl.program_id(1)
    row = tl.minimum(tl.arange(0, ROWS), TOKENS * GROUP - 1)
    token = first_token + row // GROUP
    column = tl.arange(0, COLUMNS)[None, :]
    places = ((token * KEY_HEADS + key_head) * GROUP + row % GROUP)[:, None] * DIM + column
    query = tl.load(queries + places, column < DIM, 0.0)
    position = tl.load(positions + token).to(tl.int32)[:, None]
    pages = table + tl.load(sequences + first_token) * table_width
    cache = cache_at(address, queries) + key_head * DIM

    start = 0
    if WINDOW is not None:
        start = tl.maximum(tl.load(positions + first_token).to(tl.int32) - WINDOW + 1, 0)
    stop = tl.load(positions + first_token + TOKENS - 1).to(tl.int32) + 1
    highest = tl.full([ROWS], -1e30, tl.float32)  # Finite, since a row may see none of a tile.
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first_key in range(start, stop, KEYS):
        depth = first_key + tl.arange(0, KEYS)
        page = tl.load(pages + depth // PAGE, depth < stop, 0).to(tl.int64)
        keys = cache + ((page * PAGE + depth % PAGE) * 2 * KEY_HEADS * DIM)[:, None] + column
        written = (depth < stop)[:, None] & (column < DIM)
        key = tl.load(keys, written, 0.0)
        value = tl.load(keys + KEY_HEADS * DIM, written, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scaling
        if CAP is not None:
            scores = CAP * (
                2 * tl.sigmoid(scores * (2 / CAP)) - 1
            )  # This is CAP tanh(scores / CAP).
        seen = depth[None, :] <= position
        if WINDOW is not None:
            seen &= depth[None, :] > position - WINDOW
        scores = tl.where(seen, scores, float("-inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp(scores - raised[:, None])
        shrink = tl.exp(highest - raised)
        total = total * shrink + tl.sum(weights, 1)
        weighted *= shrink[:, None]
        weighted = tl.dot(weights.to(value.dtype), value, weighted, input_precision="ieee")
        highest = raised
    result = (weighted / total[:, None]).to(output.dtype.element_ty)
    is_spare = tl.arange(0, ROWS)[:, None] >= TOKENS * GROUP
    tl.store(output + places, result, ~is_spare & (column < DIM))
