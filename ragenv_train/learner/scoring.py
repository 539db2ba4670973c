"""Log-probs and entropies from hidden states.

The output layer runs once per node that has a loss, in chunks. Its logits are computed again in the
backward pass, so only one chunk of them exists at a time.
"""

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


def score_tokens(
    policy: Policy, batch: Batch, micro: MicroBatch, sampling: Sampling, hidden: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each of `micro.tokens`, its log-prob and its distribution's entropy; and `hidden`."""
    whole = Sampling(sampling.temperature)
    by_state: dict[tuple[int, Ids, Sampling], list[int]] = {}
    for index, (node, token) in enumerate(zip(micro.nodes.tolist(), micro.tokens, strict=True)):
        rule = sampling if batch.sampled_N[token] else whole  # An observation may be any token.
        by_state.setdefault((node, batch.allowed_N[token], rule), []).append(index)
    restricted = [state for state in by_state if state[1]]
    size = max(1, LOGITS_PER_CHUNK[hidden.device.type] // policy.output_layer.out_features)
    chunks = []
    for rule in dict.fromkeys([sampling, whole]):
        free = [state for state in by_state if not state[1] and state[2] == rule]
        chunks += [free[start : start + size] for start in range(0, len(free), size)]

    order: list[int] = []
    scores = []
    for states in filter(None, [*chunks, restricted]):
        indices = [index for state in states for index in by_state[state]]
        arguments = (
            policy,
            hidden[[node for node, *_ in states]],
            states[0][2],
            [allowed for _, allowed, _ in states] if states is restricted else None,
            np.repeat(np.arange(len(states)), [len(by_state[state]) for state in states]),
            batch.ids_N[micro.tokens[indices]],
        )
        if len(chunks) > 1 and torch.is_grad_enabled():
            scores.append(checkpoint(_score, *arguments, use_reentrant=False))
        else:
            scores.append(_score(*arguments))
        order += indices
    logprobs, entropies = (torch.cat(each)[np.argsort(order)] for each in zip(*scores, strict=True))
    return logprobs, entropies, hidden.detach()


def _score(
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
    finite = (
        logprobs
        if ids is None and not sampling.truncates
        else logprobs.nan_to_num(nan=np.nan, neginf=0.0)
    )
    entropies = -(logprobs.exp() * finite).sum(-1)
    rows = torch.from_numpy(states).to(hidden.device)
    picked = logprobs.flatten().index_select(
        0, rows * logprobs.shape[1] + torch.from_numpy(columns).to(hidden.device)
    )
    return picked, entropies.index_select(0, rows)
