"""verl-tool's HTTP protocol on FastAPI."""

import asyncio
import hmac
import ipaddress
import socket
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, Self

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from pydantic import BaseModel, Field, ValidationError, model_validator

from ragenv.errors import UsageError
from ragenv.sandbox.session import SLOTS
from ragenv.server.episodes import Episodes
from ragenv.tools.remote import ROUTE, TOKEN_VARIABLE

MAX_REQUEST_BYTES = 16 << 20
MAX_BATCH = 4096

_THREADS = 128


class Batch(BaseModel):
    trajectory_ids: list[str] = Field(min_length=1, max_length=MAX_BATCH)
    actions: list[str]
    extra_fields: list[dict[str, Any] | None] | None = None
    finish: list[bool] | None = None
    is_last_step: list[bool] | None = None

    @model_validator(mode="after")
    def _parallel(self) -> Self:
        for name, values in self:
            if values is not None and len(values) != len(self.trajectory_ids):
                raise ValueError(f"{name} must have one entry for each of trajectory_ids")
        return self


def make_app(episodes: Episodes, token: str | None, persistent: bool) -> FastAPI:
    threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="ragenv-tool")

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        sweeper = asyncio.create_task(_sweep(episodes))
        yield
        sweeper.cancel()
        episodes.expire(0)

    async def guard(request: Request) -> None:
        given = request.headers.get("authorization", "").encode()
        if token and not hmac.compare_digest(given, f"Bearer {token}".encode()):
            raise HTTPException(401, "A bearer token is required.")
        if not token and "origin" in request.headers:  # Any web page can post to loopback.
            raise HTTPException(403, "Requests from a browser need a token.")

    app = FastAPI(lifespan=lifespan, dependencies=[Depends(guard)], openapi_url=None)

    @app.post(ROUTE)
    async def get_observation(request: Request) -> dict[str, Any]:
        start, batch = time.perf_counter(), await _read(request)
        absent = [None] * len(batch.actions)
        extras = [extra or {} for extra in batch.extra_fields or absent]
        flags = [
            [bool(flag) for flag in each or absent] for each in (batch.finish, batch.is_last_step)
        ]
        entries = zip(batch.trajectory_ids, batch.actions, extras, *flags, strict=True)
        answers = await asyncio.gather(
            *(asyncio.wrap_future(threads.submit(episodes.answer, *entry)) for entry in entries)
        )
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
        own = {
            "schemas": schemas,
            "persistent": persistent,
            "slots": SLOTS if "python" in schemas else _THREADS,
        }
        return {"status": "healthy", "tools": list(schemas), **own, **await metrics()}

    @app.get("/metrics")
    async def metrics() -> dict[str, int]:
        return {"episodes": len(episodes), **episodes.counts}

    return app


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


def serve(app: FastAPI, listener: socket.socket) -> None:
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=15)
    uvicorn.Server(config).run([listener])


async def _read(request: Request) -> Batch:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise HTTPException(413, f"A request may have {MAX_REQUEST_BYTES >> 20} MiB at most.")
    try:
        return Batch.model_validate_json(body)
    except ValidationError as error:
        mistakes = error.errors(include_url=False, include_context=False, include_input=False)
        raise HTTPException(422, mistakes[:10]) from None


async def _sweep(episodes: Episodes) -> None:
    while True:
        await asyncio.sleep(min(episodes.expire_seconds / 2, 30))
        await asyncio.to_thread(episodes.expire, episodes.expire_seconds)
