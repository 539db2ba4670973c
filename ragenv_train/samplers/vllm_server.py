"""Samples from a running vLLM server, and replaces its weights through its development routes."""

import asyncio
import contextlib
import http.client
import json
import os
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from ragenv.errors import Outage, UsageError, first_line
from ragenv.rollout.episode import Ids
from ragenv.rollout.threads import in_thread
from ragenv_train.config.models import EngineSettings
from ragenv_train.models.weights import Weights
from ragenv_train.samplers.vllm_base import STALE_CACHE, Drawn, VllmBase

_HELLO_SECONDS = 10.0
_MAX_CONNECTIONS = 512
_SAMPLE_TEXT = "Tokenizers differ: Zoë's 12,345 boxes √ \n\t(x+y)"
_START_IT = "Start it with VLLM_SERVER_DEV_MODE=1 and --logprobs-mode processed_logprobs."


class VllmServer(VllmBase):
    def __init__(self, settings: EngineSettings, tokenizer: Any) -> None:
        super().__init__(settings, tokenizer)
        self._url, self._seconds = urlsplit(str(settings.sampler.url)), _HELLO_SECONDS
        self._slots = asyncio.Semaphore(min(settings.sampler.max_replies, _MAX_CONNECTIONS))
        try:
            self._model = self._checked_model(settings, tokenizer)
            self._call("/is_paused")
        except Outage as error:
            self.close()
            raise UsageError(f"{error} {_START_IT}") from error
        self._seconds = settings.sampler.seconds

    async def generate(self, prompt: Ids, parameters: dict[str, Any]) -> Drawn:
        body = {"model": self._model, "prompt": prompt, "return_token_ids": True, **parameters}
        async with self._slots:
            [choice] = (await in_thread(self._call, "/v1/completions", body))["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def load(self, weights: Weights) -> None:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": self._written(weights)}}
        self._call("/pause?mode=wait", {})
        try:
            self._call("/collective_rpc", reload)
            if self._call("/reset_prefix_cache", {}).get("success") is False:
                raise Outage(STALE_CACHE)
        finally:
            self._call("/resume", {})

    def rest(self) -> None:
        """The server has its own memory."""

    def _checked_model(self, settings: EngineSettings, tokenizer: Any) -> str:
        served = self._call("/v1/models").get("data") or [{}]
        wanted = settings.sampler.served_model or settings.model.name
        for model in served:
            names = {PurePosixPath(str(model.get(key))).name for key in ("id", "root")}
            if PurePosixPath(wanted).name in names:
                break
        else:
            raise UsageError(
                f"The server at {self._url.netloc} has {served[0].get('id')}, not {wanted}. If that "
                "is the same model, name it in sampler.served_model."
            )
        asked = {"model": model["id"], "prompt": _SAMPLE_TEXT, "add_special_tokens": False}
        if self._call("/tokenize", asked)["tokens"] != tokenizer.encode(
            _SAMPLE_TEXT, add_special_tokens=False
        ):
            raise UsageError(
                f"The server at {self._url.netloc} has another tokenizer than {wanted}."
            )
        if (
            limit := model.get("max_model_len") or settings.longest_context
        ) < settings.longest_context:
            raise UsageError(f"context.max_tokens is above the server's limit of {limit}.")
        return str(model["id"])

    def _call(self, route: str, body: object = None) -> Any:
        secure = self._url.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("VLLM_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        where = f"The vLLM server at {self._url.netloc}"
        try:
            with contextlib.closing(kind(self._url.netloc, timeout=self._seconds)) as connection:
                data = None if body is None else json.dumps(body)
                connection.request("POST" if data else "GET", route, data, headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
            if response.status != 200:
                raise Outage(f"{where} answered {route} with {response.status}: {text[:300]}")
            return json.loads(text or "{}") or {}
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Outage(f"{where} did not answer {route}: {first_line(error)}.") from error
