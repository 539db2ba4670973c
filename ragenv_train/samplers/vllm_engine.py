"""Samples from a vLLM engine that this process owns. It is the only importer of vllm."""

import asyncio
import itertools
import os
from typing import Any

import torch
from pydantic import ValidationError
from transformers import AutoConfig

from ragenv.chat.message import Ids, PlacedImages
from ragenv.errors import Outage, RunError, UsageError, first_line, require
from ragenv_train.config.settings import RunSettings
from ragenv_train.models.weights import Weights
from ragenv_train.samplers import vllm_images
from ragenv_train.samplers.vllm_base import STALE_CACHE, Completion, VllmBase

_DISCARD_WEIGHTS = 2  # A level of sleep.
_WITHOUT_VLLM = "sampler.engine=torch needs no vLLM."


class VllmEngine(VllmBase):
    def __init__(self, settings: RunSettings, tokenizer: Any) -> None:
        super().__init__(settings, tokenizer)
        sampler = settings.sampler
        self._in_process = sampler.tensor_parallel == 1
        shares_gpu = settings.model.device == "cuda" and not (sampler.replicas or sampler.staleness)
        self._sleeps = sampler.free_cache and shares_gpu
        self._asleep = False
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Weights are handed over in memory.
        # vLLM runs many families on transformers' own classes, which the learner uses too. The hook
        # would put compiled code into their `forward`, where a learner in another thread would run it.
        os.environ["VLLM_USE_BYTECODE_HOOK"] = "0"
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # A replica never spans nodes.
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        self._vllm = require("vllm", "vllm")
        threads = torch.get_num_threads()
        try:
            self._llm = self._vllm.LLM(
                self._source,
                dtype=settings.model.dtype,
                seed=settings.seed,
                max_model_len=self._longest,
                max_num_batched_tokens=sampler.batched_tokens,
                max_num_seqs=min(sampler.max_replies, sampler.batched_tokens),
                tensor_parallel_size=sampler.tensor_parallel,
                distributed_executor_backend="uni" if self._in_process else "mp",
                gpu_memory_utilization=sampler.memory_share,
                enforce_eager=sampler.eager,
                enable_sleep_mode=self._sleeps,
                enable_prefix_caching=True,
                logprobs_mode="processed_logprobs",  # After temperature and any restriction.
                generation_config="vllm",
                **vllm_images.engine_options(self._processor, self._longest),
            )
        except (ValueError, RuntimeError) as error:
            super().close()
            cause = first_line(error)
            if isinstance(error, ValidationError):  # Its first line only counts the errors.
                cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UsageError(f"vLLM could not start: {cause}\n{_WITHOUT_VLLM}") from error
        finally:
            # For some families, vLLM registers a config class of its own.
            AutoConfig.register(self._config.model_type, type(self._config), exist_ok=True)
            # vLLM leaves torch with one thread, which suits its loop but not the work on weights.
            self._vllm_threads = torch.get_num_threads()
            self._own_threads = _use_threads(threads)
        self._request_ids = itertools.count()
        self._futures: dict[str, asyncio.Future[Completion]] = {}
        self._runner: asyncio.Task[None] | None = None

    async def generate(
        self, prompt: Ids, images: PlacedImages, parameters: dict[str, Any]
    ) -> Completion:
        request_id = str(next(self._request_ids))
        final_only = self._vllm.sampling_params.RequestOutputKind.FINAL_ONLY
        sampling = self._vllm.SamplingParams(**parameters, output_kind=final_only)
        if images:
            renderer, placeholder = self._llm.renderer, self._reserved_ids[0]
            tokens = vllm_images.engine_input(renderer, prompt, images, placeholder)
        else:
            tokens = {"type": "token", "prompt_token_ids": list(prompt)}
        self._llm.llm_engine.add_request(request_id, tokens, sampling)
        self._futures[request_id] = asyncio.get_running_loop().create_future()
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run())
        try:
            return await self._futures[request_id]
        finally:
            if self._futures.pop(request_id, None) is not None:  # The caller was cancelled.
                self._llm.llm_engine.abort_request([request_id])

    def load(self, weights: Weights) -> None:
        if self._asleep:
            self._wake("weights")
        source: dict[str, Any] = {}
        if self._in_process:
            layers = self._format.layers(weights)
            source["weights_iterator"] = (item for layer in layers for item in layer.items())
        else:
            source["weights_path"] = self._write_weights(weights)
        try:
            self._llm.collective_rpc("reload_weights", kwargs=source)
        except (ValueError, RuntimeError) as error:
            raise RunError(
                f"vLLM could not take the learner's weights: {first_line(error)}\n{_WITHOUT_VLLM}"
            ) from error
        if self._asleep:
            self._wake("kv_cache")
            self._asleep = False
        if self._processor:
            # Even if the tower is frozen: the reload dropped features that the scheduler counts on.
            self._llm.llm_engine.reset_encoder_cache()
            self._llm.reset_mm_cache()
        if not self._llm.reset_prefix_cache():
            raise Outage(STALE_CACHE)

    def sleep(self) -> None:
        if self._sleeps and not self._asleep:
            self._llm.sleep(level=_DISCARD_WEIGHTS)
            self._asleep = True

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()
        super().close()

    def _wake(self, part: str) -> None:
        try:
            self._llm.wake_up(tags=[part])
        except RuntimeError as error:
            raise RunError(
                f"vLLM could not take its memory back: {first_line(error)}\n"
                "Lower sampler.memory_share, or set update.offload=true."
            ) from error

    async def _run(self) -> None:
        _use_threads(self._vllm_threads)
        try:
            while self._futures:
                for output in self._llm.llm_engine.step():
                    if output.finished:
                        self._finish(output)
                await asyncio.sleep(0)  # Finished episodes now take their turn and ask again.
        except Exception as error:
            while self._futures:
                _, future = self._futures.popitem()
                if not future.done():
                    future.set_exception(error)
        finally:
            _use_threads(self._own_threads)

    def _finish(self, output: Any) -> None:
        future = self._futures.pop(output.request_id, None)
        if future is not None and not future.done():
            reply = output.outputs[0]
            steps = zip(reply.token_ids, reply.logprobs, strict=True)
            logprobs = [candidates[token].logprob for token, candidates in steps]
            future.set_result((list(reply.token_ids), logprobs))


def _use_threads(count: int) -> int:
    """Returns how many torch then has. vLLM's CPU build ignores a change, and warns of it."""
    if count != torch.get_num_threads():
        torch.set_num_threads(count)
    return torch.get_num_threads()
