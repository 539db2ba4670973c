"""Runs an agent that is a program, once for each episode."""

import asyncio
import base64
import contextlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from ragenv.endpoint.processes import kill_group, kill_tree, watched_mark
from ragenv.endpoint.tasks import Attempt
from ragenv.errors import Outage, UsageError
from ragenv.runtime.variables import AGENT_MARK, bypass_proxies_for_loopback

_KEPT_BYTES = 1 << 16
_SHOWN_LINES = 12
_SECONDS_FOR_LAST_OUTPUT = 1
_STDOUT, _STDERR = 1, 2


class ProgramAgent:
    """An agent that is given as the words of a command."""

    def __init__(self, words: Sequence[str]) -> None:
        if shutil.which(words[0]) is None:
            raise UsageError(
                f"The agent's command starts with {words[0]}, which is no program here."
            )
        self._words = words

    def start(
        self, attempt: Attempt, url: str, key: str, max_connections: int
    ) -> "_RunningProgram":
        """A program makes its own client, so `max_connections` cannot bind it."""
        bypass_proxies_for_loopback()
        line = json.dumps(attempt.task, default=_as_json) + "\n"
        return _RunningProgram(self._words, line.encode(), _variables(url, key))


class _RunningProgram(asyncio.SubprocessProtocol):
    """Only the end of the program's output is kept, however much it prints."""

    def __init__(self, words: Sequence[str], stdin: bytes, variables: Mapping[str, str]) -> None:
        self._output = {_STDOUT: b"", _STDERR: b""}
        self._exited, self._closed = asyncio.Event(), asyncio.Event()
        self._transport: Any = None
        self._is_stopped = False
        self.result = asyncio.create_task(self._run(words, stdin, variables))

    async def explain_hang(self, message: str) -> str:
        return self._with_errors(message)

    def stop(self) -> None:
        self._is_stopped = True
        self._kill()

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        self._output[fd] = (self._output[fd] + data)[-_KEPT_BYTES:]

    def process_exited(self) -> None:
        self._exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()

    async def _run(self, words: Sequence[str], stdin: bytes, variables: Mapping[str, str]) -> Any:
        try:
            transport, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *words, env=variables, start_new_session=True
            )
        except OSError as error:
            return Outage(f"The agent's program did not start: {error}")
        self._transport = transport
        with contextlib.closing(transport):
            pipe: Any = transport.get_pipe_transport(0)
            pipe.write(stdin)
            pipe.close()
            try:
                if not self._is_stopped:
                    await self._exited.wait()
            finally:
                self._kill()  # Even after it has ended, its children would hold the pipes open.
                await self._exited.wait()  # asyncio warns of a process that outlives its loop.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), _SECONDS_FOR_LAST_OUTPUT)
        return self._read_result(transport.get_returncode())

    def _read_result(self, status: int | None) -> Any:
        if status:
            return Outage(self._with_errors(f"The agent's program ended with status {status}."))
        last_line = "".join(self._lines(_STDOUT)[-1:])
        try:
            return json.loads(last_line)
        except ValueError:
            message = f"The agent's program must print its score last, and not {last_line!r:.200}."
            return Outage(self._with_errors(message))

    def _kill(self) -> None:
        transport, self._transport = self._transport, None
        if transport is None:
            return
        if transport.get_returncode() is None:
            kill_tree(transport.get_pid())
        else:
            kill_group(transport.get_pid())

    def _with_errors(self, message: str) -> str:
        return "\n  ".join([message, *self._lines(_STDERR)[-_SHOWN_LINES:]])

    def _lines(self, fd: int) -> list[str]:
        return self._output[fd].decode(errors="replace").strip().splitlines()


def _as_json(value: object) -> str:
    """A cell that JSON has no type for. Bytes, such as an image's in Parquet, become base64."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _variables(url: str, key: str) -> dict[str, str]:
    """This process's environment, with each common client pointed at the endpoint."""
    variables = {"OPENAI_AGENTS_DISABLE_TRACING": "1", **os.environ}
    variables.pop("ANTHROPIC_AUTH_TOKEN", None)
    return variables | {
        AGENT_MARK: watched_mark(),
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_BASE": f"{url}/v1",
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": key,
    }
