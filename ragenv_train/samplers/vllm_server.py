"""Samples from a running vLLM server, and replaces its weights through its development routes."""

import asyncio
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from ragenv.chat.message import Ids, PlacedImages
from ragenv.errors import Outage, UsageError
from ragenv.runtime.http import HttpClient, HttpError
from ragenv.runtime.secrets import bearer_if_set
from ragenv_train.config.settings import RunSettings
from ragenv_train.models.families import takes_images
from ragenv_train.models.loading import context_limit, load_config
from ragenv_train.models.weights import Weights
from ragenv_train.samplers.vllm_base import STALE_CACHE, Completion, VllmBase

_START_UP_SECONDS = 10.0
_MAX_CONNECTIONS = 512
_SAMPLE_TEXT = "Tokenizers differ: Zoë's 12,345 boxes √ \n\t(x+y)"
_HOW_TO_START = "Start it with VLLM_SERVER_DEV_MODE=1 and --logprobs-mode processed_logprobs."


class VllmServer(VllmBase):
    def __init__(self, settings: RunSettings, tokenizer: Any) -> None:
        if takes_images(load_config(settings.model.name, settings.model.subfolder)):
            raise UsageError(
                f"{settings.model.name} is a vision-language model, and a vLLM server's completions "
                "take no images. Remove sampler.url. With sampler.replicas, the run starts vLLM on "
                "GPUs of its own."
            )
        super().__init__(settings, tokenizer)
        url = urlsplit(str(settings.sampler.url))
        self._name = f"The vLLM server at {url.netloc}"
        self._http = HttpClient(
            f"{url.scheme}://{url.netloc}",
            self._name,
            bearer_if_set("VLLM_API_KEY"),
            _START_UP_SECONDS,
        )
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
        self._http.seconds = settings.sampler.seconds

    async def generate(
        self, prompt: Ids, images: PlacedImages, parameters: dict[str, Any]
    ) -> Completion:
        body = {"model": self._model, "prompt": prompt, "return_token_ids": True, **parameters}
        async with self._slots:
            response = await self._http.arequest("/v1/completions", body)
        [choice] = self._http.read_object(response)["choices"]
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

    def sleep(self) -> None:
        """Nothing to give back: the memory is the server's."""

    def _reload(self, source: dict[str, str]) -> None:
        try:
            self._call("/collective_rpc", {"method": "reload_weights", "kwargs": source})
        except Outage as error:
            raise Outage(
                f"{error}\nThe server must be able to read {self._folder}. That depends on "
                "sampler.weights_folder, and on this process's umask."
            ) from error

    def _checked_model(self, settings: RunSettings, tokenizer: Any) -> str:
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

    def _call(self, route: str, body: object = None) -> dict[str, Any]:
        try:
            return self._http.read_object(self._http.request(route, body))
        except HttpError as error:
            raise Outage(f"The request for {route} failed. {error}") from error
