"""An engine whose weights change between replies, and never within one."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import torch

from ragenv.rollout import Reply, Request
from ragenv_train import kernels
from ragenv_train.config.settings import RunSettings
from ragenv_train.models.deferred import read_in
from ragenv_train.models.fallback import Unsuitable, attempt
from ragenv_train.models.loading import load_tokenizer
from ragenv_train.models.policy import Policy
from ragenv_train.models.weights import Weights
from ragenv_train.samplers.cache_size import cache_tokens
from ragenv_train.samplers.engine import Decode, Engine
from ragenv_train.samplers.torch_engine import TorchEngine


class Replica:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._version = 0
        self._in_flight = 0
        self._admitting = asyncio.Event()
        self._admitting.set()
        self._idle = asyncio.Event()
        self._idle.set()

    async def sample(self, request: Request) -> Reply:
        while not self._admitting.is_set():
            await self._admitting.wait()
        self._in_flight += 1
        self._idle.clear()
        try:
            reply = await self.engine.sample(request)
            return Reply(reply.ids, reply.logprobs, reply.stop, reply.allowed, self._version)
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()

    async def load(self, weights: Weights, version: int) -> None:
        async with self._paused():
            self.engine.load(weights)
            self._version = version

    async def sleep(self) -> None:
        async with self._paused():
            self.engine.sleep()

    @asynccontextmanager
    async def _paused(self) -> AsyncIterator[None]:
        """Hold back new requests, and wait for those in flight."""
        self._admitting.clear()
        try:
            await self._idle.wait()
            yield
        finally:
            self._admitting.set()


def make_engine(
    settings: RunSettings, policy: Callable[[], Policy], own_weights: bool = False
) -> Engine:
    """Only the torch engine calls `policy`. It shares an fp32 policy unless `own_weights` is set."""
    tokenizer = load_tokenizer(settings.model.name, settings.model.subfolder)
    sampler = settings.sampler
    if sampler.url:
        from ragenv_train.samplers.vllm_server import VllmServer

        return VllmServer(settings, tokenizer)
    if sampler.engine == "vllm":
        from ragenv_train.samplers.vllm_engine import VllmEngine

        return VllmEngine(settings, tokenizer)
    needs_copy = own_weights or settings.model.dtype != "float32"
    model = policy().sampling_copy() if needs_copy else policy()
    read_in(model.parameters())
    return _torch_engine(settings, model.to(torch.device(settings.model.device)), tokenizer.decode)


def _torch_engine(settings: RunSettings, policy: Policy, decode: Decode) -> Engine:
    """The paged engine where it runs and passes its check, and otherwise the plain one."""
    sampler = settings.sampler
    limits = {
        "max_replies": sampler.max_replies,
        "cache_tokens": cache_tokens(policy.model.config, settings),
        "tokens_per_pass": sampler.batched_tokens,
    }

    def paged() -> Engine:
        if not policy.backbone.packed:
            raise Unsuitable("the model cannot run on prefix trees")
        from ragenv_train.samplers.paged.engine import PagedEngine

        engine = PagedEngine(policy, decode, longest=settings.longest_context, **limits)
        engine.check()
        return engine

    engine = None
    if kernels.run_on(settings.model.device) and not sampler.eager:
        engine = attempt(paged, "The sampler takes the plain path")
    return engine or TorchEngine(policy, decode, **limits)
