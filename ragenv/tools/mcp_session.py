"""One session with an MCP server, through the official SDK. Import it only if `mcp` is installed.

Whatever the server answers to a call, even an error or a malformed result, is for the model to read.
Only a call that gets no answer raises an exception other than `CallError`.
"""

import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import httpx2
import mcp
import pydantic_core
from anyio.from_thread import start_blocking_portal
from mcp import types
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError

from ragenv.chat.calls import CallError
from ragenv.errors import first_line
from ragenv.runtime.http import is_loopback
from ragenv.runtime.variables import AGENT_MARK
from ragenv.tools.protocol import ToolResult, with_sent_images


class SessionLost(Exception):
    """The server no longer knows the session, so it has not run the call."""


class Unavailable(Exception):
    """The server, or a gateway before it, turned the call away. The session may still be good."""


class _HttpFailure(httpx2.RequestError):
    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP status {status}")
        self.status = status


class McpSession:
    """Connects to `url`, or else starts `command`. Any thread may make calls."""

    def __init__(
        self,
        url: str | None,
        command: Sequence[str],
        headers: Mapping[str, str],
        variables: Mapping[str, str],
        seconds: float,
    ) -> None:
        client = (
            _over_http(url, headers, seconds) if url else _over_stdio(command, variables, seconds)
        )
        with contextlib.ExitStack() as stack:
            # The SDK's coroutines run on a thread of their own.
            self._portal = stack.enter_context(start_blocking_portal())
            self._client = stack.enter_context(self._portal.wrap_async_context_manager(client))
            self.tools = self._portal.call(self._list_tools)
            self._stack = stack.pop_all()

    def close(self) -> None:
        with contextlib.suppress(Exception):  # The call that met a broken session has reported it.
            self._stack.close()

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        try:  # A message that the SDK cannot write or read would end the session for all episodes.
            pydantic_core.from_json(pydantic_core.to_json({"params": {"arguments": arguments}}))
        except ValueError:
            raise CallError("the arguments are too deeply nested, or are not valid text") from None
        result: ToolResult = self._portal.call(self._call, name, arguments)
        return result

    async def _list_tools(self) -> list[types.Tool]:
        page = await self._client.list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            page = await self._client.list_tools(cursor=page.next_cursor)
            tools += page.tools
        return tools

    async def _call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        try:
            result = await self._client.call_tool(name, arguments)
        except (ConnectionClosedError, RequestTimeoutError) as error:
            if isinstance(error.__cause__, _HttpFailure):
                # Some servers answer 400, and not 404, for a session that they have lost.
                kind = SessionLost if error.__cause__.status in (400, 404) else Unavailable
                raise kind(str(error.__cause__)) from None
            raise
        except MCPError as error:
            if error.code == types.INVALID_PARAMS:
                raise CallError(first_line(error)) from None
            return _failed(error.message)
        except (pydantic_core.ValidationError, RuntimeError) as error:
            return _failed(f"the tool's result cannot be read: {first_line(error)}")
        files = [file for file in map(_image_file, result.content) if file is not None]
        return with_sent_images(await self._checked(name, result), files)

    async def _checked(self, name: str, result: types.CallToolResult) -> ToolResult:
        text = _as_text(result)
        if result.is_error:
            return _failed(text)
        try:
            await self._client.session.validate_tool_result(name, result)
        except RuntimeError as error:
            return _failed(f"{first_line(error)}\n{text}")
        return ToolResult(text)


@contextlib.asynccontextmanager
async def _over_stdio(
    command: Sequence[str], variables: Mapping[str, str], seconds: float
) -> AsyncIterator[mcp.Client]:
    start = mcp.StdioServerParameters(
        command=command[0], args=list(command[1:]), env={**variables, AGENT_MARK: ""}
    )
    # A notebook's `sys.stderr` is no file that a process could write to.
    transport = mcp.stdio_client(start, errlog=sys.__stderr__ or sys.stderr)
    async with _started(transport, seconds) as client:
        yield client


@contextlib.asynccontextmanager
async def _over_http(
    url: str, headers: Mapping[str, str], seconds: float
) -> AsyncIterator[mcp.Client]:
    async with httpx2.AsyncClient(
        headers=dict(headers),
        timeout=seconds,
        # A transport of its own keeps the client from using the environment's proxies.
        transport=httpx2.AsyncHTTPTransport() if is_loopback(url) else None,
        event_hooks={"response": [_raise_unless_answered]},
    ) as http:
        transport = streamable_http_client(url, http_client=http, keep_open_on_network_error=True)
        async with _started(transport, seconds) as client:
            yield client


@contextlib.asynccontextmanager
async def _started(transport: Any, seconds: float) -> AsyncIterator[mcp.Client]:
    client = mcp.Client(transport, read_timeout_seconds=seconds, validate_tool_results=False)
    async with contextlib.AsyncExitStack() as stack:
        async with asyncio.timeout(seconds):
            await stack.enter_async_context(client)
        yield client


async def _raise_unless_answered(response: httpx2.Response) -> None:
    """The SDK would report a gateway's failure as if the tool had answered with an error."""
    if not response.is_error or response.request.method != "POST":
        return
    request = json.loads(response.request.content)
    if request.get("method") not in ("initialize", "tools/call"):
        return
    is_lost = response.status_code == 404 and MCP_SESSION_ID in response.request.headers
    if response.status_code in (400, 404, 500) and not is_lost:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if json.loads(await response.aread())["id"] == request["id"]:
                return
    raise _HttpFailure(response.status_code)


def _failed(text: str) -> ToolResult:
    return ToolResult(f"error: {text}", failed=True)


def _as_text(result: types.CallToolResult) -> str:
    """Each part of the content, and then the structured content unless the parts repeat it."""
    parts = [_part_as_text(part) for part in result.content if _image_file(part) is None]
    structured = result.structured_content
    if structured is not None and not (any(parts) and _repeats(parts, structured)):
        parts.append(json.dumps(structured, ensure_ascii=False))
    return "\n".join(filter(None, parts))


def _image_file(part: types.ContentBlock) -> str | None:
    """The base64 of the part's image, if it is one."""
    if isinstance(part, types.ImageContent):
        return part.data
    resource = part.resource if isinstance(part, types.EmbeddedResource) else None
    if not isinstance(resource, types.BlobResourceContents):
        return None
    return resource.blob if (resource.mime_type or "").startswith("image/") else None


def _part_as_text(part: types.ContentBlock) -> str:
    if isinstance(part, types.TextContent):
        return part.text
    if isinstance(part, types.ResourceLink):
        link = f"[{part.title or part.name}]({part.uri})"
        return f"{link}: {part.description}" if part.description else link
    if not isinstance(part, types.EmbeddedResource):
        return f"[{part.type}, which cannot be shown as text]"
    if isinstance(part.resource, types.TextResourceContents):
        return part.resource.text
    return f"[resource {part.resource.uri}, which cannot be shown as text]"


def _repeats(parts: Sequence[str], structured: Any) -> bool:
    """The SDK wraps a plain value as `{"result": value}`, and gives each item of a list a part."""
    if any(_says(part, structured) for part in parts):
        return True
    if not (isinstance(structured, dict) and structured.keys() == {"result"}):
        return False
    value = structured["result"]
    if isinstance(value, list) and len(value) == len(parts) and all(map(_says, parts, value)):
        return True
    return any(_says(part, value) for part in parts)


def _says(text: str, value: Any) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return bool(text == value or json.loads(text) == value)
    return False
