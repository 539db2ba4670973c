"""The connection to an OpenEnv server: its schemas, and one session at a time."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

from pydantic import PositiveFloat

from ragenv.config.validation import Settings, Url
from ragenv.errors import Outage, UsageError, first_line, require
from ragenv.runtime.http import HttpClient, HttpError
from ragenv.runtime.secrets import bearer, without_secrets

_SECONDS_BETWEEN_TRIES = 2

_session_ended = threading.Condition()


class ServerSettings(Settings):
    url: Url
    """The address of the server."""
    on_error: Literal["outage", "invalid"] = "outage"
    """Whether an action on which the server raises ends the episode as an `outage`, or is the model's
    own `invalid` action."""
    token_variable: str | None = None
    """The environment variable that holds a bearer token for the server."""
    seconds: PositiveFloat = 60.0
    """How many seconds the server may take to answer."""
    wait_seconds: PositiveFloat = 540.0
    """For how many seconds an episode waits for a free session, if the server has too few."""


class InvalidAction(Exception):
    """The server refused an action, and the episode goes on."""


class OpenEnvClient:
    """`reset` opens a session if none is open. Results are OpenEnv's `StepResult`."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._session_class = require("openenv.core.generic_client", "openenv").GenericEnvClient
        self._session: Any = None
        self.schemas = _schemas(settings.url, settings.token_variable, settings.seconds)
        """The JSON Schemas of the server's `action` and `observation`."""

    def reset(self, arguments: Mapping[str, Any]) -> Any:
        settings = self._settings
        deadline = time.monotonic() + settings.wait_seconds
        while True:
            session = self._session or self._session_class(
                settings.url,
                message_timeout_s=settings.seconds,
                headers=_headers(settings.token_variable),
            ).sync()  # fmt: skip
            try:
                result = self._send(session.reset, **arguments)
            except Outage as outage:
                self._session = None
                with contextlib.suppress(Exception):
                    session.close()
                if "CAPACITY_REACHED" not in str(outage) or time.monotonic() > deadline:
                    raise
                with _session_ended:
                    _session_ended.wait(_SECONDS_BETWEEN_TRIES)
            else:
                self._session = session
                return result

    def step(self, action: Mapping[str, Any]) -> Any:
        return self._send(self._session.step, action)

    def end_session(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            with contextlib.suppress(Exception):  # A server that is gone has no session to free.
                session.close()
            with _session_ended:
                _session_ended.notify()

    def _send(self, method: Callable[..., Any], /, *action: Any, **arguments: Any) -> Any:
        try:
            return method(*action, **arguments)
        except Exception as error:  # The client's errors differ only in their text.
            if action and "VALIDATION_ERROR" in str(error):
                raise InvalidAction("the action does not fit the schema") from None
            cause = without_secrets(first_line(error), _headers(self._settings.token_variable))
            if action and "EXECUTION_ERROR" in str(error) and self._settings.on_error == "invalid":
                raise InvalidAction(cause) from None
            raise Outage(f"The OpenEnv server at {self._settings.url} failed: {cause}") from error


@functools.lru_cache(maxsize=16)
def _schemas(url: str, token_variable: str | None, seconds: float) -> dict[str, Any]:
    http = HttpClient(url, "It", _headers(token_variable), seconds, public=True)
    try:
        schemas = http.read_object(http.request("/schema"))
        return {name: dict(schemas[name]) for name in ("action", "observation")}
    except (HttpError, ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{url} is no OpenEnv server: {first_line(error)}") from None


def _headers(token_variable: str | None) -> dict[str, str]:
    return bearer(token_variable) if token_variable else {}
