"""verl-tool's HTTP protocol on FastAPI."""

import asyncio
import hmac
import ipaddress
import socket
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, Self

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from pydantic import BaseModel, Field, ValidationError, model_validator
from starlette.types import ASGIApp

from ragenv.errors import UsageError
from ragenv.sandbox.interpreter import SLOTS
from ragenv.server.episodes import ActionResult, EpisodeStore
from ragenv.tools.remote import ROUTE, TOKEN_VARIABLE

MAX_REQUEST_BYTES = 16 << 20
MAX_ACTIONS = 4096

_THREADS = 128


class ObservationRequest(BaseModel):
    """One action for each of several episodes, as parallel lists."""

    trajectory_ids: list[str] = Field(min_length=1, max_length=MAX_ACTIONS)
    actions: list[str]
    extra_fields: list[dict[str, Any] | None] | None = None
    finish: list[bool] | None = None
    is_last_step: list[bool] | None = None

    @model_validator(mode="after")
    def _same_lengths(self) -> Self:
        for name, values in self:
            if values is not None and len(values) != len(self.trajectory_ids):
                raise ValueError(f"{name} must have one entry for each of trajectory_ids")
        return self


def make_app(episodes: EpisodeStore, token: str | None, persistent: bool) -> FastAPI:
    threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="ragenv-tool")

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        sweeper = asyncio.create_task(_sweep(episodes))
        yield
        sweeper.cancel()
        episodes.expire(0)

    async def guard(request: Request) -> None:
        if refusal := refusal_of(request.headers, token):
            raise refusal

    app = FastAPI(lifespan=lifespan, dependencies=[Depends(guard)], openapi_url=None)

    @app.post(ROUTE)
    async def get_observation(request: Request) -> dict[str, Any]:
        start = time.perf_counter()
        body = await _read(request)
        futures = [threads.submit(_answer, episodes, body, n) for n in range(len(body.actions))]
        answers = await asyncio.gather(*map(asyncio.wrap_future, futures))
        return {
            "observations": [answer.observation for answer in answers],
            "dones": [answer.done for answer in answers],
            "valids": [answer.valid for answer in answers],
            "processing_time_ms": 1000 * (time.perf_counter() - start),
            "queue_time_ms": None,
        }

    @app.get("/health")
    async def health() -> dict[str, Any]:
        schemas = {tool.name: tool.schema for tool in episodes.tools}
        return {
            "status": "healthy",
            "tools": list(schemas),
            "schemas": schemas,
            "persistent": persistent,
            "slots": SLOTS if "python" in schemas else _THREADS,
            **await metrics(),
        }

    @app.get("/metrics")
    async def metrics() -> dict[str, int]:
        return {"episodes": len(episodes), **episodes.counts}

    return app


def refusal_of(headers: Mapping[str, str], token: str | None) -> HTTPException | None:
    """Why a request with these headers may not use the server, if it may not."""
    authorization = headers.get("authorization", "").encode()
    if token and not hmac.compare_digest(authorization, f"Bearer {token}".encode()):
        return HTTPException(401, "A bearer token is required.")
    if not token and "origin" in headers:  # Any web page can post to loopback.
        return HTTPException(403, "Requests from a browser need a token.")
    return None


def listen(host: str, port: int, token: str | None) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host or None, port, flags=socket.AI_PASSIVE)[0]
        if not token and not ipaddress.ip_address(address[0]).is_loopback:
            raise UsageError(
                f"Other machines could run code through {host}. Set {TOKEN_VARIABLE} to a secret, "
                "here and for the clients, or keep to 127.0.0.1."
            )
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot listen on {host}:{port}: {cause}.") from error


def serve(app: ASGIApp, listener: socket.socket) -> None:
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=15)
    uvicorn.Server(config).run([listener])


async def _read(request: Request) -> ObservationRequest:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise HTTPException(413, f"A request may have {MAX_REQUEST_BYTES >> 20} MiB at most.")
    try:
        return ObservationRequest.model_validate_json(body)
    except ValidationError as error:
        mistakes = error.errors(include_url=False, include_context=False, include_input=False)
        raise HTTPException(422, mistakes[:10]) from None


def _answer(episodes: EpisodeStore, body: ObservationRequest, index: int) -> ActionResult:
    episode_id = body.trajectory_ids[index]
    if body.finish and body.finish[index]:
        episodes.end(episode_id)
        return ActionResult("", done=True)
    extra = body.extra_fields[index] if body.extra_fields else None
    answer = episodes.answer(episode_id, body.actions[index], extra or {})
    if body.is_last_step and body.is_last_step[index]:
        episodes.end(episode_id)
    return answer


async def _sweep(episodes: EpisodeStore) -> None:
    while True:
        await asyncio.sleep(min(episodes.expire_seconds / 2, 30))
        await asyncio.to_thread(episodes.expire, episodes.expire_seconds)
