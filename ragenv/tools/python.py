"""The tool that runs Python in the sandbox."""

from dataclasses import dataclass
from typing import Any

from ragenv.sandbox import Run, Sandbox, SandboxSettings, Session
from ragenv.tools.protocol import Tool, ToolResult, function_schema

SCHEMA = function_schema(
    "python",
    "Runs a Python program and returns what it prints.",
    code="The program",
    stdin="Its standard input, if it reads any",
)

_CUT = "[The output was cut.]"


@dataclass
class _State:
    seconds: float
    stdin: str
    session: Session | None = None


class Python(Tool):
    """A row's `seconds` lowers the time limit, and its `stdin` is the default input."""

    schema = SCHEMA

    def __init__(self, settings: SandboxSettings) -> None:
        self._sandbox = Sandbox(settings)

    def create(self, seconds: float | None = None, stdin: str = "", **kwargs: Any) -> _State:
        limit = self._sandbox.settings.seconds
        return _State(min(seconds or limit, limit), stdin)

    def execute(self, state: Any, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        settings = self._sandbox.settings
        if state.session is None or not state.session.alive:
            state.session = self._sandbox.open()
        try:
            stdin = arguments.get("stdin", state.stdin)
            run = state.session.run(
                arguments["code"], stdin, seconds=state.seconds, last=not settings.persistent
            )
            lost = settings.persistent and not state.session.alive
        finally:
            if not settings.persistent:
                self.release(state)
        return ToolResult(_report(run, lost, settings.output_bytes), failed=run.failed)

    def release(self, state: Any, **kwargs: Any) -> None:
        if state.session is not None:
            state.session.close()


def _report(run: Run, state_lost: bool, limit: int) -> str:
    """Output, errors and notes, together within `limit` bytes. Errors get up to half of the room."""
    notes = [str(run.stopped or ""), "Its variables and files are gone." * state_lost]
    room = limit - len(" ".join(notes)) - len(_CUT) - 4
    out, err = run.stdout.strip("\n").rstrip().encode(), run.stderr.strip().encode()
    kept_err = err[: max(room // 2, room - len(out))]
    kept_out = out[: room - len(kept_err)]
    cut = run.cut or len(kept_out) + len(kept_err) < len(out) + len(err)
    parts = [kept.decode(errors="ignore") for kept in (kept_out, kept_err)]
    return "\n".join(filter(None, [*parts, _CUT * cut, " ".join(filter(None, notes))]))
