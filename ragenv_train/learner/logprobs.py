"""Log-probs and entropies from hidden states.

The output layer runs once per node that has a loss, in chunks. Its logits are computed again in the
backward pass, so only one chunk of them exists at a time.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ragenv.rollout import Sampling
from ragenv.rollout.episode import Ids
from ragenv_train.learner.batch import Batch
from ragenv_train.learner.packing import MicroBatch
from ragenv_train.models.policy import Policy

LOGITS_PER_CHUNK = {"cpu": 1 << 24, "cuda": 1 << 27}


class _Query(NamedTuple):
    """One distribution over the next token. Several trained tokens may have been drawn from it."""

    node: int
    allowed: Ids
    sampling: Sampling


def token_logprobs(
    policy: Policy, batch: Batch, micro: MicroBatch, sampling: Sampling, hidden: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each of `micro.tokens`, its log-prob and its distribution's entropy; and `hidden`."""
    untruncated = Sampling(sampling.temperature)  # An observation may hold any token.
    askers: dict[_Query, list[int]] = {}
    for index, (node, token) in enumerate(zip(micro.nodes.tolist(), micro.tokens, strict=True)):
        rule = sampling if batch.sampled_N[token] else untruncated
        askers.setdefault(_Query(node, batch.allowed_N[token], rule), []).append(index)

    size = max(1, LOGITS_PER_CHUNK[hidden.device.type] // policy.output_layer.out_features)
    chunks = []
    for rule in dict.fromkeys([sampling, untruncated]):
        free = [query for query in askers if not query.allowed and query.sampling == rule]
        chunks += [free[start : start + size] for start in range(0, len(free), size)]
    run: Callable[..., tuple[Tensor, Tensor]] = _chunk_logprobs
    if len(chunks) > 1 and torch.is_grad_enabled():
        run = functools.partial(checkpoint, _chunk_logprobs, use_reentrant=False)
    if restricted := [query for query in askers if query.allowed]:
        chunks.append(restricted)  # They need only a few logits each, so they go together.

    order: list[int] = []
    logprobs, entropies = [], []
    for queries in chunks:
        indices = [index for query in queries for index in askers[query]]
        chunk_logprobs, chunk_entropies = run(
            policy,
            hidden[[query.node for query in queries]],
            queries[0].sampling,
            [query.allowed for query in queries] if queries[0].allowed else None,
            np.repeat(np.arange(len(queries)), [len(askers[query]) for query in queries]),
            batch.ids_N[micro.tokens[indices]],
        )
        logprobs.append(chunk_logprobs)
        entropies.append(chunk_entropies)
        order += indices
    original_order = np.argsort(order)
    return (
        torch.cat(logprobs)[original_order],
        torch.cat(entropies)[original_order],
        hidden.detach(),
    )


def _chunk_logprobs(
    policy: Policy,
    hidden: Tensor,
    sampling: Sampling,
    allowed: list[Ids] | None,
    states: NDArray[np.int64],
    targets: NDArray[np.int64],
) -> tuple[Tensor, Tensor]:
    """Log-probs and entropies, where token i follows `hidden[states[i]]`."""
    logprobs, ids = policy.distribution(hidden, sampling, allowed, (states, targets))
    columns = targets if ids is None else np.searchsorted(ids, targets)
    finite = logprobs
    if ids is not None or sampling.truncates:  # An excluded token adds 0 to the entropy.
        finite = logprobs.nan_to_num(nan=np.nan, neginf=0.0)
    entropies = -(logprobs.exp() * finite).sum(-1)
    rows = torch.from_numpy(states).to(hidden.device)
    picked = logprobs.flatten().index_select(
        0, rows * logprobs.shape[1] + torch.from_numpy(columns).to(hidden.device)
    )
    return picked, entropies.index_select(0, rows)
