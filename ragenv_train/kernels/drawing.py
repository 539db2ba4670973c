"""Draws a token from each row of logits, by inverting the cumulative distribution.

The uniform number 0.6 takes column 1 of the cumulative [0.5, 0.8, 1.0]. To spare a cumulative sum over
the whole vocabulary, the kernels first choose a chunk of columns by its mass, and then one within it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHUNK = 2048


def plain_draw(logits: Tensor, scale: float, uniforms: Tensor | None) -> tuple[Tensor, Tensor]:
    logprobs = (logits * scale).log_softmax(-1)
    if uniforms is None:
        tokens = logprobs.argmax(-1)
    else:
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        passed = cumulative <= uniforms[:, None] * cumulative[:, -1:]
        tokens = passed.sum(-1).clamp(max=logits.shape[1] - 1)
    return tokens, logprobs.gather(1, tokens[:, None])[:, 0]


def draw(logits: Tensor, scale: float, uniforms: Tensor | None) -> tuple[Tensor, Tensor]:
    """A token and its log-prob from the softmax of each row of `scale` times the fp32 `logits`.

    `uniforms` has a float64 for each row. Without them, the likeliest token is taken. A row with NaN
    gives a valid token, whose log-prob is NaN.
    """
    rows, vocabulary = logits.shape
    chunks = triton.cdiv(vocabulary, _CHUNK)
    summaries = logits.new_empty(rows, chunks, 2)
    _summarise_chunks[rows, chunks](logits, summaries, scale, vocabulary, _CHUNK, chunks)
    tokens, logprobs = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows)
    _draw[rows,](
        logits, summaries, uniforms, tokens, logprobs, scale, vocabulary, _CHUNK, chunks,
        max(2, triton.next_power_of_2(chunks)),
    )  # fmt: skip
    return tokens, logprobs


@triton.jit
def _summarise_chunks(
    logits: tl.tensor,
    summaries: tl.tensor,
    scale: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Write a chunk's highest logit, and the sum of exp(logit - highest)."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = chunk * CHUNK + tl.arange(0, CHUNK)
    scores = tl.load(logits + row * VOCABULARY + column, column < VOCABULARY, float("-inf")) * scale
    highest = tl.maximum(tl.max(scores, 0), -1e30)  # Top-k may have excluded the whole chunk.
    summary = summaries + (row * CHUNKS + chunk) * 2
    tl.store(summary, highest)
    tl.store(summary + 1, tl.sum(tl.exp(scores - highest), 0))


@triton.jit
def _invert(
    masses: tl.tensor, uniform: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The index that `uniform` takes among `masses`, and how far into that one's mass it reaches.

    An index with no mass is never taken, however the sums are rounded.
    """
    index = tl.arange(0, COUNT)
    masses = masses.to(tl.float64)
    target = uniform * tl.sum(masses, 0)
    before = tl.cumsum(masses, 0) - masses
    first = tl.min(tl.where(masses > 0, index, COUNT), 0) % COUNT
    taken = tl.max(tl.where((masses > 0) & (before <= target), index, first), 0)
    reach = tl.sum(tl.where(index == taken, target - before, 0.0), 0)
    return taken, reach / tl.sum(tl.where(index == taken, masses, 0.0), 0)


@triton.jit
def _draw(
    logits: tl.tensor,
    summaries: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    scale: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    chunks = tl.arange(0, PADDED_CHUNKS)
    summary = summaries + (row * CHUNKS + chunks) * 2
    highests = tl.load(summary, chunks < CHUNKS, float("-inf"))
    highest = tl.max(highests, 0)
    masses = tl.load(summary + 1, chunks < CHUNKS, 0.0) * tl.exp(highests - highest)
    if uniforms is None:
        chunk = tl.argmax(highests, 0)
    else:
        chunk, uniform = _invert(masses, tl.load(uniforms + row), PADDED_CHUNKS)

    own_logits = logits + row * VOCABULARY
    column = chunk * CHUNK + tl.arange(0, CHUNK)
    scores = tl.load(own_logits + column, column < VOCABULARY, float("-inf")) * scale
    if uniforms is None:
        within = tl.argmax(scores, 0)
    else:
        within, _ = _invert(tl.exp(scores - tl.max(scores, 0)), uniform, CHUNK)
    token = tl.minimum(chunk * CHUNK + within, VOCABULARY - 1)
    logprob = tl.load(own_logits + token) * scale - highest - tl.log(tl.sum(masses, 0))
    tl.store(tokens + row, token)
    tl.store(logprobs + row, logprob)
