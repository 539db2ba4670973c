"""The tools of a Model Context Protocol (MCP) server, through the official SDK."""

import collections
import contextlib
import dataclasses
import re
import threading
import weakref
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat

from ragenv.chat.calls import CallError
from ragenv.config.validation import Command, Settings
from ragenv.errors import (
    Outage,
    UsageError,
    first_in_group,
    first_line,
    require,
    required_variable,
    suggest,
)
from ragenv.runtime.secrets import bearer, unlike_words, without_secrets
from ragenv.tools.protocol import Tool, ToolResult, without_images

_NAME_OF_A_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)


class McpSettings(Settings):
    mcp: Command
    """The server: its URL, or the command that starts it."""
    only: tuple[str, ...] | None = Field(default=None, min_length=1)
    """Which of its tools are offered. By default all are."""
    variables: tuple[str, ...] = ()
    """The environment variables that a started server gets, besides a few such as `PATH`."""
    token_variable: str | None = None
    """The environment variable that holds the bearer token for a server at a URL."""
    seconds: PositiveFloat = 60.0
    """How many seconds the server may take to start, or to answer a call."""
    images: bool = True
    """Whether the images in its results are shown. If not, a note takes the place of each."""

    @property
    def url(self) -> str | None:
        return self.mcp[0] if self.mcp[0].startswith(("http://", "https://")) else None


class _McpServer:
    """All episodes share one session. After a call that gets no answer, the next starts a new one."""

    def __init__(self, settings: McpSettings) -> None:
        require("mcp", "mcp")
        self._sdk = require("ragenv.tools.mcp_session", "mcp")
        self._settings = settings
        self._headers = bearer(settings.token_variable) if settings.token_variable else {}
        self._variables = {name: required_variable(name) for name in settings.variables}
        # Other variables, such as a folder or a time zone, belong in the tools' results.
        self._secrets = self._headers | {
            name: value for name, value in self._variables.items() if _NAME_OF_A_SECRET.search(name)
        }
        self.name = f"The MCP server {_public_name(settings)}"
        self._lock = threading.Lock()
        self._current: Any = None
        self._users: collections.Counter[Any] = collections.Counter()
        """How many calls are under way in each open session."""
        # A started server ends with the last environment that has one of its tools.
        weakref.finalize(self, _close_all, self._users)
        try:
            with self._session() as session:
                self.listed = session.tools
        except Exception as error:  # The SDK's errors are of many types, and often come in groups.
            raise UsageError(f"{self.name} cannot be used: {self._cause(error)}") from None

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        try:
            try:
                result = self._call_once(name, arguments)
            except self._sdk.SessionLost:
                result = self._call_once(name, arguments)
        except CallError as error:
            raise CallError(self._cause(error)) from None
        except Exception as error:
            raise Outage(f"{self.name} failed: {self._cause(error)}") from None
        text = without_secrets(result.text, unlike_words(self._secrets))
        result = dataclasses.replace(result, text=text)
        return result if self._settings.images else without_images(result)

    def _call_once(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        with self._session() as session:
            result: ToolResult = session.call(name, arguments)
            return result

    @contextlib.contextmanager
    def _session(self) -> Iterator[Any]:
        """The current session. One that has failed is closed once its other calls have ended."""
        with self._lock:
            if self._current is None:
                self._current = self._connect()
            session = self._current
            self._users[session] += 1
        has_failed = False
        try:
            yield session
        except Exception as error:
            has_failed = not isinstance(error, CallError | self._sdk.Unavailable)
            raise
        finally:
            with self._lock:
                if has_failed and self._current is session:
                    self._current = None
                self._users[session] -= 1
                if session is not self._current and not self._users[session]:
                    del self._users[session]
                    session.close()

    def _connect(self) -> Any:
        settings = self._settings
        return self._sdk.McpSession(
            settings.url, settings.mcp, self._headers, self._variables, settings.seconds
        )

    def _cause(self, error: BaseException) -> str:
        error = first_in_group(error)
        reason = f" ({first_line(error.__cause__)})" if error.__cause__ else ""
        return without_secrets(first_line(error) + reason, self._secrets)


class _McpTool(Tool):
    refuses_unlisted_arguments = False

    def __init__(self, server: _McpServer, listed: Any) -> None:
        self._server = server
        function = {
            "name": listed.name,
            "description": listed.description or "",
            "parameters": listed.input_schema,
        }
        self.schema = {"type": "function", "function": function}

    def execute(self, state: Any, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        return self._server.call(self.name, arguments)


_servers: weakref.WeakValueDictionary[McpSettings, _McpServer] = weakref.WeakValueDictionary()
_servers_lock = threading.Lock()


def mcp_tools(settings: McpSettings) -> list[Tool]:
    with _servers_lock:
        server = _servers.get(settings) or _servers.setdefault(settings, _McpServer(settings))
    tools: dict[str, Tool] = {listed.name: _McpTool(server, listed) for listed in server.listed}
    for name in settings.only or ():
        if name not in tools:
            raise UsageError(f"The MCP server has no tool '{name}'. {suggest(name, tools)}")
    if not tools:
        raise UsageError(f"{server.name} offers no tools.")
    return [tools[name] for name in settings.only or tools]


def _public_name(settings: McpSettings) -> str:
    """The command, or the URL without the password and the query, either of which may hold a key."""
    if not settings.url:
        return " ".join(settings.mcp)
    url = urlsplit(settings.url)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def _close_all(sessions: collections.Counter[Any]) -> None:
    for session in list(sessions):
        session.close()
