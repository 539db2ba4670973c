"""The torch sampler's plain engine. It runs any model, on a CPU or a GPU, one token per pass."""

import logging
from typing import Any

from ragenv.chat.message import Ids
from ragenv.rollout.groups import members_by_group
from ragenv_train.models.policy import Policy
from ragenv_train.samplers.batching import BatchingEngine, Job
from ragenv_train.samplers.cursor import Cache
from ragenv_train.samplers.engine import Decode
from ragenv_train.samplers.prefix_cache import PrefixCache
from ragenv_train.samplers.prepacking import Prepacked
from ragenv_train.samplers.row_cache import NoCache, RowCache, own_cache_works

logger = logging.getLogger(__name__)


class TorchEngine(BatchingEngine):
    def __init__(self, policy: Policy, decode: Decode, **limits: Any) -> None:
        super().__init__(policy, decode, **limits)
        backbone = policy.backbone
        self._splits_prompts = backbone.packed or own_cache_works(backbone, splits_prompts=True)
        self._has_cache = self._splits_prompts or own_cache_works(backbone)
        if not self._has_cache:
            logger.warning(
                "The cache of %s does not give the right results. Each sampled token therefore "
                "computes its whole row again, which is very slow.",
                type(policy.model).__name__,
            )
        self._clear_cache()

    def _clear_cache(self) -> None:
        # A vision tower is left as it is, so that its features are the same for the learner.
        self._prepacked = Prepacked(self._policy.backbone.model, self._policy.output_layer)
        self._cache = self._new_cache()

    def _new_cache(self) -> Cache:
        backbone = self._policy.backbone
        if backbone.packed:
            return PrefixCache(backbone, self._cache_tokens, self._tokens_per_pass)
        if self._has_cache:
            tokens_per_pass = self._tokens_per_pass if self._splits_prompts else None
            return RowCache(backbone, self._cache_tokens, tokens_per_pass)
        return NoCache(backbone, self._tokens_per_pass)

    def _step(self, jobs: list[Job]) -> None:
        with self._prepacked:
            states = self._cache.advance(list(dict.fromkeys(job.cursor for job in jobs)))
            ready = [job for job in jobs if job.cursor in states]
            kinds = [(job.request.sampling, job.request.grammar is None) for job in ready]
            for members in members_by_group(kinds):
                alike = [ready[index] for index in members]
                self._draw_from_states(alike, [states[job.cursor] for job in alike])

    def _draw_from_states(self, jobs: list[Job], states: list[int]) -> None:
        """Jobs in one state share a distribution: the states [7, 7, 9] have the rows [0, 0, 1]."""
        distinct: dict[tuple[int, Ids], int] = {}
        rows = [
            distinct.setdefault((state, job.options), len(distinct))
            for state, job in zip(states, jobs, strict=True)
        ]
        self._draw(jobs, self._cache.hidden([state for state, _ in distinct]), rows)
