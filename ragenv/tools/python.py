"""The tool that runs Python in the sandbox."""

from dataclasses import dataclass
from typing import Any

from ragenv.chat.calls import function_schema
from ragenv.sandbox import Interpreter, RunResult, Sandbox, SandboxSettings
from ragenv.tools.protocol import Tool, ToolResult

SCHEMA = function_schema(
    "python",
    "Runs a Python program and returns what it prints.",
    code="The program",
    stdin="Its standard input, if it reads any",
)

_CUT_NOTE = "[The output was cut.]"


@dataclass
class _PythonState:
    seconds: float
    stdin: str
    interpreter: Interpreter | None = None


class Python(Tool):
    """Runs a program. A task's `seconds` lowers the time limit; its `stdin` is the default input."""

    schema = SCHEMA

    def __init__(self, settings: SandboxSettings) -> None:
        self._sandbox = Sandbox(settings)

    def create(self, seconds: float | None = None, stdin: str = "", **kwargs: Any) -> _PythonState:
        limit = self._sandbox.settings.seconds
        return _PythonState(min(seconds or limit, limit), stdin)

    def execute(self, state: Any, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        settings = self._sandbox.settings
        if state.interpreter is None or not state.interpreter.alive:
            state.interpreter = self._sandbox.open()
        try:
            stdin = arguments.get("stdin", state.stdin)
            run = state.interpreter.run(
                arguments["code"], stdin, seconds=state.seconds, last=not settings.persistent
            )
            state_lost = settings.persistent and not state.interpreter.alive
        finally:
            if not settings.persistent:
                self.release(state)
        return ToolResult(_report(run, state_lost, settings.output_bytes), failed=run.failed)

    def release(self, state: Any, **kwargs: Any) -> None:
        if state.interpreter is not None:
            state.interpreter.close()


def _report(run: RunResult, state_lost: bool, limit: int) -> str:
    """Output, errors and notes, together within `limit` bytes. Errors get up to half of the room."""
    notes = [str(run.stopped or ""), "Its variables and files are gone." if state_lost else ""]
    room = limit - len(" ".join(notes)) - len(_CUT_NOTE) - 4  # Less 4 for line breaks.
    stdout = run.stdout.strip("\n").rstrip().encode()
    stderr = run.stderr.strip().encode()
    kept_stderr = stderr[: max(room // 2, room - len(stdout))]
    kept_stdout = stdout[: room - len(kept_stderr)]
    parts = [kept_stdout.decode(errors="ignore"), kept_stderr.decode(errors="ignore")]
    if run.cut or kept_stdout != stdout or kept_stderr != stderr:
        parts.append(_CUT_NOTE)
    parts.append(" ".join(filter(None, notes)))
    return "\n".join(filter(None, parts))
