"""Samples from a policy in this process, on a CPU or a CUDA GPU.

All requests in flight advance together, one token per pass. A new request joins at the next token,
so no episode waits for another's reply to finish.
"""

import asyncio
from collections import deque

import numpy as np
import torch

from ragenv.rollout import Reply, Request
from ragenv.rollout.episode import Ids
from ragenv.rollout.rewards import members_by_group
from ragenv_train.models.policy import Policy
from ragenv_train.models.weights import Weights
from ragenv_train.samplers.engine import Decode, PartialReply, StopRule
from ragenv_train.samplers.prefix_cache import Cursor, PrefixCache
from ragenv_train.samplers.prepacking import Prepacked


class _Job(PartialReply):
    def __init__(self, request: Request, stop_rule: StopRule) -> None:
        super().__init__(request, stop_rule)
        self.future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self.cursor = Cursor(request.prompt_ids, len(request.prompt_ids) + request.max_tokens)

    def extend(self, token: int, logprob: float) -> None:
        """Add a drawn token, and those that the grammar then forces, which need no model."""
        self.cursor.append(token)
        reply = self.append(token, logprob)
        while reply is None and len(self.options) == 1:
            self.cursor.append(self.options[0])
            reply = self.append(self.options[0], 0.0)
        if reply is not None and not self.future.done():
            self.future.set_result(reply)


class TorchEngine:
    """`decode` turns ids into text, for stop strings."""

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
        self._waiting: deque[_Job] = deque()
        self._runner: asyncio.Task[None] | None = None
        self.rest()

    async def sample(self, request: Request) -> Reply:
        job = _Job(request, self._stop_rule)
        self._waiting.append(job)
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run())
        return await job.future

    def load(self, weights: Weights) -> None:
        current = self._policy.model.state_dict()
        for name, weight in weights:
            if current[name].data_ptr() != weight.data_ptr():  # The learner may share the policy.
                current[name].copy_(weight)
        self.rest()

    def close(self) -> None:
        self.rest()

    def rest(self) -> None:
        self._prepacked = Prepacked(self._policy)
        self._clear_cache()

    def _clear_cache(self) -> None:
        self._cache = PrefixCache(self._policy.backbone, self._tokens_per_pass)
        self._cache_limit = self._cache_tokens

    async def _run(self) -> None:
        jobs: list[_Job] = []
        try:
            while jobs or self._waiting:
                if self._waiting:
                    while self._waiting and len(jobs) < self._max_replies:
                        jobs.append(self._waiting.popleft())
                    jobs.sort(key=lambda job: job.request.prompt_ids)  # Relatives side by side.
                with self._prepacked:
                    self._step(jobs)
                await asyncio.sleep(0)  # Finished episodes now take their turn and ask again.
                jobs = [job for job in jobs if not job.future.done()]
        except Exception as error:
            for job in (*jobs, *self._waiting):
                if not job.future.done():
                    job.future.set_exception(error)
            self._waiting.clear()
            self.rest()

    @torch.inference_mode()
    def _step(self, jobs: list[_Job]) -> None:
        overflowed = len(self._cache) > self._cache_limit
        if overflowed:
            self._clear_cache()
            for job in jobs:
                job.cursor.computed = 0
        nodes = self._cache.advance([job.cursor for job in jobs])
        if overflowed:  # The replies in flight may need more than the limit by themselves.
            self._cache_limit = max(self._cache_tokens, len(self._cache) * 3 // 2)
        kinds = [(job.request.sampling, job.request.grammar is None) for job in jobs]
        for members in members_by_group(kinds):
            self._draw([jobs[index] for index in members], [nodes[index] for index in members])

    def _draw(self, jobs: list[_Job], nodes: list[int]) -> None:
        """Draw the next token of jobs that sample in the same way.

        Jobs in one state share a row of the distribution: nodes [7, 7, 9] have the `rows` [0, 0, 1].
        Each job draws a uniform number: 0.6 takes column 1 of the cumulative [0.5, 0.8, 1.0].
        """
        states: dict[tuple[int, Ids], int] = {}
        rows = [
            states.setdefault((node, job.options), len(states))
            for node, job in zip(nodes, jobs, strict=True)
        ]
        request = jobs[0].request
        logprobs, ids = self._policy.distribution(
            self._cache.hidden([node for node, _ in states]),
            request.sampling,
            [options for _, options in states] if request.grammar else None,
        )
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        if len(states) < len(jobs):
            cumulative = cumulative[rows]
        uniforms = cumulative.new_tensor([job.rng.random() for job in jobs])
        columns = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        columns = columns[:, 0].clamp(max=logprobs.shape[1] - 1)
        if not request.sampling.temperature:
            columns = logprobs.argmax(-1)[rows]
        chosen = logprobs[rows, columns].tolist()
        if not np.isfinite(chosen).all():
            raise FloatingPointError("The model's output is not finite. Try a lower actor.lr.")
        tokens = columns.tolist() if ids is None else ids[columns.tolist()].tolist()
        for job, token, logprob in zip(jobs, tokens, chosen, strict=True):
            job.extend(token, logprob)
