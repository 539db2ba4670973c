"""Grades a program on hidden tests.

The program's sandbox never holds a test or an expected output. Asserts run in a second sandbox and
call the program through the host; outputs are compared in the host.
"""

from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass

from ragenv.sandbox import Sandbox, Session, Stopped


@dataclass(frozen=True, slots=True)
class Tests:
    asserts: tuple[str, ...] = ()
    """Each is a piece of Python that passes unless it raises."""
    cases: tuple[tuple[str, str], ...] = ()
    """Standard input, and the standard output that it must give."""
    setup: str = ""
    """Runs before the program and before the asserts: imports, helpers, the function's stub."""
    entry_point: str = ""
    """The function to take from the program even though `setup` defines it."""
    called: str = ""
    """The function that the asserts look up by name, if they do."""


def pass_rate(sandbox: Sandbox, program: str, tests: Tests, *, stop_early: bool = False) -> float:
    """The share of tests passed. After a timeout, or any failure if `stop_early`, the rest fail."""
    passed = 0
    verdicts = _run_cases if tests.cases else _run_asserts
    with closing(verdicts(sandbox, program, tests)) as results:
        for result in results:
            passed += result
            if stop_early and not result:
                break
    return passed / len(tests.cases or tests.asserts)


def _run_cases(sandbox: Sandbox, program: str, tests: Tests) -> Generator[bool, None, None]:
    for stdin, expected in tests.cases:
        with sandbox.open() as session:
            run = session.run(program, stdin, keep=2 * len(expected.encode()) + 4096, last=True)
        if run.stopped and run.stopped.timed_out:
            return
        yield not run.failed and _lines(run.stdout) == _lines(expected)


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.strip().splitlines()]


def _run_asserts(sandbox: Sandbox, program: str, tests: Tests) -> Generator[bool, None, None]:
    waiting = list(tests.asserts)
    while waiting:  # A crash fails one test, and the others go on in new sessions.
        with ExitStack() as sessions:
            candidate = sessions.enter_context(sandbox.open())
            if not _load(candidate, program, tests.setup):
                return
            tester = sessions.enter_context(sandbox.open())
            try:
                while waiting:
                    yield _test(tester, candidate, waiting.pop(0), tests, sandbox.settings.seconds)
            except Stopped as stop:
                if stop.timed_out:
                    return
                yield False


def _load(candidate: Session, program: str, setup: str) -> bool:
    if program.lstrip("\n")[:1] in (" ", "\t"):  # The body of the function whose stub is given.
        program = f"{setup.rstrip()}\n{program}"
    elif setup:
        candidate.run(setup, as_main=False)
    return candidate.alive and not candidate.run(program, as_main=False).failed and candidate.alive


def _test(tester: Session, candidate: Session, code: str, tests: Tests, seconds: float) -> bool:
    """Run one test in `tester`, and relay its uses of the program to `candidate`."""
    request = {"op": "test", "code": code, "setup": tests.setup, "entry_point": tests.entry_point}
    deadline = tester.busy + candidate.busy + seconds

    def time_left() -> float:
        return max(deadline - tester.busy - candidate.busy, 1e-9)

    while True:
        reply = tester.exchange(request, time_left())
        if "ask" not in reply:
            return reply.get("passed") is True
        request = candidate.exchange(reply["ask"], time_left())
