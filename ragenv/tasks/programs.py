"""Grades a program on hidden tests.

The program's sandbox never holds a test or an expected output. pytest runs the tests in a second
sandbox, from which they call the program through the host. Outputs are compared in the host.
"""

import re
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from ragenv.sandbox import Interpreter, Sandbox, SandboxSettings, Stopped
from ragenv.tasks.outlines import outline

_PRINTED_BYTES = 1 << 20
_START_PYTEST = "from guest import pytest_runner; pytest_runner.prepare()"


@dataclass(frozen=True, slots=True)
class Tests:
    asserts: tuple[str, ...] = ()
    """Each is a piece of Python: a module of tests for pytest, or a script that must not raise."""
    cases: tuple[tuple[str, str], ...] = ()
    """Standard input, and the standard output that it must give."""
    setup: str = ""
    """Runs before the program and before the asserts: imports, helpers, the function's stub."""
    entry_point: str = ""
    """What the tests are about: the name of a function, or a method as in `Solution().add`."""
    called: str = ""
    """The function that the asserts look up by name, if they do."""
    redefined: tuple[str, ...] = ()
    """Built-in names, such as `sum`, that the task asks the program to define."""

    @property
    def to_define(self) -> list[str]:
        """The names that come from the program, even if `setup` or Python defines them too."""
        return [*re.findall(r"^\w+", self.entry_point), *self.redefined]


class Verdict(NamedTuple):
    share: float
    """The share of the tests that the program passed."""
    failure: str
    """Why the first test failed, if one did. It may quote the tests, so no model is shown it."""


class _TestResult(NamedTuple):
    weight: Fraction
    """How much of one case, or of one piece of test code, this result stands for."""
    failure: str = ""


def grading_sandbox(settings: SandboxSettings) -> Sandbox:
    """A sandbox whose parent process has started pytest."""
    return Sandbox(settings, _START_PYTEST, also_readable=("pytest",))


def run_tests(sandbox: Sandbox, program: str, tests: Tests, *, stop_early: bool = False) -> Verdict:
    """After a timeout, or after any failure if `stop_early`, the remaining tests count as failed."""
    passed, failure = Fraction(0), ""
    suite = _Suite(sandbox, program, tests)
    with closing(_run_cases(sandbox, program, tests) if tests.cases else suite.run()) as results:
        for result in results:
            failure = failure or result.failure
            passed += 0 if result.failure else result.weight
            if stop_early and failure:
                break
    if not (tests.cases or suite.has_used_program):
        return Verdict(0.0, failure or "No test used the program.")
    return Verdict(float(passed / len(tests.cases or tests.asserts)), failure)


def _run_cases(sandbox: Sandbox, program: str, tests: Tests) -> Generator[_TestResult, None, None]:
    for stdin, expected in tests.cases:
        with sandbox.open() as interpreter:
            run = interpreter.run(program, stdin, keep=2 * len(expected.encode()) + 4096, last=True)
        if run.failed:
            yield _TestResult(Fraction(1), _why_it_failed(run.stopped, run.stderr))
        else:
            is_right = _lines(run.stdout) == _lines(expected)
            yield _TestResult(Fraction(1), "" if is_right else "The output differs.")
        if run.stopped and run.stopped.timed_out:
            return


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.strip().splitlines()]


def _why_it_failed(stopped: Stopped | None, stderr: str) -> str:
    return str(stopped or stderr.strip().rpartition("\n")[2] or "The program ended.")


class _Suite:
    """Runs the pieces of test code. A crash fails one test, and the others go on in new sandboxes."""

    def __init__(self, sandbox: Sandbox, program: str, tests: Tests) -> None:
        self._sandbox, self._program, self._tests = sandbox, program, tests
        self._interpreters: list[Interpreter] = []
        self.has_used_program = False

    def run(self) -> Generator[_TestResult, None, None]:
        try:
            for code in self._tests.asserts:
                yield from self._run_piece(code)
        except Stopped as stop:
            yield _TestResult(Fraction(0), str(stop))
        finally:
            self._close()

    def _run_piece(self, code: str) -> Generator[_TestResult, None, None]:
        """Each test that pytest collects is an equal part of the piece."""
        count, failure = self._collect(code)
        if failure or not count:
            has_passed = outline(code, self._tests.setup).is_script
            yield _TestResult(Fraction(1), failure or ("" if has_passed else "No test was run."))
            return
        for index in range(count):
            if not self._interpreters and self._collect(code) != (count, ""):
                return
            reply = self._ask_tester({"op": "test", "index": index})
            failure = "" if reply.get("passed") is True else reply.get("failure") or "It failed."
            yield _TestResult(Fraction(1, count), failure)

    def _collect(self, code: str) -> tuple[int, str]:
        """Run the piece's top level. Returns how many tests it defines, and why it failed if it did."""
        if not self._interpreters:
            self._open()
        found = outline(code, self._tests.setup)
        request = {
            "op": "collect",
            "code": code,
            "setup": self._tests.setup,
            "to_define": self._tests.to_define,
            **vars(found),
        }
        reply = self._ask_tester(request)
        if "tests" not in reply:
            return 0, reply.get("failure") or "It failed."
        return reply["tests"], ""

    def _open(self) -> None:
        self._interpreters = self._sandbox.open_together(2)
        candidate, program, setup = self._interpreters[0], self._program, self._tests.setup
        errors = ""
        if program.lstrip("\n")[:1] in (" ", "\t"):  # The body of the function whose stub is given.
            program = f"{setup.rstrip()}\n{program}"
        elif setup:  # It may fail here and still serve the tests, if it uses the program.
            errors = candidate.run(setup, as_main=False).stderr
        if not candidate.alive:
            raise Stopped("The setup ended the program.")
        run = candidate.run(program, as_main=False)
        if run.failed or not candidate.alive:
            raise Stopped(_why_it_failed(run.stopped, errors or run.stderr))

    def _close(self) -> None:
        while self._interpreters:
            self._interpreters.pop().close()

    def _ask_tester(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            reply = self._relay(request)
        except Stopped as stop:
            self._close()
            if stop.timed_out:
                raise Stopped(f"A test took over {self._sandbox.settings.seconds:g} s.") from None
            return {"failure": str(stop)}
        self.has_used_program |= reply.get("used") is True
        return reply

    def _relay(self, request: dict[str, Any]) -> dict[str, Any]:
        """Carry messages between the tests and the program, until the tests give their reply."""
        candidate, tester = self._interpreters
        deadline = tester.busy + candidate.busy + self._sandbox.settings.seconds

        def time_left() -> float:
            return max(deadline - tester.busy - candidate.busy, 1e-9)

        while "message" in (reply := tester.exchange(request, time_left())):
            answer = candidate.exchange({"op": "use", **reply}, time_left(), _PRINTED_BYTES)
            # Nothing else that the program sends is passed on, and none of it is read here.
            request = {"message": answer.get("message"), "output": candidate.output()}
        return reply
