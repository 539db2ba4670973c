"""The torch sampler's steps on a GPU.

Free replies draw several tokens on the device before the host looks for their ends. A restricted reply
needs the host after each token, since its grammar then says what may follow.
"""

import logging
from typing import Any

from ragenv.rollout import Sampling
from ragenv.rollout.groups import members_by_group
from ragenv_train.models.policy import Policy
from ragenv_train.samplers.batching import BatchingEngine, Job, require_finite
from ragenv_train.samplers.engine import Decode
from ragenv_train.samplers.paged.check import check_runner
from ragenv_train.samplers.paged.runner import BURST, Runner

logger = logging.getLogger(__name__)


class PagedEngine(BatchingEngine):
    def __init__(
        self, policy: Policy, decode: Decode, *, longest: int = 4096, **limits: Any
    ) -> None:
        """No learner may share `policy`. `longest` is the longest sequence to expect."""
        super().__init__(policy, decode, **limits)
        self.runner = Runner(policy, self._max_replies, self._tokens_per_pass, longest)
        self._clear_cache()

    def check(self) -> float:
        """Return its log-probs' gap from the plain model's, or raise an error if it samples wrongly."""
        gap = check_runner(self.runner, self._policy, self._tokens_per_pass)
        self._clear_cache()
        parts = ["a paged cache"]
        parts += ["fused layers"] * self.runner.network.is_fused
        parts += ["CUDA graphs"] * self.runner.graphs.enabled
        logger.info("The sampler uses %s.", ", ".join(parts))
        return gap

    def _clear_cache(self) -> None:
        self.runner.reset(self._cache_tokens, self._tokens_per_pass)

    def _step(self, jobs: list[Job]) -> None:
        steps = min(BURST, max(job.request.max_tokens - len(job.ids) for job in jobs))
        running = self.runner.prepare([job.own_cursor() for job in jobs], steps)
        kinds = [
            (job.request.sampling, job.request.grammar is None) for job in jobs[: len(running)]
        ]
        for members in members_by_group(kinds):
            alike = [jobs[index] for index in members]
            sampling, is_free = kinds[members[0]]
            if is_free:
                self._draw_burst(alike, sampling, steps)
            else:
                self._draw_restricted(alike)

    def _draw_burst(self, jobs: list[Job], sampling: Sampling, steps: int) -> None:
        cursors = [job.cursor for job in jobs]
        uniforms = [job.next_uniforms(steps) for job in jobs]
        tokens, logprobs = self.runner.draw(cursors, sampling, uniforms)
        require_finite(logprobs)
        for job, own_tokens, own_logprobs in zip(
            jobs, tokens.tolist(), logprobs.tolist(), strict=True
        ):
            job.extend(own_tokens, own_logprobs)
            job.cursor.computed = job.cursor.length - 1

    def _draw_restricted(self, jobs: list[Job]) -> None:
        hidden = self.runner.hidden([job.cursor for job in jobs])
        for job in jobs:
            job.cursor.computed = job.cursor.length
        self._draw(jobs, hidden, list(range(len(jobs))))
