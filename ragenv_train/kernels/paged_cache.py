"""One layer's keys and values in pages, and the kernel that writes new ones.

A page is `PAGE` consecutive rows of the cache, and a row holds one token's keys and values. A table
lists the pages of each sequence. With pages of 2 rows, a sequence whose table row is [5, 3] has its
first three tokens in the rows 10, 11 and 6.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ragenv_train.kernels import TILE

PAGE = 16


class LayerCache:
    """Rows [N, 2 * key heads, D], with a token's keys before its values.

    A CUDA graph fixes the addresses that its kernels are given. So the kernels are given `address`,
    and read from it where the rows are. The rows can then be freed for an update, and come back
    elsewhere, without capturing the graphs again.
    """

    def __init__(self, key_heads: int, dim: int, dtype: torch.dtype, device: torch.device) -> None:
        self.key_heads = key_heads
        self._no_rows = torch.empty(0, 2 * key_heads, dim, dtype=dtype, device=device)
        self.rows = self._no_rows
        self.address = torch.zeros(1, dtype=torch.int64, device=device)

    @torch.inference_mode()
    def resize(self, pages: int) -> None:
        """Drop what it holds, and take the memory for `pages`."""
        self.rows = self._no_rows
        if pages:
            self.rows = self.rows.new_empty(pages * PAGE, *self.rows.shape[1:])
            self.address.fill_(self.rows.data_ptr())


class Rotation(NamedTuple):
    """What a Llama layer does to its queries and keys before attention."""

    cos: Tensor  # [tokens, D]
    sin: Tensor  # [tokens, D]
    query_norm: Tensor | None = None  # [D] Qwen3 first takes the RMS norm of each head.
    key_norm: Tensor | None = None  # [D]
    epsilon: float = 0.0


def plain_store(
    heads: Tensor, cache: LayerCache, rows: Tensor, rotation: Rotation | None
) -> Tensor:
    counts = [heads.shape[1] - 2 * cache.key_heads, cache.key_heads, cache.key_heads]
    queries, keys, values = torch.split(heads.float(), counts, dim=1)
    if rotation:
        queries = _plain_rotate(queries, rotation.query_norm, rotation)
        keys = _plain_rotate(keys, rotation.key_norm, rotation)
    cache.rows[rows] = torch.cat([keys, values], dim=1).to(heads.dtype)
    return queries.to(heads.dtype).contiguous()


def _plain_rotate(heads: Tensor, norm: Tensor | None, rotation: Rotation) -> Tensor:
    if norm is not None:
        heads = torch.rms_norm(heads, norm.shape, norm, rotation.epsilon)
    first, second = heads.chunk(2, dim=-1)
    return heads * rotation.cos[:, None] + torch.cat([-second, first], -1) * rotation.sin[:, None]


def store(heads: Tensor, cache: LayerCache, rows: Tensor, rotation: Rotation | None) -> Tensor:
    """Write each token's keys and values to its one of the cache's `rows`, and return its queries.

    `heads` [tokens, query heads + 2 * key heads, D] has the queries, the keys and then the values.
    """
    tokens, count, dim = heads.shape
    query_heads = count - 2 * cache.key_heads
    queries = heads.new_empty(tokens, query_heads, dim)
    columns = triton.next_power_of_2(dim)
    per_program = max(1, TILE // columns)
    _store[triton.cdiv(tokens * count, per_program),](
        heads, queries, cache.address, rows, tokens, *(rotation or (None, None, None, None, 0.0)),
        query_heads, cache.key_heads, dim, per_program, columns,
    )  # fmt: skip
    return queries


@triton.jit
def cache_at(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The pointer to a cache's rows, which have the type of `like`."""
    pointer = tl.load(address).to(tl.pointer_type(like.dtype.element_ty))
    return tl.multiple_of(pointer, 16)  # This lets the compiler move 16 bytes at a time.


@triton.jit(do_not_specialize=["tokens"])
def _store(
    heads: tl.tensor,
    queries: tl.tensor,
    address: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PER_PROGRAM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The heads of all tokens are numbered through, and each program takes `PER_PROGRAM` of them."""
    number = tl.program_id(0).to(tl.int64) * PER_PROGRAM + tl.arange(0, PER_PROGRAM)[:, None]
    token = number // (QUERY_HEADS + 2 * KEY_HEADS)
    head = number % (QUERY_HEADS + 2 * KEY_HEADS)
    is_query = head < QUERY_HEADS
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < DIM)
    given = tl.load(heads + number * DIM + column, inside, 0.0).to(tl.float32)

    if cos is not None:
        # Rotary embedding turns the halves (a, b) of a head into (a cos - b sin, b cos + a sin).
        across = (column + DIM // 2) % DIM
        own = given
        other = tl.load(heads + number * DIM + across, inside, 0.0).to(tl.float32)
        if query_norm is not None:
            scale = tl.rsqrt(tl.sum(given * given, 1) / DIM + epsilon)[:, None]
            within = column % DIM
            own *= scale * tl.where(
                is_query, tl.load(query_norm + within), tl.load(key_norm + within)
            )
            other *= scale * tl.where(
                is_query, tl.load(query_norm + across), tl.load(key_norm + across)
            )
        turned = own * tl.load(cos + token * DIM + column, inside, 0.0)
        other = tl.where(column < DIM // 2, -other, other)
        turned += other * tl.load(sin + token * DIM + column, inside, 0.0)
        given = tl.where(head < QUERY_HEADS + KEY_HEADS, turned, given)

    result = given.to(heads.dtype.element_ty)
    tl.store(queries + (token * QUERY_HEADS + head) * DIM + column, result, inside & is_query)
    row = tl.load(rows + token, token < tokens, 0)
    place = (row * 2 * KEY_HEADS + head - QUERY_HEADS) * DIM + column
    tl.store(cache_at(address, heads) + place, result, inside & (head >= QUERY_HEADS))
