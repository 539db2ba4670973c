"""Samples from a policy in this process, on a CPU or a CUDA GPU.

The requests in flight advance together, one token per pass, as far as they fit in the cache. New
requests join them every few tokens, so an episode does not wait for the longest reply.
"""

import asyncio
import logging
from collections import deque

import numpy as np
import torch

from ragenv.errors import RunError
from ragenv.rollout import Reply, Request
from ragenv.rollout.episode import Ids
from ragenv.rollout.rewards import members_by_group
from ragenv_train.models.memory import is_out_of_memory
from ragenv_train.models.policy import Policy
from ragenv_train.models.weights import Weights
from ragenv_train.samplers.cursor import Cache, Cursor
from ragenv_train.samplers.engine import Decode, PartialReply, StopRule
from ragenv_train.samplers.prefix_cache import PrefixCache
from ragenv_train.samplers.prepacking import Prepacked
from ragenv_train.samplers.row_cache import NoCache, RowCache, own_cache_works

logger = logging.getLogger(__name__)


class _Job(PartialReply):
    cursor: Cursor
    """Until its first token, a job shares this with others that have its prompt."""

    def __init__(self, request: Request, stop_rule: StopRule) -> None:
        super().__init__(request, stop_rule)
        self.future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self.most_tokens = len(request.prompt_ids) + request.max_tokens
        self.uniform = self.rng.random()
        """Picks the next token. It is drawn ahead, so that a step can be tried again."""

    def extend(self, token: int, logprob: float) -> None:
        """Add a drawn token, and those that the grammar then forces, which need no model."""
        known = len(self.ids)
        reply = self.append(token, logprob)
        while reply is None and len(self.options) == 1:
            reply = self.append(self.options[0], 0.0)
        if reply is not None:
            self.future.set_result(reply)
            return
        self.uniform = self.rng.random()
        if not known:
            self.cursor = self.cursor.fork(self.request.max_tokens)
        for id in self.ids[known:]:
            self.cursor.append(id)


class TorchEngine:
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
        backbone = policy.backbone
        self._splits_prompts = backbone.packed or own_cache_works(backbone, splits_prompts=True)
        self._has_cache = self._splits_prompts or own_cache_works(backbone)
        if not self._has_cache:
            logger.warning(
                "The cache of %s does not give the right results. Each sampled token therefore "
                "computes its whole row again, which is very slow.",
                type(policy.model).__name__,
            )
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
        self._cache = self._new_cache()
        if self._policy.backbone.device.type == "cuda":
            torch.cuda.empty_cache()  # The learner may be another process on the same GPU.

    def _new_cache(self) -> Cache:
        backbone = self._policy.backbone
        if backbone.packed:
            return PrefixCache(backbone, self._cache_tokens, self._tokens_per_pass)
        if self._has_cache:
            tokens_per_pass = self._tokens_per_pass if self._splits_prompts else None
            return RowCache(backbone, self._cache_tokens, tokens_per_pass)
        return NoCache(backbone, self._tokens_per_pass)

    def _resize_cache(self, tokens: int, jobs: list[_Job]) -> None:
        self._cache_tokens = tokens
        self._cache = self._new_cache()
        for job in jobs:
            job.cursor.forget()

    async def _run(self) -> None:
        jobs: list[_Job] = []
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
            self.rest()

    def _admit(self, jobs: list[_Job]) -> None:
        """Move waiting jobs to `jobs`."""
        cursors: dict[Ids, Cursor] = {}
        while self._waiting and len(jobs) < self._max_replies:
            job = self._waiting.popleft()
            if job.future.done():  # Its caller was cancelled.
                continue
            prompt = job.request.prompt_ids
            job.cursor = cursors.get(prompt) or cursors.setdefault(prompt, Cursor(prompt))
            jobs.append(job)
            if job.most_tokens > self._cache_tokens:
                self._resize_cache(job.most_tokens, jobs)

    def _step_or_shrink(self, jobs: list[_Job]) -> None:
        """If memory runs out, halve the cache and the passes. The replies so far are kept."""
        try:
            with torch.inference_mode(), self._prepacked:
                self._step(jobs)
            return
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            longest = max(job.most_tokens for job in jobs)
            if self._cache_tokens <= longest and self._tokens_per_pass == 1:
                raise RunError(
                    "The sampler is out of memory with a single reply. Lower context.max_tokens, "
                    "or try update.offload or a smaller model."
                ) from error
        self._tokens_per_pass = max(1, self._tokens_per_pass // 2)
        self._resize_cache(max(longest, self._cache_tokens // 2), jobs)
        logger.warning(
            "Out of memory: the sampler now keeps up to %d tokens, and computes %d at a time.",
            self._cache_tokens,
            self._tokens_per_pass,
        )

    def _step(self, jobs: list[_Job]) -> None:
        states = self._cache.advance(list(dict.fromkeys(job.cursor for job in jobs)))
        ready = [job for job in jobs if job.cursor in states]
        kinds = [(job.request.sampling, job.request.grammar is None) for job in ready]
        for members in members_by_group(kinds):
            alike = [ready[index] for index in members]
            self._draw(alike, [states[job.cursor] for job in alike])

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
        logprobs, ids, _ = self._policy.distribution(
            self._cache.hidden([node for node, _ in states]),
            request.sampling,
            [options for _, options in states] if request.grammar else None,
        )
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        if len(states) < len(jobs):
            cumulative = cumulative[rows]
        uniforms = cumulative.new_tensor([job.uniform for job in jobs])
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
