"""Samples from a policy in this process, on a CPU or a CUDA GPU.

All requests in flight advance together, one token per pass. A new request joins at the next token,
so no episode waits for another's reply to finish.
"""

import asyncio
import functools
import random
from collections import deque
from collections.abc import Callable

import numpy as np
import torch

from ragenv.rollout import Reply, Request, Stop
from ragenv.rollout.episode import Ids
from ragenv.rollout.rewards import members_by_group
from ragenv_train.models.policy import Policy
from ragenv_train.samplers.prefix_cache import Cursor, PrefixCache

Decode = Callable[[list[int]], str]


class _Job:
    """A request, and its reply so far."""

    def __init__(self, request: Request, future: "asyncio.Future[Reply]") -> None:
        self.request, self.future = request, future
        self.cursor = Cursor(request.prompt_ids, len(request.prompt_ids) + request.max_tokens)
        self.rng = random.Random(request.seed)
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.allowed: list[Ids] = []
        self.options = request.grammar.allowed(()) if request.grammar else ()


class TorchSampler:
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
        self._source, self._policy = policy, policy.sampling_copy()
        self._decode = decode
        self._token_text = functools.cache(lambda id: decode([id]))
        self._max_replies, self._cache_tokens = max_replies, cache_tokens
        self._tokens_per_pass = tokens_per_pass
        self._waiting: deque[_Job] = deque()
        self._engine: asyncio.Task[None] | None = None
        self.drop_cache()

    async def sample(self, request: Request) -> Reply:
        job = _Job(request, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        if self._engine is None or self._engine.done():
            self._engine = asyncio.create_task(self._run())
        return await job.future

    def update_weights(self) -> None:
        """Follow the learner's policy, and forget all that was computed with the old weights."""
        if self._policy is not self._source:
            source = self._source.state_dict()
            for name, weight in self._policy.state_dict().items():
                weight.copy_(source[name])
        self.drop_cache()

    def drop_cache(self) -> None:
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
                self._step(jobs)
                await asyncio.sleep(0)  # Finished episodes now take their turn and ask again.
                jobs = [job for job in jobs if not job.future.done()]
        except Exception as error:
            for job in (*jobs, *self._waiting):
                if not job.future.done():
                    job.future.set_exception(error)
            self._waiting.clear()
            self.drop_cache()

    @torch.no_grad()
    def _step(self, jobs: list[_Job]) -> None:
        overflowed = len(self._cache) > self._cache_limit
        if overflowed:
            self.drop_cache()
            for job in jobs:
                job.cursor.computed = 0
        nodes = self._cache.advance([job.cursor for job in jobs])
        if overflowed:  # The replies in flight may need more than the limit by themselves.
            self._cache_limit = max(self._cache_tokens, len(self._cache) * 3 // 2)
        kinds = [(job.request.temperature, job.request.grammar is None) for job in jobs]
        for members in members_by_group(kinds):
            self._draw([jobs[index] for index in members], [nodes[index] for index in members])

    def _draw(self, jobs: list[_Job], nodes: list[int]) -> None:
        """One token for each job, by inverting the cumulative distribution at its own uniform."""
        states: dict[tuple[int, Ids], int] = {}
        rows = [
            states.setdefault((node, job.options), len(states))
            for node, job in zip(nodes, jobs, strict=True)
        ]
        request = jobs[0].request
        logprobs, ids = self._policy.distribution(
            self._cache.hidden([node for node, _ in states]),
            request.temperature,
            [options for _, options in states] if request.grammar else None,
        )
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)[rows]
        uniforms = cumulative.new_tensor([job.rng.random() for job in jobs])
        columns = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        columns = columns[:, 0].clamp(max=logprobs.shape[1] - 1)
        chosen = logprobs[rows, columns].tolist()
        if not np.isfinite(chosen).all():
            raise FloatingPointError("The model's output is not finite. Try a lower actor.lr.")
        tokens = columns.tolist() if ids is None else ids[columns.tolist()].tolist()
        for job, token, logprob in zip(jobs, tokens, chosen, strict=True):
            stop = self._append(job, token, logprob)
            while stop is None and len(job.options) == 1:  # No choice, so no need for the model.
                stop = self._append(job, job.options[0], 0.0)
            if stop is not None and not job.future.done():
                allowed = tuple(job.allowed) if job.request.grammar else None
                job.future.set_result(Reply(tuple(job.ids), tuple(job.logprobs), stop, allowed))

    def _append(self, job: _Job, token: int, logprob: float) -> Stop | None:
        request = job.request
        job.cursor.append(token)
        job.ids.append(token)
        job.logprobs.append(logprob)
        job.allowed.append(job.options)
        if token in request.end_ids:
            return Stop.END_TOKEN
        if request.grammar:
            job.options = request.grammar.allowed(tuple(job.ids))
            if not job.options:
                return Stop.COMPLETE
        for string in request.stop_strings:
            # A token is at least one byte, so the string lies within that many of the last tokens.
            may_end_it = not string.isascii() or string[-1] in self._token_text(token) + " "
            if may_end_it and string in self._decode(job.ids[-len(string.encode()) - 1 :]):
                return Stop.STOP_STRING
        return Stop.LENGTH if len(job.ids) == request.max_tokens else None
