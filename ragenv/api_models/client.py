"""The client for every model behind an OpenAI-compatible endpoint."""

import json
from collections.abc import Mapping
from typing import Any

from ragenv.api_models.keys import is_openai, secret_headers
from ragenv.api_models.replies import ApiReply, PromptTooLong, read_reply, says_too_long
from ragenv.config.settings import OPENAI_KEY, ApiModel
from ragenv.runtime.http import TIMED_OUT, HttpClient, HttpError, HttpResponse, retrying
from ragenv.runtime.secrets import unlike_words, without_secrets

_ROUTE = "/chat/completions"


class ApiClient:
    """Asks one model for chat completions, and raises `HttpError` if it gets none.

    `name` opens each error's message, and `key_setting` is where the user names the key's variable.
    """

    def __init__(self, model: ApiModel, name: str, key_setting: str) -> None:
        self._model = model
        self._key_setting = key_setting
        self._http = HttpClient(
            model.url, f"{name} at {model.url}", secret_headers(model), model.seconds, public=True
        )
        self._retrying = retrying(model.retries, _is_temporary)

    def complete(self, fields: Mapping[str, Any]) -> ApiReply:
        """The reply to a request with these fields, which the setting `request` overrides."""
        return self._retrying(self._post)(self._body(fields))

    async def acomplete(self, fields: Mapping[str, Any]) -> ApiReply:
        """As `complete`, in an event loop."""
        return await self._retrying(self._apost)(self._body(fields))

    def _body(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        merged = {"model": self._model.model, **fields, **self._model.request}
        return {name: value for name, value in merged.items() if value is not None}

    def _post(self, body: object) -> ApiReply:
        return self._read(self._http.request(_ROUTE, body))

    async def _apost(self, body: object) -> ApiReply:
        return self._read(await self._http.arequest(_ROUTE, body))

    def _read(self, response: HttpResponse) -> ApiReply:
        http, status = self._http, response.status
        try:
            body = json.loads(without_secrets(response.text, unlike_words(http.secrets)))
        except ValueError:
            body = response.text
        is_success, shown = 200 <= status < 300, http.shown(response.text)
        if is_success and (reply := read_reply(body)):
            if reply.finish_reason not in ("error", "abort"):
                return reply
            message = f"{http.name} ended its reply in '{reply.finish_reason}': {shown}"
            raise HttpError(message, status)
        if says_too_long(status, body):
            raise PromptTooLong(f"{http.name} finds the prompt too long: {shown}", status)
        if is_success:
            raise HttpError(f"{http.name} sent what is not a chat completion: {shown}", status)
        # Gemini answers a missing key with 400.
        lacks_key = status in (401, 403) or (status == 400 and "key" in shown.lower())
        raise http.error_for(response, self._key_advice() if lacks_key else "")

    def _key_advice(self) -> str:
        variable = self._model.key_variable
        if variable and (variable != OPENAI_KEY or is_openai(self._model.url)):
            return f"Check {variable}."
        return (
            f"It was sent no key. Name the variable that holds its key in {self._key_setting}. "
            f"{OPENAI_KEY} goes only to OpenAI, or to OPENAI_BASE_URL."
        )


def _is_temporary(error: HttpError) -> bool:
    if isinstance(error, PromptTooLong):
        return False
    return error.status is None or error.status in (TIMED_OUT, 409, 429) or error.status >= 500
