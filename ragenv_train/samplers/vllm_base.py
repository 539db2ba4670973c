"""What sampling from vLLM takes, in this process or over HTTP."""

import random
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ragenv.errors import Outage
from ragenv.rollout import Reply, Request
from ragenv.rollout.episode import Ids
from ragenv_train.config.models import EngineSettings
from ragenv_train.models.loading import load_config
from ragenv_train.models.weights import Weights
from ragenv_train.samplers.engine import StopRule

STALE_CACHE = "vLLM could not reset its prefix cache, so it would sample from old weights."

Drawn = tuple[list[int], list[float]]


class VllmBase:
    def __init__(self, settings: EngineSettings, tokenizer: Any) -> None:
        self._stop = StopRule(tokenizer.decode)
        self._config = load_config(settings.model.name, settings.model.subfolder)
        self._dtype = getattr(torch, settings.model.dtype)
        self._scratch = tempfile.TemporaryDirectory(
            prefix="ragenv-vllm-", dir=settings.sampler.weights_folder
        )

    async def generate(self, prompt: Ids, parameters: dict[str, Any]) -> Drawn:
        """`parameters` are those of vLLM's `SamplingParams`, which its server takes too."""
        raise NotImplementedError

    async def sample(self, request: Request) -> Reply:
        """A restricted reply is one request per choice, which the prefix cache makes cheap."""
        rng, grammar = random.Random(request.seed), request.grammar
        ids: list[int] = []
        logprobs: list[float] = []
        allowed: list[Ids] = []
        while True:
            options = grammar.allowed(tuple(ids)) if grammar else ()
            drawn: Drawn = list(options), [0.0]
            if len(options) != 1:
                parameters = _parameters(request, len(ids), options, rng.getrandbits(63))
                drawn = await self.generate(request.prompt_ids + tuple(ids), parameters)
            if not drawn[0]:
                raise Outage("vLLM gave an empty reply.")
            for token, logprob in zip(*drawn, strict=True):
                ids.append(token)
                logprobs.append(logprob)
                allowed.append(options)
                if stop := self._stop(request, ids):
                    return Reply(
                        tuple(ids), tuple(logprobs), stop, tuple(allowed) if grammar else None
                    )

    def close(self) -> None:
        self._scratch.cleanup()

    def _written(self, weights: Weights) -> str:
        """A folder with these weights, for a vLLM in another process.

        A tied output layer is written too: vLLM may hold a packed copy of it, which it renews only
        if the file has that name.
        """
        folder = Path(self._scratch.name).resolve()
        self._config.save_pretrained(folder)
        tensors = {name: w.to("cpu", self._dtype, copy=True).contiguous() for name, w in weights}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return str(folder)


def _parameters(request: Request, done: int, options: Ids, seed: int) -> dict[str, Any]:
    sampling = request.sampling
    return {
        "max_tokens": 1 if options else request.max_tokens - done,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or 0,
        "min_p": 0.0,  # A server would otherwise take these two from the model's defaults.
        "repetition_penalty": 1.0,
        "seed": seed,
        "logprobs": 0,
        "allowed_token_ids": list(options) or None,
        "stop": list(request.stop_strings[:4]),  # A server takes no more. `StopRule` has them all.
        "stop_token_ids": sorted(request.end_ids),
        "ignore_eos": True,
        "skip_special_tokens": False,
    }
