"""The client for every model behind an OpenAI-compatible endpoint."""

import contextlib
import email.utils
import json
import random
import ssl
import time
from collections.abc import Iterator, Mapping
from typing import Any

import httpx
import tenacity

from ragenv.api_models.keys import (
    is_loopback,
    is_openai,
    secret_headers,
    unlike_words,
    without_secrets,
)
from ragenv.api_models.replies import ApiError, ApiReply, PromptTooLong, read_reply, says_too_long
from ragenv.config.api_model import OPENAI_KEY, ApiModel
from ragenv.errors import first_line

_TIMED_OUT = 408
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_RETRY_AFTER = 0.5, 8.0, 120.0
_SHOWN_CHARACTERS = 600


class ApiClient:
    """Asks one model for chat completions, and raises `ApiError` if it gets none.

    `name` opens each error's message, and `key_setting` is where the user names the key's variable.
    Each request has a connection of its own, so any thread or event loop may use the client.
    Redirects are not followed, since the user sent neither the key nor the chat to their target.
    """

    def __init__(self, model: ApiModel, name: str, key_setting: str) -> None:
        self._model = model
        self._name = f"{name} at {model.url}"
        self._key_setting = key_setting
        self._url = f"{model.url.rstrip('/')}/chat/completions"
        self._secrets = secret_headers(model)
        is_https = model.url.startswith("https:")
        self._options: dict[str, Any] = {
            "headers": {"Content-Type": "application/json", **self._secrets},
            "timeout": model.seconds,
            "trust_env": not is_loopback(model.url),  # The environment names the proxies.
            # Certificates are slow to read, so that is done once, and only if they are needed.
            "verify": httpx.create_ssl_context()
            if is_https
            else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        }
        self._retries: dict[str, Any] = {
            "retry": tenacity.retry_if_exception(_is_temporary),
            "stop": tenacity.stop_after_attempt(1 + model.retries),
            "wait": _pause,
            "reraise": True,
        }

    def complete(self, fields: Mapping[str, Any]) -> ApiReply:
        """The reply to a request with these fields, which the setting `request` overrides."""
        return tenacity.Retrying(**self._retries)(self._post, self._body(fields))

    async def acomplete(self, fields: Mapping[str, Any]) -> ApiReply:
        """As `complete`, in an event loop."""
        return await tenacity.AsyncRetrying(**self._retries)(self._apost, self._body(fields))

    def _body(self, fields: Mapping[str, Any]) -> bytes:
        merged = {"model": self._model.model, **fields, **self._model.request}
        return _encoded({name: value for name, value in merged.items() if value is not None})

    def _post(self, body: bytes) -> ApiReply:
        with self._connection_errors(), httpx.Client(**self._options) as client:
            return self._read(client.post(self._url, content=body))

    async def _apost(self, body: bytes) -> ApiReply:
        with self._connection_errors():
            async with httpx.AsyncClient(**self._options) as client:
                return self._read(await client.post(self._url, content=body))

    @contextlib.contextmanager
    def _connection_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.TimeoutException:
            message = f"{self._name} timed out after {self._model.seconds:g} seconds."
            raise ApiError(message, _TIMED_OUT) from None
        except (httpx.RequestError, httpx.InvalidURL, UnicodeError) as error:
            cause = self._shown(first_line(error))
            raise ApiError(f"{self._name} failed. Connection error: {cause}") from None

    def _read(self, response: httpx.Response) -> ApiReply:
        text = response.text
        try:
            text = _encoded(response.json()).decode()  # No escape can now hide a key.
            body = json.loads(without_secrets(text, unlike_words(self._secrets)))
        except ValueError:
            body = text
        status, shown = response.status_code, self._shown(text)
        if response.is_success and (reply := read_reply(body)):
            if reply.finish_reason not in ("error", "abort"):
                return reply
            message = f"{self._name} ended its reply in '{reply.finish_reason}': {shown}"
            raise ApiError(message, status)
        if response.has_redirect_location:
            target = self._shown(response.headers["Location"].partition("?")[0])
            raise ApiError(f"{self._name} redirects to {target}, which is not followed.", status)
        if says_too_long(status, body):
            raise PromptTooLong(f"{self._name} finds the prompt too long: {shown}", status)
        if response.is_success:
            raise ApiError(f"{self._name} sent what is not a chat completion: {shown}", status)
        # Gemini answers a missing key with 400.
        lacks_key = status in (401, 403) or (status == 400 and "key" in shown.lower())
        advice = f" {self._key_advice()}" if lacks_key else ""
        message = f"{self._name} answered {status}: {shown}{advice}"
        raise ApiError(message, status, _retry_after(response))

    def _shown(self, text: str) -> str:
        """A server's words, for an error's message."""
        return " ".join(without_secrets(text, self._secrets).split())[:_SHOWN_CHARACTERS]

    def _key_advice(self) -> str:
        variable = self._model.key_variable
        if variable and (variable != OPENAI_KEY or is_openai(self._model.url)):
            return f"Check {variable}."
        return (
            f"It was sent no key. Name the variable that holds its key in {self._key_setting}. "
            f"{OPENAI_KEY} goes only to OpenAI, or to OPENAI_BASE_URL."
        )


def _encoded(value: Any) -> bytes:
    """JSON in UTF-8. Half of a surrogate pair, which UTF-8 cannot hold, becomes a question mark."""
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def _is_temporary(error: BaseException) -> bool:
    if not isinstance(error, ApiError) or isinstance(error, PromptTooLong):
        return False
    return error.status is None or error.status in (_TIMED_OUT, 409, 429) or error.status >= 500


def _pause(state: tenacity.RetryCallState) -> float:
    """As long as the server asked for, or else a pause that doubles with each try."""
    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, ApiError) and error.retry_after:
        return min(error.retry_after, _LONGEST_RETRY_AFTER)
    doubling = tenacity.wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE)(state)
    return doubling * random.SystemRandom().uniform(0.75, 1)  # The seeded generator is left alone.


def _retry_after(response: httpx.Response) -> float | None:
    """The header holds a number of seconds, or a date."""
    value = response.headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    with contextlib.suppress(ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(value).timestamp() - time.time())
    return None
