"""Sampled tokens a second on nano-vllm's workload. It needs a GPU.

There are 256 unrelated requests, with 100 to 1,024 tokens in and as many out, at temperature 0.6.
"""

import argparse
import asyncio
import itertools
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.speed.models import require_gpu, run_settings
from benchmarks.speed.work import Done
from ragenv.rollout import Request, Sampling
from ragenv_train.learner.networks import load_policy
from ragenv_train.samplers.replica import make_engine

REQUESTS, SHORTEST, LONGEST = 256, 100, 1024


def ragenv(args: argparse.Namespace) -> Iterator[Done]:
    return _rounds(args, eager=False)


def eager(args: argparse.Namespace) -> Iterator[Done]:
    """The torch sampler's plain path."""
    return _rounds(args, eager=True)


def _rounds(args: argparse.Namespace, eager: bool) -> Iterator[Done]:
    require_gpu()
    settings = run_settings(args, {"sampler": {"eager": eager}})
    engine = make_engine(settings, lambda: load_policy(settings.model, settings.seed))

    async def sample(requests: list[Request]) -> int:
        replies = await asyncio.gather(*map(engine.sample, requests))
        return sum(len(reply.ids) for reply in replies)

    for seed in itertools.count():
        requests, start = _requests(seed), time.perf_counter()
        tokens = asyncio.run(sample(requests))
        seconds = time.perf_counter() - start
        yield Done(remark=f"{tokens} tokens, {tokens / seconds:,.0f} a second", seconds=seconds)


def _requests(seed: int) -> list[Request]:
    """The lengths are the same in every round. The ids are new, so that nothing is cached."""
    lengths = np.random.default_rng(0).integers(SHORTEST, LONGEST + 1, (REQUESTS, 2)).tolist()
    rng = np.random.default_rng(seed)
    return [
        Request(tuple(rng.integers(2, 400, prompt).tolist()), reply, Sampling(0.6), n, frozenset())
        for n, (prompt, reply) in enumerate(lengths)
    ]
