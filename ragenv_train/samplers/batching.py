"""What the torch sampler's two engines share: the replies in flight, and the loop that advances them.

The requests in flight advance together, as far as they fit in the cache. New requests join them every
few tokens, so an episode does not wait for the longest reply.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ragenv.chat.message import Ids, PlacedImages
from ragenv.errors import RunError
from ragenv.rollout import Reply, Request
from ragenv.rollout.groups import members_by_group
from ragenv_train.models.fallback import is_out_of_memory
from ragenv_train.models.policy import Policy
from ragenv_train.models.weights import Weights, by_layer
from ragenv_train.samplers.cursor import Cursor
from ragenv_train.samplers.engine import Decode, PartialReply, StopRule

logger = logging.getLogger(__name__)


class Job(PartialReply):
    cursor: Cursor
    """At first a job shares this with others that have its prompt."""

    def __init__(self, request: Request, stop_rule: StopRule) -> None:
        super().__init__(request, stop_rule)
        self.future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self.most_tokens = len(request.prompt_ids) + request.max_tokens
        self._shares_cursor = True
        self._uniforms: list[float] = []

    def own_cursor(self) -> Cursor:
        """The job's cursor, which is first copied if other jobs share it. It has room for the reply."""
        if self._shares_cursor:
            self.cursor = self.cursor.fork(self.request.max_tokens)
            self._shares_cursor = False
        return self.cursor

    def next_uniforms(self, count: int) -> list[float]:
        """Random numbers for the next tokens. They last until `extend`, so a step can be retried."""
        while len(self._uniforms) < count:
            self._uniforms.append(self.rng.random())
        return self._uniforms[:count]

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        """Add drawn tokens up to the reply's end, and those that the grammar then forces."""
        del self._uniforms[: len(tokens)]
        known = len(self.ids)
        reply = None
        for token, logprob in zip(tokens, logprobs, strict=True):
            if reply := self.append(token, logprob):
                break
        while reply is None and len(self.options) == 1:
            reply = self.append(self.options[0], 0.0)
        if reply is not None:
            self.future.set_result(reply)
        if reply is None or not self._shares_cursor:
            self.own_cursor().extend(self.ids[known:])


