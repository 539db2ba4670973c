"""A client of verl-tool's HTTP protocol, for its server or for `ragenv serve`.

A call is sent again only if that cannot repeat its effect: it never left, or the server is
ragenv's, which recognises a repeated call by its number and returns the stored answer.
"""

import contextlib
import functools
import os
import re
import threading
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, model_validator

from ragenv.chat.calls import CLOSE, OPEN, CallError, write_call
from ragenv.chat.fences import unwrap_output
from ragenv.config.validation import Settings, Url
from ragenv.errors import Outage, UsageError
from ragenv.runtime.http import TIMED_OUT, HttpClient, HttpError, NotSent, retrying
from ragenv.runtime.secrets import bearer_if_set
from ragenv.tools.protocol import Tool, ToolResult, with_sent_images
from ragenv.user.metrics import numbers_in

ROUTE = "/get_observation"
TOKEN_VARIABLE = "RAGENV_TOOL_TOKEN"
CALL_NUMBER = "ragenv_call"

_MAX_CALLS = 256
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


class ToolServer:
    """The connection to one tool server, which all the episodes of a process share."""

    def __init__(self, settings: ToolServerSettings) -> None:
        url = settings.url.rstrip("/").removesuffix(ROUTE)
        name = f"The tool server at {settings.url}"
        self._http = HttpClient(url, name, bearer_if_set(TOKEN_VARIABLE), settings.seconds)
        self._request_with_retries = retrying(settings.retries, self._should_retry)(self._request)
        try:
            health = self._request("/health")
        except HttpError as error:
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
            reply = self._request_with_retries(ROUTE, body)
        try:
            return reply["observations"][0], reply["dones"][0], reply["valids"][0]
        except (KeyError, IndexError, TypeError):
            raise Outage(f"{self._http.name} does not speak verl-tool's protocol.") from None

    def end(self, episode: str) -> None:
        body = {"trajectory_ids": [episode], "actions": [""], "finish": [True]}
        with contextlib.suppress(HttpError):  # The server drops an abandoned episode by itself.
            self._request(ROUTE, {**body, "is_last_step": [True]})

    def _request(self, route: str, body: object = None) -> dict[str, Any]:
        response = self._http.request(route, body)
        if response.status == 401:
            raise self._http.error_for(response, f"Set {TOKEN_VARIABLE} to its token.")
        return self._http.read_object(response)

    def _should_retry(self, error: HttpError) -> bool:
        is_temporary = error.status in (None, TIMED_OUT) or (error.status or 0) >= 500
        return isinstance(error, NotSent) or (self._safe_to_repeat and is_temporary)


def connect(settings: ToolServerSettings) -> ToolServer:
    return _shared_server(settings, os.environ.get(TOKEN_VARIABLE))


@functools.lru_cache(maxsize=16)
def _shared_server(settings: ToolServerSettings, _token: str | None) -> ToolServer:
    """The token is part of the cache's key, since a notebook's user may change it."""
    return ToolServer(settings)


@dataclass
class _RemoteState:
    episode: str
    create_kwargs: Mapping[str, Any]
    calls: int = 0


class RemoteTool(Tool):
    """Stands in for a tool that a tool server runs."""

    def __init__(self, schema: Mapping[str, Any], server: ToolServer) -> None:
        self.schema, self._server = schema, server
        self.refuses_unlisted_arguments = not server.schemas  # ragenv's server decides for itself.
        if server.schemas and self.name not in server.schemas:
            offered = ", ".join(server.schemas)
            raise UsageError(f"The tool server offers {offered}, but not '{self.name}'.")

    def create(self, **kwargs: Any) -> _RemoteState:
        return _RemoteState(uuid.uuid4().hex, kwargs)

    def execute(self, state: Any, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        tool_kwargs = {"create_kwargs": state.create_kwargs, "execute_kwargs": kwargs}
        extra = {"tools_kwargs": {self.name: tool_kwargs}, CALL_NUMBER: state.calls}
        action = f"{OPEN}{write_call(self.name, arguments)}{CLOSE}"
        as_code = self.name == "python" and not self._server.schemas
        if as_code:  # The only form that verl-tool's own Python tool reads.
            action = f"<python>{arguments['code']}</python>"
            extra["stdin"] = arguments.get("stdin", state.create_kwargs.get("stdin", ""))
        state.calls += 1
        observation, done, valid = self._server.send(state.episode, action, extra)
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
        result = ToolResult(text, float(fields.get("reward") or 0), bool(failed), metrics)
        sent = fields.get("image") or []
        return with_sent_images(result, list(map(str, sent if isinstance(sent, list) else [sent])))

    def release(self, state: Any, **kwargs: Any) -> None:
        if state.calls:
            self._server.end(state.episode)
