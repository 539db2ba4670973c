"""A client of verl-tool's HTTP protocol, for its server or for `ragenv serve`.

A call is sent again only if that cannot repeat its effect: it never left, or the server is
ragenv's, which recognises a repeated call by its number and returns the stored answer.
"""

import contextlib
import functools
import http.client
import json
import re
import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from pydantic import NonNegativeInt, PositiveFloat, model_validator

from ragenv.api_models.keys import bearer_if_set, without_secrets
from ragenv.chat.calls import CLOSE, OPEN, CallError, write_call
from ragenv.chat.fences import unwrap_output
from ragenv.config.validation import Settings, Url
from ragenv.errors import Outage, UsageError, first_line
from ragenv.tools.protocol import Tool, ToolResult
from ragenv.user.metrics import numbers_in

ROUTE = "/get_observation"
TOKEN_VARIABLE = "RAGENV_TOOL_TOKEN"
CALL_NUMBER = "ragenv_call"

_MAX_RESPONSE_BYTES = 32 << 20
_MAX_CALLS = 256
_FIRST_PAUSE = 0.25
# verl-tool reports a failed program only in its output.
_FAILURE = re.compile(
    r"Traceback \(|^\s*(?:Execution (?:blocked|timed out)|(?:Syntax|Indentation|Tab)Error:)",
    re.MULTILINE,
)


class ToolServerSettings(Settings):
    url: Url
    """With or without `/get_observation`. A bare URL may stand for this whole group."""
    seconds: PositiveFloat = 30.0
    """How long to wait for an answer."""
    retries: NonNegativeInt = 3
    """Further tries, with a pause that doubles."""

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value


class _NotSent(Outage):
    """No connection was made, so it is always safe to try again."""


class _Refused(Outage):
    """Trying again would get the same answer."""


class Client:
    def __init__(self, settings: ToolServerSettings) -> None:
        self._settings = settings
        self._url = urlsplit(settings.url.rstrip("/").removesuffix(ROUTE))
        try:
            health = self._request("/health", None)
        except Outage as error:
            raise UsageError(str(error)) from error
        self._safe_to_repeat = "schemas" in health  # Only ragenv's server lists them.
        self.persistent = bool(health.get("persistent"))
        # Waiting here, and not in the server's queue, keeps it from counting against the timeout.
        self._slots = threading.Semaphore(int(health.get("slots", _MAX_CALLS)))
        self.schemas: dict[str, Any] = health.get("schemas", {})

    def send(self, episode: str, action: str, extra: Mapping[str, Any]) -> tuple[Any, bool, bool]:
        """The observation, whether the server is done with the episode, and whether it was valid."""
        body = {"trajectory_ids": [episode], "actions": [action], "extra_fields": [extra]}
        with self._slots:
            reply = self._request_with_retries(body)
        try:
            return reply["observations"][0], reply["dones"][0], reply["valids"][0]
        except (KeyError, IndexError, TypeError):
            raise Outage(f"{self._settings.url} does not speak verl-tool's protocol.") from None

    def end(self, episode: str) -> None:
        body = {"trajectory_ids": [episode], "actions": [""], "finish": [True]}
        with contextlib.suppress(Outage):  # The server drops an abandoned episode by itself.
            self._request(ROUTE, {**body, "is_last_step": [True]})

    def _request_with_retries(self, body: object) -> dict[str, Any]:
        for attempt in range(self._settings.retries):
            try:
                return self._request(ROUTE, body)
            except Outage as error:
                safe = self._safe_to_repeat or isinstance(error, _NotSent)
                if not safe or isinstance(error, _Refused):
                    raise
                time.sleep(_FIRST_PAUSE * 2**attempt)
        return self._request(ROUTE, body)

    def _request(self, route: str, body: object) -> dict[str, Any]:
        url = self._url
        server = f"The tool server at {self._settings.url}"
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        secrets = bearer_if_set(TOKEN_VARIABLE)
        headers = {"Content-Type": "application/json", **secrets}
        connected = False
        try:
            with contextlib.closing(kind(url.netloc, timeout=self._settings.seconds)) as connection:
                connection.connect()
                connected = True
                data = None if body is None else json.dumps(body)
                connection.request("POST" if data else "GET", url.path + route, data, headers)
                response = connection.getresponse()
                text = response.read(_MAX_RESPONSE_BYTES).decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            failure = Outage if connected else _NotSent
            raise failure(f"{server} did not answer: {first_line(error)}.") from error
        if response.status != 200:
            hint = f" Set {TOKEN_VARIABLE} to its token." if response.status == 401 else ""
            failure = _Refused if response.status < 500 else Outage
            shown = without_secrets(text, secrets)[:200]
            raise failure(f"{server} answered {response.status}: {shown}{hint}")
        with contextlib.suppress(ValueError):
            reply = json.loads(text)
            if isinstance(reply, dict):
                return reply
        raise _Refused(f"{server} did not answer with a JSON object.")


@functools.lru_cache(maxsize=16)
def connect(settings: ToolServerSettings) -> Client:
    return Client(settings)


@dataclass
class _RemoteState:
    episode: str
    create_kwargs: Mapping[str, Any]
    calls: int = 0


class RemoteTool(Tool):
    """Stands in for a tool that a tool server runs."""

    def __init__(self, schema: Mapping[str, Any], client: Client) -> None:
        self.schema, self._client = schema, client
        self.refuses_unlisted_arguments = not client.schemas  # ragenv's server decides for itself.
        if client.schemas and self.name not in client.schemas:
            offered = ", ".join(client.schemas)
            raise UsageError(f"The tool server offers {offered}, but not '{self.name}'.")

    def create(self, **kwargs: Any) -> _RemoteState:
        return _RemoteState(uuid.uuid4().hex, kwargs)

    def execute(self, state: Any, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        tool_kwargs = {"create_kwargs": state.create_kwargs, "execute_kwargs": kwargs}
        extra = {"tools_kwargs": {self.name: tool_kwargs}, CALL_NUMBER: state.calls}
        action = f"{OPEN}{write_call(self.name, arguments)}{CLOSE}"
        as_code = self.name == "python" and not self._client.schemas
        if as_code:  # The only form that verl-tool's own Python tool reads.
            action = f"<python>{arguments['code']}</python>"
            extra["stdin"] = arguments.get("stdin", state.create_kwargs.get("stdin", ""))
        state.calls += 1
        observation, done, valid = self._client.send(state.episode, action, extra)
        fields = observation if isinstance(observation, dict) else {"obs": observation}
        if not valid and done and fields.get("error"):
            raise Outage(f"The tool server failed: {fields['error']}")
        if not valid:
            reason = fields.get("invalid_reason") or "the server could not read the call"
            raise CallError(str(reason))
        text = str(fields.get("obs", ""))
        if as_code:
            text = unwrap_output(text)
        metrics = numbers_in(fields.get("metrics") or {})
        failed = metrics.pop("failed", as_code and _FAILURE.search(text))
        return ToolResult(text, float(fields.get("reward") or 0), bool(failed), metrics)

    def release(self, state: Any, **kwargs: Any) -> None:
        if state.calls:
            self._client.end(state.episode)