class BatchingEngine(ABC):
    """`decode` turns ids into text, for stop strings.

    The cache keeps at most `cache_tokens`, or one request's if that is more.
    """

    def __init__(
        self,
        policy: Policy,
        decode: Decode,
        *,
        max_replies: int = 1024,
        cache_tokens: int = 65_536,
        tokens_per_pass: int = 4096,
    ) -> None:
        self._policy = policy
        self._stop_rule = StopRule(decode)
        self._max_replies = max_replies
        self._cache_tokens = cache_tokens
        self._tokens_per_pass = tokens_per_pass
        self._waiting: deque[Job] = deque()
        self._loop: asyncio.Task[None] | None = None

    @abstractmethod
    def _clear_cache(self) -> None:
        """Free the cache. The next one follows `_cache_tokens` and `_tokens_per_pass`."""

    @abstractmethod
    def _step(self, jobs: list[Job]) -> None:
        """Advance as many of the jobs as there is room for."""

    async def sample(self, request: Request) -> Reply:
        job = Job(request, self._stop_rule)
        self._waiting.append(job)
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._run())
        return await job.future

    def load(self, weights: Weights) -> None:
        current = self._policy.model.state_dict()
        for layer in by_layer(weights):
            pairs = [(current[name], weight) for name, weight in layer]
            # The learner may share the policy.
            if changed := [(old, new) for old, new in pairs if old.data_ptr() != new.data_ptr()]:
                _copy_together(changed)
        self._clear_cache()

    def sleep(self) -> None:
        self._clear_cache()

    def close(self) -> None:
        self._clear_cache()

    def _resize_cache(self, tokens: int, jobs: list[Job]) -> None:
        self._cache_tokens = tokens
        self._clear_cache()
        for job in jobs:
            job.cursor.forget()

    async def _run(self) -> None:
        jobs: list[Job] = []
        try:
            while jobs or self._waiting:
                self._admit(jobs)
                if jobs:
                    self._step_or_shrink(jobs)
                await asyncio.sleep(0)  # Finished episodes now take their turn and ask again.
                jobs = [job for job in jobs if not job.future.done()]
        except Exception as error:
            for job in (*jobs, *self._waiting):
                if not job.future.done():
                    job.future.set_exception(error)
            self._waiting.clear()
            self._clear_cache()

    def _admit(self, jobs: list[Job]) -> None:
        """Move waiting jobs to `jobs`."""
        cursors: dict[tuple[Ids, PlacedImages], Cursor] = {}
        while self._waiting and len(jobs) < self._max_replies:
            job = self._waiting.popleft()
            if job.future.done():  # Its caller was cancelled.
                continue
            prompt = (job.request.prompt_ids, job.request.images)
            job.cursor = cursors.get(prompt) or cursors.setdefault(prompt, Cursor(*prompt))
            jobs.append(job)
            if job.most_tokens > self._cache_tokens:
                self._resize_cache(job.most_tokens, jobs)

    def _step_or_shrink(self, jobs: list[Job]) -> None:
        """If memory runs out, halve the cache and the passes. The replies so far are kept."""
        try:
            with torch.inference_mode():
                self._step(jobs)
            return
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            longest = max(job.most_tokens for job in jobs)
            if self._cache_tokens <= longest and self._tokens_per_pass == 1:
                raise RunError(
                    "The sampler is out of memory with a single reply. Lower context.max_tokens, "
                    "try a smaller model, or on a GPU set update.offload=true."
                ) from error
        self._tokens_per_pass = max(1, self._tokens_per_pass // 2)
        self._resize_cache(max(longest, self._cache_tokens // 2), jobs)
        logger.warning(
            "Out of memory: the sampler now keeps up to %d tokens, and computes %d at a time.",
            self._cache_tokens,
            self._tokens_per_pass,
        )

    def _draw(self, jobs: list[Job], hidden: Tensor, rows: list[int]) -> None:
        """Draw the next token of jobs that sample in the same way. Job i follows `hidden[rows[i]]`.

        Jobs that share a row must have the same options. Each job draws a uniform number: 0.6 takes
        column 1 of the cumulative [0.5, 0.8, 1.0].
        """
        request, allowed = jobs[0].request, None
        if request.grammar:
            options = {row: job.options for row, job in zip(rows, jobs, strict=True)}
            allowed = [options[row] for row in range(len(hidden))]
        logprobs, ids, _ = self._policy.distribution(hidden, request.sampling, allowed)
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        if len(hidden) < len(jobs):
            cumulative = cumulative[rows]
        uniforms = cumulative.new_tensor([job.next_uniforms(1) for job in jobs])
        columns = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True)
        columns = columns[:, 0].clamp(max=logprobs.shape[1] - 1)
        if not request.sampling.temperature:
            columns = logprobs.argmax(-1)[rows]
        chosen = logprobs[rows, columns].tolist()
        require_finite(chosen)
        tokens = columns.tolist() if ids is None else ids[columns.tolist()].tolist()
        for job, token, logprob in zip(jobs, tokens, chosen, strict=True):
            job.extend([token], [logprob])


def _copy_together(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copy each pair's second tensor into its first. A GPU does all those of one type in one launch."""
    for members in members_by_group([(old.dtype, new.dtype) for old, new in pairs]):
        torch._foreach_copy_([pairs[n][0] for n in members], [pairs[n][1] for n in members])


def require_finite(logprobs: ArrayLike) -> None:
    if not np.isfinite(logprobs).all():
        raise FloatingPointError("The model's output is not finite. Try a lower actor.lr.")
