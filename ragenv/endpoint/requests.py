"""One episode's requests. It hands them to the episode's event loop, and answers a retry only once."""

import asyncio
import hashlib
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from ragenv.endpoint.apis import ApiRequest, ChatBuilder, Json
from ragenv.endpoint.recording import Recording
from ragenv.endpoint.replies import Refusal

T = TypeVar("T")

_LARGE_BYTES = 1 << 20
# With one thread, the episodes of a group that send the same image at once have it decoded once.
_slow_reader = ThreadPoolExecutor(1, thread_name_prefix="ragenv-requests")


async def parse(api: type[ApiRequest], body: bytes) -> tuple[ApiRequest, bytes]:
    """The request and a hash of it. One that is large or may hold images is read in a thread."""

    def read() -> tuple[ApiRequest, bytes]:
        return api.parse(body), hashlib.sha256(body).digest()

    if len(body) > _LARGE_BYTES or b"base64" in body:
        return await asyncio.wrap_future(_slow_reader.submit(read))
    return read()


@dataclass
class Sent:
    digest: tuple[type, bytes, str | None]
    answer: asyncio.Task[Json | Refusal]
    is_abandoned: bool = False
    """Whether the client hung up before it had the answer."""


class EpisodeRequests:
    """It is made on the episode's event loop, and then used on the server's."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._episode_loop = asyncio.get_running_loop()
        self._sent: list[Sent] = []
        self._stored: dict[str, ChatBuilder] = {}

    def send(
        self, request: ApiRequest, body_hash: bytes, idempotency_key: str | None, is_retry: bool
    ) -> Sent:
        """Ask the model, unless this repeats a request whose answer the client never got."""
        digest = (type(request), body_hash, idempotency_key)
        self._sent = [sent for sent in self._sent if not _was_refused(sent)]
        same = [sent for sent in self._sent if sent.digest == digest]
        for sent in same:
            if sent.is_abandoned:
                sent.is_abandoned = False
                return sent
        if same and (is_retry or idempotency_key):
            return same[-1]
        self._sent.append(Sent(digest, asyncio.create_task(self._answer(request))))
        return self._sent[-1]

    async def count_tokens(self, request: ApiRequest) -> Json:
        counting = self._recording.count_tokens(request.chat(self._stored))
        return request.token_count(await self._on_episode_loop(counting))

    def _on_episode_loop(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._episode_loop))

    async def _answer(self, request: ApiRequest) -> Json | Refusal:
        try:
            asking = self._recording.answer(request.chat(self._stored), request.reply_count)
            replies = await self._on_episode_loop(asking)
        except Refusal as refusal:
            return refusal
        except asyncio.CancelledError:
            return Refusal("This key's episode is over.", status=401, code="invalid_api_key")
        return request.answer(replies, self._stored)


def _was_refused(sent: Sent) -> bool:
    return sent.answer.done() and isinstance(sent.answer.result(), Refusal)
