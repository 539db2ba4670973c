"""Attention over a prefix tree, plugged into stock transformers models."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ragenv_train.models.fallback import Unsuitable
from ragenv_train.models.flash_tree import Run, attend_by_runs, find_runs
from ragenv_train.models.layout import Branch, TreeLayout, lay_out, new_depths
from ragenv_train.models.segments import Segment, attend_by_segments, find_segments

TREE_ATTENTION = "ragenv_tree"

# Shorter passes stay plain. Among them are the probes, which check the others.
_MIN_FAST_TOKENS = 32
_MIN_SEGMENT_TOKENS = 64  # On average. Shorter segments cost more in calls than they save.
_POSITION_ARGUMENTS = {"position_ids", "cache_position"}  # The queries and keys already have these.

# On a CPU, two plain products beat torch's fused bf16 kernel. They hold all scores in memory and round
# them to bf16, which would ruin a layer with large scores.
_MAX_UNFUSED_KEYS = 1280
_MAX_UNFUSED_SCORE = 32
_MAX_UNFUSED_FP32_KEYS = 128  # In fp32 they win only in the backward pass, and with few keys.
_HAS_SMALL_SCORES = "ragenv_has_small_scores"  # An attribute of each attention layer.


class Scoring(NamedTuple):
    """How a layer turns the products of queries and keys into weights."""

    scaling: float
    window: int | None
    cap: float | None = None
    """Scores are squeezed into the range from -cap to cap, as in Gemma 2."""
    sinks: Tensor | None = None
    """One more score per head, which takes weight and has no value, as in gpt-oss."""


class FastPaths(NamedTuple):
    """How the learner's layers run. `learner/fast_paths.py` chooses."""

    flash: bool = False
    compiled: bool = False


class WholeTree:
    """A pass that holds its whole tree, depth first. It is planned when a layer first needs that."""

    def __init__(self, branches: Sequence[Branch], device: torch.device, fast: FastPaths) -> None:
        self._branches = branches
        self.positions = torch.from_numpy(new_depths(branches)).to(device)
        self.fast = fast if len(self.positions) >= _MIN_FAST_TOKENS else FastPaths()
        self.window_applied = False
        """Whether any layer has asked for a sliding window."""

    @functools.cached_property
    def segments(self) -> list[Segment]:
        return find_segments(self._branches)

    @functools.cached_property
    def blocks(self) -> TreeLayout:
        return lay_out(self._branches, self.positions.device)

    @functools.cached_property
    def _runs(self) -> list[Run]:
        return find_runs(self._branches, self.positions.device)

    def attend(self, layer: nn.Module, heads: Tensor, key_heads: int, scoring: Scoring) -> Tensor:
        """The attention of a fast pass. See `FastLayout`."""
        self.window_applied |= bool(scoring.window)
        if not self.fast.flash:
            queries, keys, values = heads.tensor_split([-2 * key_heads, -key_heads], dim=1)
            return attend_by_blocks(layer, queries, keys, values, self.blocks, scoring)
        if scoring.cap or scoring.sinks is not None:
            raise Unsuitable("FlashAttention has no cap on scores and no sinks")
        return attend_by_runs(heads, key_heads, self._runs, scoring.scaling, scoring.window)


