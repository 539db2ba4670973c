"""The endpoint: an HTTP server on loopback, at which each episode has a key of its own.

A process has one, on a thread of its own, so that it keeps up while the model computes.
"""

import asyncio
import contextlib
import functools
import json
import secrets
import socket
import threading
from collections.abc import Iterator

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ragenv import images
from ragenv.endpoint import open_files
from ragenv.endpoint.apis import ApiRequest, Json
from ragenv.endpoint.apis.chat_completions import ChatCompletionsRequest
from ragenv.endpoint.apis.messages import MessagesRequest
from ragenv.endpoint.apis.responses import ResponsesRequest
from ragenv.endpoint.recording import Recording
from ragenv.endpoint.replies import Refusal
from ragenv.endpoint.requests import EpisodeRequests, parse

MAX_REQUEST_BYTES = 4 * images.MAX_BYTES
"""A request holds all the images of its chat, and base64 makes each a third larger."""
ROUTES: dict[str, type[ApiRequest]] = {
    "/v1/chat/completions": ChatCompletionsRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
}
COUNTING_ROUTES: dict[str, type[ApiRequest]] = {
    "/v1/responses/input_tokens": ResponsesRequest,
    "/v1/messages/count_tokens": MessagesRequest,
}

# These hold OpenAI's fields, and then Anthropic's. Both APIs write an unknown date as 1970.
_MODEL = {
    "id": "policy", "object": "model", "created": 0, "owned_by": "ragenv",
    "type": "model", "display_name": "policy", "created_at": "1970-01-01T00:00:00Z",
    "lifecycle": "active",
}  # fmt: skip
_MODELS = {
    "object": "list", "data": [_MODEL],
    "has_more": False, "first_id": "policy", "last_id": "policy",
}  # fmt: skip


class Server:
    def __init__(self) -> None:
        self._episodes: dict[str, EpisodeRequests] = {}
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        # Otherwise each answer's body waits 40 ms for the client to acknowledge its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        methods = ["GET", "POST", "PUT", "PATCH", "DELETE"]
        config = uvicorn.Config(
            Starlette(routes=[Route("/{path:path}", self._handle, methods=methods)]),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            # An idle connection holds two files open, also in a client that an agent never closes.
            headers=[("connection", "close")] if open_files.are_scarce() else [],
            backlog=4096,
            timeout_keep_alive=3600,  # A client must never send on a connection that is being closed.
        )
        serve = functools.partial(uvicorn.Server(config).run, [listener])
        threading.Thread(target=serve, name="ragenv-endpoint", daemon=True).start()

    @contextlib.contextmanager
    def key_for(self, recording: Recording) -> Iterator[str]:
        """A new key, whose calls go to `recording` until the block ends."""
        key = f"sk-ragenv-{secrets.token_hex(16)}"
        self._episodes[key] = EpisodeRequests(recording)
        try:
            yield key
        finally:
            del self._episodes[key]

    async def _handle(self, request: Request) -> Response:
        # Anthropic's client adds /v1 to an address, also to one that was meant for OpenAI's.
        path = request.url.path.replace("/v1/v1/", "/v1/")
        is_anthropic = path.startswith("/v1/messages") or "anthropic-version" in request.headers
        try:
            return await self._respond(request, path)
        except Refusal as refusal:
            api = MessagesRequest if is_anthropic else ApiRequest
            return _json(api.error(refusal), refusal.status, {"x-should-retry": "false"})
        except ClientDisconnect:
            return Response(status_code=499)

    async def _respond(self, request: Request, path: str) -> Response:
        episode = self._episode_of(request)
        if (request.method, path) == ("GET", "/v1/models"):
            return _json(_MODELS)
        if request.method == "GET" and path.startswith("/v1/models/"):
            return _json(_MODEL)  # Any name gets the model in training.
        if request.method == "POST" and path in COUNTING_ROUTES:
            counted, _ = await parse(COUNTING_ROUTES[path], await _read(request))
            return _json(await episode.count_tokens(counted))
        if request.method != "POST" or path not in ROUTES:
            routes = ", ".join([*ROUTES, *COUNTING_ROUTES])
            raise Refusal(f"This endpoint serves GET /v1/models, and POST to {routes}.", status=404)
        asked, body_hash = await parse(ROUTES[path], await _read(request))
        headers = request.headers
        is_retry = headers.get("x-stainless-retry-count", "0") != "0"
        sent = episode.send(asked, body_hash, headers.get("idempotency-key"), is_retry)
        hung_up = asyncio.ensure_future(request.receive())
        await asyncio.wait([sent.answer, hung_up], return_when=asyncio.FIRST_COMPLETED)
        hung_up.cancel()
        if not sent.answer.done():
            sent.is_abandoned = True
            raise ClientDisconnect
        answer = sent.answer.result()
        if isinstance(answer, Refusal):
            raise answer
        if asked.stream:  # The reply is sampled whole, so that its ids are kept.
            return Response("".join(asked.events(answer)), media_type="text/event-stream")
        return _json(answer)

    def _episode_of(self, request: Request) -> EpisodeRequests:
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        for key in (bearer, request.headers.get("x-api-key", "")):
            if episode := self._episodes.get(key):
                return episode
        raise Refusal(
            "This key is unknown, or its episode is over.", status=401, code="invalid_api_key"
        )


@functools.cache
def shared_server() -> Server:
    return Server()


async def _read(request: Request) -> bytes:
    too_large = Refusal(f"A request may have {MAX_REQUEST_BYTES >> 20} MiB at most.", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise too_large
    return bytes(body)


def _json(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")
