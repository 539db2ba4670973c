"""The tools of a Model Context Protocol (MCP) server, through the official SDK."""

import asyncio
import contextlib
import json
import sys
import threading
import weakref
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from pydantic import Field, PositiveFloat

from ragenv.commands import Command
from ragenv.errors import (
    Outage,
    UsageError,
    first_in_group,
    first_line,
    require,
    required_variable,
    suggest,
)
from ragenv.tools.protocol import CallError, Tool, ToolResult
from ragenv.validation import Settings

_INVALID_PARAMS = -32602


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

    @property
    def url(self) -> str | None:
        return self.mcp[0] if self.mcp[0].startswith(("http://", "https://")) else None


class _Connection(NamedTuple):
    portal: Any
    """Runs the SDK's coroutines on a thread of their own."""
    client: Any
    close: Any


class _Server:
    """One connection, which all episodes share. It is made anew after a failure."""

    def __init__(self, settings: McpSettings) -> None:
        require("mcp", "mcp")
        self._settings = settings
        self._name = f"The MCP server {' '.join(settings.mcp)}"
        self._lock = threading.Lock()
        self._connection: _Connection | None = None
        try:
            self.listed = self._list_tools()
        except Exception as error:  # The SDK's errors are of many types, and often come in groups.
            raise UsageError(f"{self._name} cannot be used: {_cause(error)}") from error

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        connection = None
        try:
            connection = self._connect()
            return connection.portal.call(connection.client.call_tool, name, arguments)
        except Exception as error:
            code = getattr(error, "code", None)
            if code == _INVALID_PARAMS:
                raise CallError(first_line(error)) from None
            if connection and code in (None, require("mcp.types", "mcp").CONNECTION_CLOSED):
                self._disconnect(connection)
            raise Outage(f"{self._name} failed: {_cause(error)}") from error

    def _list_tools(self) -> list[Any]:
        portal, client, _ = self._connect()
        page = portal.call(client.list_tools)
        tools = list(page.tools)
        while page.next_cursor:
            page = portal.call(lambda cursor=page.next_cursor: client.list_tools(cursor=cursor))
            tools += page.tools
        return tools

    def _connect(self) -> _Connection:
        with self._lock:
            if self._connection is None:
                with contextlib.ExitStack() as stack:
                    threads = require("anyio.from_thread", "mcp")
                    portal = stack.enter_context(threads.start_blocking_portal())
                    session = portal.wrap_async_context_manager(_client(self._settings))
                    client = stack.enter_context(session)
                    # A started server ends with the last environment that has one of its tools.
                    close = weakref.finalize(self, _close, stack.pop_all())
                self._connection = _Connection(portal, client, close)
            return self._connection

    def _disconnect(self, connection: _Connection) -> None:
        with self._lock:
            if self._connection is connection:
                self._connection = None
        connection.close()


class _McpTool(Tool):
    def __init__(self, server: _Server, listed: Any) -> None:
        self._server = server
        function = {
            "name": listed.name,
            "description": listed.description or "",
            "parameters": listed.input_schema,
        }
        self.schema = {"type": "function", "function": function}

    def execute(self, state: Any, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        result = self._server.call(self.name, arguments)
        text = "\n".join(map(_as_text, result.content))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        return ToolResult(f"error: {text}" if result.is_error else text, failed=result.is_error)


_servers: weakref.WeakValueDictionary[McpSettings, _Server] = weakref.WeakValueDictionary()
_servers_lock = threading.Lock()


def mcp_tools(settings: McpSettings) -> list[Tool]:
    with _servers_lock:
        server = _servers.get(settings) or _servers.setdefault(settings, _Server(settings))
    tools: dict[str, Tool] = {listed.name: _McpTool(server, listed) for listed in server.listed}
    for name in settings.only or ():
        if name not in tools:
            raise UsageError(f"The MCP server has no tool '{name}'. {suggest(name, tools)}")
    if not tools:
        raise UsageError(f"The MCP server {' '.join(settings.mcp)} offers no tools.")
    return [tools[name] for name in settings.only or tools]


@contextlib.asynccontextmanager
async def _client(settings: McpSettings) -> AsyncIterator[Any]:
    mcp = require("mcp", "mcp")
    async with contextlib.AsyncExitStack() as stack:
        if settings.url:
            headers = {}
            if settings.token_variable:
                headers["Authorization"] = f"Bearer {required_variable(settings.token_variable)}"
            http = require("httpx2", "mcp").AsyncClient(headers=headers, timeout=settings.seconds)
            await stack.enter_async_context(http)
            connect = require("mcp.client.streamable_http", "mcp").streamable_http_client
            transport = connect(settings.url, http_client=http)
        else:
            program, *arguments = settings.mcp
            variables = {name: required_variable(name) for name in settings.variables}
            start = mcp.StdioServerParameters(command=program, args=arguments, env=variables)
            # A notebook's `sys.stderr` is no file that a process could write to.
            transport = mcp.stdio_client(start, errlog=sys.__stderr__)
        client = mcp.Client(transport, read_timeout_seconds=settings.seconds)
        async with asyncio.timeout(settings.seconds):
            await stack.enter_async_context(client)
        yield client


def _close(stack: contextlib.ExitStack) -> None:
    with contextlib.suppress(Exception):  # The call that met a broken connection has reported it.
        stack.close()


def _as_text(part: Any) -> str:
    text = getattr(getattr(part, "resource", part), "text", None)
    return f"[{part.type}, which cannot be shown as text]" if text is None else str(text)


def _cause(error: BaseException) -> str:
    return first_line(first_in_group(error))