class FastLayout(Protocol):
    """A pass with an attention kernel of its own: the learner's, or the paged sampler's."""

    def attend(self, layer: nn.Module, heads: Tensor, key_heads: int, scoring: Scoring) -> Tensor:
        """`heads` [tokens, query heads + 2 * key heads, D] has the queries, the keys and the values."""
        ...


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_layout: TreeLayout | FastLayout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Query [1, heads, tokens, D] and key, value [1, key heads, tokens, D] -> [1, tokens, heads, D]."""
    for name, given in others.items():
        if isinstance(given, Tensor) and name not in _POSITION_ARGUMENTS:
            raise ValueError(f"Tree attention cannot apply the model's {name}.")
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, s_aux)
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    return attend(module, query, key, value, tree_layout, scoring)[None], None


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: TreeLayout | FastLayout,
    scoring: Scoring,
    wanted: Tensor | None = None,
) -> Tensor:
    """Query [tokens, heads, D] and key, value [tokens, key heads, D] -> [tokens, heads, D].

    Given the ascending `wanted` tokens, it returns only theirs.
    """
    segments = None
    if isinstance(layout, WholeTree) and not layout.fast.flash:
        layout.window_applied |= bool(scoring.window)
        segments = _segments_if_faster(layout, key, value, scoring)
        layout = layout if segments else layout.blocks
    if isinstance(layout, TreeLayout):
        if wanted is not None and not scoring.window:  # A window could leave a spare slot no key.
            query, layout, wanted = query.index_select(0, wanted), layout.for_queries(wanted), None
        output = attend_by_blocks(module, query, key, value, layout, scoring)
    elif value.shape != key.shape:
        raise Unsuitable("the model's keys and values differ in size")
    elif segments:
        by_head = [each.transpose(0, 1)[None] for each in (query, key, value)]
        output = attend_by_segments(by_head[0], by_head[1], by_head[2], segments, scoring.scaling)
        output = output.squeeze(0).transpose(0, 1)
    else:
        output = layout.attend(module, torch.cat([query, key, value], 1), key.shape[1], scoring)
    return output if wanted is None else output.index_select(0, wanted)


def _segments_if_faster(
    tree: WholeTree, key: Tensor, value: Tensor, scoring: Scoring
) -> list[Segment] | None:
    is_plain = not (scoring.window or scoring.cap or scoring.sinks is not None)
    has_kernel = key.is_cpu and value.dtype == torch.float32 and value.shape == key.shape
    if is_plain and has_kernel and len(key) >= _MIN_SEGMENT_TOKENS * len(tree.segments):
        return tree.segments
    return None


def attend_by_blocks(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: TreeLayout,
    scoring: Scoring,
) -> Tensor:
    queries = layout.to_blocks(query)
    keys = layout.with_ancestors((module, "key"), key)
    values = layout.with_ancestors((module, "value"), value)
    return layout.from_blocks(_attend_in_blocks(module, queries, keys, values, layout, scoring))


def _attend_in_blocks(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    layout: TreeLayout,
    scoring: Scoring,
) -> Tensor:
    """Queries [B, heads, Q, D] and keys, values [B, key heads, K, D] -> [B, heads, Q, D].

    Heads that share a key head become extra queries, so keys are never repeated. With 4 heads, 2 key
    heads and blocks of 3, queries [B, 4, 3, D] are viewed as [B, 2, 6, D]: key head 0 gets the three
    queries of head 0 and then those of head 1, and the mask is repeated twice to match.
    """
    blocks, heads, size, head_dim = queries.shape
    key_heads, width = keys.shape[1:3]
    dtype = values.dtype
    queries = queries.view(blocks, key_heads, -1, head_dim)
    attributes = vars(module)
    # A layer's first fp32 pass is the probe that `Policy` runs when the model is loaded.
    if dtype == torch.float32 and _HAS_SMALL_SCORES not in attributes:
        attributes[_HAS_SMALL_SCORES] = _are_small(queries @ keys.mT * scoring.scaling)
    needs_scores = scoring.cap or scoring.sinks is not None
    scores = None
    if needs_scores or _unfused_is_faster(module, keys):
        scores = ((queries * scoring.scaling) @ keys.mT).view(blocks, heads, size, width)
    # The probe is only a hint: real text, or training, may give larger scores than it did.
    if scores is not None and (needs_scores or dtype == torch.float32 or _are_small(scores)):
        weights = _weights(scores, layout.bias(scoring.window, dtype), scoring)
        output = weights.reshape(blocks, key_heads, -1, width) @ values
    else:
        bias = layout.bias(scoring.window, dtype, repeats=heads // key_heads)
        output = nn.functional.scaled_dot_product_attention(
            queries, keys, values, attn_mask=bias, scale=scoring.scaling
        )
    return output.reshape(blocks, heads, size, -1)


def _unfused_is_faster(module: nn.Module, keys: Tensor) -> bool:
    width = keys.shape[2]
    if not keys.is_cpu:
        return False
    if keys.dtype == torch.float32:
        return keys.requires_grad and width <= _MAX_UNFUSED_FP32_KEYS
    return width <= _MAX_UNFUSED_KEYS and bool(vars(module).get(_HAS_SMALL_SCORES))


def _are_small(scores: Tensor) -> bool:
    lowest, highest = scores.detach().aminmax()
    return bool(max(-lowest, highest) < _MAX_UNFUSED_SCORE)


def _weights(scores: Tensor, bias: Tensor, scoring: Scoring) -> Tensor:
    """The softmax of `scores` [B, heads, Q, K], which it may overwrite."""
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    with torch.no_grad():  # Adding a constant changes no gradient.
        scores.add_(bias)
    if scoring.sinks is None:
        return scores.softmax(-1)
    sinks = scoring.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


AttentionInterface.register(TREE_ATTENTION, _attend)
