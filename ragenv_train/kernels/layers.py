"""The steps between the matrix products of a Llama layer, for the sampler. They give no gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ragenv_train.kernels import TILE


def plain_add_and_norm(residual: Tensor, added: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    residual += added
    return torch.rms_norm(residual, weight.shape, weight, epsilon).to(added.dtype)


def add_and_norm(residual: Tensor, added: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Add `added` to the fp32 `residual` [tokens, H] in place, and return the RMS norm of the sum.

    The result has the type of `added`.
    """
    tokens, width = residual.shape
    columns = triton.next_power_of_2(width)
    rows = max(1, TILE // columns)
    output = torch.empty_like(added)
    _add_and_norm[triton.cdiv(tokens, rows),](
        residual, added, weight, output, tokens, epsilon, width, rows, columns
    )
    return output


@triton.jit(do_not_specialize=["tokens"])
def _add_and_norm(
    residual: tl.tensor,
    added: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    place = row * WIDTH + column
    inside = (row < tokens) & (column < WIDTH)
    total = tl.load(residual + place, inside, 0.0)
    total += tl.load(added + place, inside, 0.0).to(tl.float32)
    tl.store(residual + place, total, inside)
    scale = tl.rsqrt(tl.sum(total * total, 1) / WIDTH + epsilon)
    normed = total * scale[:, None] * tl.load(weight + column, column < WIDTH, 0.0)
    tl.store(output + place, normed.to(output.dtype.element_ty), inside)


def plain_swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.float().chunk(2, dim=1)
    return (nn.functional.silu(gate) * up).to(gate_and_up.dtype)


def swiglu(gate_and_up: Tensor) -> Tensor:
    """[tokens, 2 * width] -> [tokens, width]: the SiLU of the left half, times the right half."""
    tokens, width = len(gate_and_up), gate_and_up.shape[1] // 2
    columns = min(TILE, triton.next_power_of_2(width))
    rows = TILE // columns
    output = gate_and_up.new_empty(tokens, width)
    _swiglu[triton.cdiv(tokens, rows), triton.cdiv(width, columns)](
        gate_and_up, output, tokens, width, rows, columns
    )
    return output


@triton.jit(do_not_specialize=["tokens"])
def _swiglu(
    gate_and_up: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < tokens) & (column < WIDTH)
    gates = gate_and_up + row * 2 * WIDTH + column
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    gated = gate * tl.sigmoid(gate) * up
    tl.store(output + row * WIDTH + column, gated.to(output.dtype.element_ty), inside)
