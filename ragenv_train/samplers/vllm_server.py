"""Samples from a running vLLM server, and replaces its weights through its development routes."""

import asyncio
import contextlib
import ssl
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import httpx

from ragenv.api_models.keys import bearer_if_set, without_secrets
from ragenv.errors import Outage, UsageError, first_line
from ragenv.rollout.episode import Ids
from ragenv_train.config.models import EngineSettings
from ragenv_train.models.loading import context_limit
from ragenv_train.models.weights import Weights
from ragenv_train.samplers.vllm_base import STALE_CACHE, Completion, VllmBase

_START_UP_SECONDS = 10.0
_MAX_CONNECTIONS = 512
_SAMPLE_TEXT = "Tokenizers differ: Zoë's 12,345 boxes √ \n\t(x+y)"
_HOW_TO_START = "Start it with VLLM_SERVER_DEV_MODE=1 and --logprobs-mode processed_logprobs."


class VllmServer(VllmBase):
    def __init__(self, settings: EngineSettings, tokenizer: Any) -> None:
        super().__init__(settings, tokenizer)
        url = urlsplit(str(settings.sampler.url))
        self._name = f"The vLLM server at {url.netloc}"
        self._secrets = bearer_if_set("VLLM_API_KEY")
        # A client per request: a shared pool belongs to one event loop, and a long queue for it is slow.
        self._client_options: dict[str, Any] = {
            "base_url": f"{url.scheme}://{url.netloc}",
            "headers": self._secrets,
            "timeout": _START_UP_SECONDS,
            "verify": ssl.create_default_context(),  # The system's certificates, read only once.
            "trust_env": False,  # No proxies.
        }
        self._slots = asyncio.Semaphore(min(settings.sampler.max_replies, _MAX_CONNECTIONS))
        try:
            self._model = self._checked_model(settings, tokenizer)
            self._call("/is_paused")
        except Outage as error:
            self.close()
            raise UsageError(f"{error} {_HOW_TO_START}") from error
        except UsageError:
            self.close()
            raise
        self._client_options["timeout"] = settings.sampler.seconds

    async def generate(self, prompt: Ids, parameters: dict[str, Any]) -> Completion:
        route = "/v1/completions"
        body = {"model": self._model, "prompt": prompt, "return_token_ids": True, **parameters}
        with self._failures_as_outages(route):
            async with self._slots, httpx.AsyncClient(**self._client_options) as client:
                answer = self._read(route, await client.post(route, json=body))
        [choice] = answer["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def load(self, weights: Weights) -> None:
        source = {"weights_path": self._write_weights(weights)}
        # The server may run as another user. Whoever may read the files may enter the folder.
        readers = (self._folder / "config.json").stat().st_mode & 0o444
        self._folder.chmod(self._folder.stat().st_mode | readers | readers >> 2)
        self._call("/pause?mode=wait", {})
        try:
            self._reload(source)
            if self._call("/reset_prefix_cache", {}).get("success") is False:
                raise Outage(STALE_CACHE)
        finally:
            self._call("/resume", {})

    def rest(self) -> None:
        """Nothing to give back: the memory is the server's."""

    def _reload(self, source: dict[str, str]) -> None:
        try:
            self._call("/collective_rpc", {"method": "reload_weights", "kwargs": source})
        except Outage as error:
            raise Outage(
                f"{error}\nThe server must be able to read {self._folder}. That depends on "
                "sampler.weights_folder, and on this process's umask."
            ) from error

    def _checked_model(self, settings: EngineSettings, tokenizer: Any) -> str:
        """The server's name for the model, once its tokenizer and its context length fit."""
        served = self._call("/v1/models").get("data") or [{}]
        wanted = settings.sampler.served_model or settings.model.name
        for model in served:
            names = {PurePosixPath(str(model.get(key))).name for key in ("id", "root")}
            if PurePosixPath(wanted).name in names:
                break
        else:
            raise UsageError(
                f"{self._name} has {served[0].get('id')}, not {wanted}. If that is the same model, "
                "name it in sampler.served_model."
            )
        body = {"model": model["id"], "prompt": _SAMPLE_TEXT, "add_special_tokens": False}
        tokens = self._call("/tokenize", body)["tokens"]
        if tokens != tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False):
            raise UsageError(f"{self._name} has another tokenizer than {wanted}.")
        if limit := model.get("max_model_len"):
            self._check_length(limit)
        return str(model["id"])

    def _check_length(self, limit: int) -> None:
        advice = f"Start it with --max-model-len {self._longest}."
        if limit < self._longest:
            raise UsageError(f"context.max_tokens is above the server's limit of {limit}. {advice}")
        rope = getattr(self._config.get_text_config(), "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope" and limit > (context_limit(self._config) or limit):
            raise UsageError(
                f"With a limit of {limit} tokens, the server scales the model's positions for long "
                f"texts, and the learner does not. {advice}"
            )

    def _call(self, route: str, body: object = None) -> Any:
        method = "GET" if body is None else "POST"
        with self._failures_as_outages(route), httpx.Client(**self._client_options) as client:
            return self._read(route, client.request(method, route, json=body))

    def _read(self, route: str, response: httpx.Response) -> Any:
        if response.status_code != 200:
            answer = (
                f"{response.status_code}: {without_secrets(response.text, self._secrets)[:300]}"
            )
            raise Outage(f"{self._name} answered {route} with {answer}")
        return (response.json() if response.content else None) or {}

    @contextlib.contextmanager
    def _failures_as_outages(self, route: str) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            cause = "timed out" if isinstance(error, httpx.TimeoutException) else first_line(error)
            raise Outage(f"{self._name} did not answer {route}: {cause.rstrip('.')}.") from error
