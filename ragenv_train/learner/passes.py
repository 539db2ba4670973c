"""Forward passes over a rank's share of a batch."""

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ragenv.errors import RunError
from ragenv.rollout import Sampling
from ragenv_train.algorithms.advantages import Floats
from ragenv_train.learner.batch import Batch
from ragenv_train.learner.networks import Networks
from ragenv_train.learner.packing import Indices, MicroBatch, pack
from ragenv_train.learner.ranks import Ranks
from ragenv_train.learner.scoring import score_tokens
from ragenv_train.models.policy import Policy

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Scores(NamedTuple):
    """The policy's pass over a micro-batch."""

    logprobs: Tensor
    entropies: Tensor
    states: Tensor  # Detached: a shared value head reads the policy, and does not steer it.


class Passes:
    def __init__(self, networks: Networks, ranks: Ranks, tokens_per_pass: int) -> None:
        self.networks, self.ranks, self.budget = networks, ranks, tokens_per_pass

    def plan(self, batch: Batch, tokens: Indices) -> list[MicroBatch]:
        packed = self.networks.policy.backbone.packed
        micros = pack(batch, tokens, self.budget, packed)
        if len(micros) < self.ranks.size:  # Smaller passes, so that every rank has work.
            even = sum(micro.size for micro in micros) // self.ranks.size + max(
                map(len, batch.rows)
            )
            micros = pack(batch, tokens, min(self.budget, even), packed)
        return self.ranks.share(micros)

    def score(
        self, batch: Batch, micro: MicroBatch, sampling: Sampling, policy: Policy | None = None
    ) -> Scores:
        policy = policy or self.networks.policy
        head = functools.partial(score_tokens, policy, batch, micro, sampling)
        return Scores(*policy(micro.branches, head))

    def values(self, micro: MicroBatch, scores: Scores | None) -> Tensor:
        critic = self.networks.critic
        assert critic is not None
        values: Tensor = critic(micro.branches if critic.backbone or not scores else scores.states)
        return values.index_select(0, torch.from_numpy(micro.nodes).to(values.device))

    @torch.no_grad()
    def logprobs(self, batch: Batch, sampling: Sampling, policy: Policy | None = None) -> Floats:
        """The log-prob of each trained token [N], on every rank."""

        def attempt() -> Floats:
            logprobs_N = np.zeros(len(batch))
            for micro in self.plan(batch, np.arange(len(batch))):
                micro.store(logprobs_N, self.score(batch, micro, sampling, policy).logprobs)
            return self.ranks.sum(logprobs_N)

        return self.fitting(attempt)

    def fitting(self, attempt: Callable[[], T]) -> T:
        """Run `attempt`; out of memory, drop its gradients and run it again on smaller passes."""
        while True:
            try:
                return attempt()
            except (torch.OutOfMemoryError, MemoryError, RuntimeError) as error:
                if type(error) is RuntimeError and "allocate memory" not in str(error):
                    raise
                # The other ranks wait inside a collective, so one rank cannot start over alone.
                if self.budget == 1 or self.ranks.size > 1:
                    raise RunError(
                        "The learner is out of memory. Lower update.micro_batch_tokens or "
                        "context.max_tokens, or try update.recompute_activations, lora.rank or "
                        "more --workers."
                    ) from error
            for module in self.networks.named().values():
                module.zero_grad()
            self.budget //= 2
            logger.warning("Out of memory: passes now have up to %d tokens.", self.budget)
