"""The client for all of ragenv's own HTTP requests.

It follows no redirect, since the user sent neither the key nor the request to its target. It uses no
proxy for this machine, limits each answer's size and time, and keeps keys out of its errors.
"""

import contextlib
import email.utils
import ipaddress
import json
import random
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, cast
from urllib.parse import urlsplit

import httpx
import tenacity

from ragenv.errors import Outage, first_line
from ragenv.runtime.secrets import without_secrets

F = TypeVar("F", bound=Callable[..., Any])

TIMED_OUT = 408

_MAX_ANSWER_BYTES = 32 << 20
_SHOWN_CHARACTERS = 600
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_RETRY_AFTER = 0.5, 8.0, 120.0

NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""For clients of `http://` addresses. It trusts nobody, which saves 20 ms of reading certificates."""


class HttpError(Outage):
    """A request that got no answer, or not the one that was wanted. Its message holds no key."""

    def __init__(
        self, message: str, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status. It is 408 after a timeout, and None if no connection was made or kept."""
        self.retry_after = retry_after
        """How many seconds the server asked the client to wait."""


class NotSent(HttpError):
    """No connection was made, so it is always safe to try again."""


class HttpResponse(NamedTuple):
    status: int
    headers: httpx.Headers
    text: str


class HttpClient:
    """Sends requests to routes under `url`. `name` opens each error's message.

    A request with a `body` is a POST of that as JSON, and any other is a GET. Each has a connection
    of its own, so any thread or event loop may use the client.

    A `public` service is reached through the environment's proxies, and is checked against httpx's
    certificates. The user's own server is reached directly, and is checked against the system's.
    """

    def __init__(
        self, url: str, name: str, secrets: Mapping[str, str], seconds: float, public: bool = False
    ) -> None:
        self.name, self.secrets, self.seconds = name, secrets, seconds
        self._url = url.rstrip("/")
        self._uses_proxies = public and not is_loopback(url)
        self._tls = NO_TLS
        if url.startswith("https:"):
            self._tls = httpx.create_ssl_context() if public else ssl.create_default_context()

    def request(self, route: str, body: object = None) -> HttpResponse:
        """The server's answer, whatever its status. Raises `HttpError` if there is none."""
        content, deadline = bytearray(), time.monotonic() + self.seconds
        with (
            self._connection_errors(),
            httpx.Client(verify=self._tls, trust_env=self._uses_proxies) as client,
            client.stream(**self._arguments(route, body)) as response,
        ):
            for chunk in response.iter_bytes():
                content += chunk
                self._check_limits(response, len(content), deadline)
        return _whole(response, content)

    async def arequest(self, route: str, body: object = None) -> HttpResponse:
        """As `request`, in an event loop."""
        content, deadline = bytearray(), time.monotonic() + self.seconds
        with self._connection_errors():
            async with (
                httpx.AsyncClient(verify=self._tls, trust_env=self._uses_proxies) as client,
                client.stream(**self._arguments(route, body)) as response,
            ):
                async for chunk in response.aiter_bytes():
                    content += chunk
                    self._check_limits(response, len(content), deadline)
        return _whole(response, content)

    def read_object(self, response: HttpResponse) -> dict[str, Any]:
        """The JSON object in a successful answer. An empty answer counts as an empty object."""
        if response.status != 200:
            raise self.error_for(response)
        with contextlib.suppress(ValueError):
            if isinstance(value := json.loads(response.text or "null") or {}, dict):
                return value
        shown = self.shown(response.text)
        raise HttpError(f"{self.name} did not answer with a JSON object: {shown}", response.status)

    def error_for(self, response: HttpResponse, advice: str = "") -> HttpError:
        """The error that reports an answer with a bad status."""
        message = f"{self.name} answered {response.status}: {self.shown(response.text)}"
        if 300 <= response.status < 400 and "Location" in response.headers:
            target = self.shown(response.headers["Location"].partition("?")[0])
            advice = f"It redirects to {target}, which is not followed."
        return HttpError(f"{message} {advice}".rstrip(), response.status, _retry_after(response))

    def shown(self, text: str) -> str:
        """A server's words, for an error's message."""
        return " ".join(without_secrets(text, self.secrets).split())[:_SHOWN_CHARACTERS]

    def _arguments(self, route: str, body: object) -> dict[str, Any]:
        return {
            "method": "GET" if body is None else "POST",
            "url": self._url + route,
            "headers": {"Content-Type": "application/json", **self.secrets},
            "content": None if body is None else _as_json(body),
            "timeout": self.seconds,
        }

    def _check_limits(self, response: httpx.Response, size: int, deadline: float) -> None:
        if size > _MAX_ANSWER_BYTES:
            message = f"{self.name} sent more than {_MAX_ANSWER_BYTES >> 20} MiB."
            raise HttpError(message, response.status_code)
        if time.monotonic() > deadline:  # httpx limits only the wait for each chunk.
            raise httpx.ReadTimeout("")

    @contextlib.contextmanager
    def _connection_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.RequestError, httpx.InvalidURL, OSError, UnicodeError) as error:
            never_left = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            kind = NotSent if never_left else HttpError
            if isinstance(error, httpx.TimeoutException):
                message = f"{self.name} timed out after {self.seconds:g} seconds."
                raise kind(message, TIMED_OUT) from None
            cause = self.shown(first_line(error)).rstrip(".")
            raise kind(f"{self.name} did not answer. Connection error: {cause}.") from None


def retrying(retries: int, should_retry: Callable[[HttpError], bool]) -> Callable[[F], F]:
    """A decorator for a plain or async function that makes a request."""
    decorator = tenacity.retry(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, HttpError) and should_retry(e)),
        stop=tenacity.stop_after_attempt(1 + retries),
        wait=_pause,
        reraise=True,
    )
    return cast(Callable[[F], F], decorator)


def is_loopback(url: str) -> bool:
    """Whether the URL names this machine. No name server is asked."""
    host = (urlsplit(url).hostname or "").rstrip(".")
    if host.rpartition(".")[2] == "localhost":
        return True
    try:
        [(*_, (number, *_)), *_] = socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)
    except (OSError, UnicodeError):
        return False
    address = ipaddress.ip_address(number)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _as_json(value: object) -> bytes:
    """Half of a surrogate pair, which UTF-8 cannot hold, becomes a question mark."""
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def _whole(response: httpx.Response, content: bytearray) -> HttpResponse:
    """JSON is written again with the fewest escapes, so that none can hide a key."""
    text = content.decode(response.encoding or "utf-8", errors="replace")
    with contextlib.suppress(ValueError, RecursionError):
        text = _as_json(json.loads(content)).decode()
    return HttpResponse(response.status_code, response.headers, text)


def _pause(state: tenacity.RetryCallState) -> float:
    """As long as the server asked for, or else a pause that doubles with each try."""
    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, HttpError) and error.retry_after:
        return min(error.retry_after, _LONGEST_RETRY_AFTER)
    doubling = tenacity.wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE)(state)
    return doubling * random.SystemRandom().uniform(0.75, 1)  # The seeded generator is left alone.


def _retry_after(response: HttpResponse) -> float | None:
    """The header holds a number of seconds, or a date."""
    value = response.headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    with contextlib.suppress(ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(value).timestamp() - time.time())
    return None
