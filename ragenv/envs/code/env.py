"""`ragenv/CodeSandbox-v0`."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ragenv.chat.calls import write_call
from ragenv.chat.fences import fenced, last_program
from ragenv.config.validation import Unless
from ragenv.envs.code import code_tasks, math_tasks
from ragenv.envs.tool_env import Grade, ToolEnv, ToolOptions
from ragenv.errors import suggest
from ragenv.splits import Split
from ragenv.tasks.outlines import statements
from ragenv.tasks.programs import Verdict, grading_sandbox, run_tests

_KINDS: dict[str, Mapping[str, object]] = {"code": code_tasks.KINDS, "math": math_tasks.KINDS}
_INSTRUCTIONS = {
    "code": "Write a program for the task. Give the final program in a ```python block.",
    "math": "Solve the problem. Give the final answer as \\boxed{answer}.",
}


class CodeSandboxOptions(ToolOptions):
    task: Literal["code", "math"] = "code"
    """With `code`, the model writes a program that must pass hidden tests. With `math`, it solves
    a problem and may run Python on the way."""
    level: Annotated[int | None, Unless("dataset")] = Field(default=None, ge=1, le=3)
    """Generated tasks have this difficulty, from 1 to 3. By default all three are mixed."""
    kinds: Annotated[tuple[str, ...] | None, Unless("dataset")] = Field(default=None, min_length=1)
    """Only these kinds of task are generated. By default all kinds are."""
    grading: Annotated[Literal["all", "pass_rate"], Unless("task", "math")] = "all"
    """With `all`, a program must pass every test. With `pass_rate`, it earns the share it passes."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for kind in self.kinds or ():
            if kind not in _KINDS[self.task]:
                raise ValueError(f"Unknown kind '{kind}'. {suggest(kind, _KINDS[self.task])}")
        if self.task == "code" and not code_tasks.kinds_at_level(self.kinds, self.level):
            raise ValueError(f"None of kinds is of level={self.level}.")
        return self


class CodeSandboxEnv(ToolEnv):
    """`options` are the fields of `CodeSandboxOptions`."""

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        self._options = settings = CodeSandboxOptions.parse(options)
        self._is_math = settings.task == "math"
        generate = math_tasks.generate if self._is_math else code_tasks.generate
        draw = functools.partial(generate, settings.kinds, settings.level)
        needs = "answer" if self._is_math else "tests"
        # A generated problem's answer must be a plain number, or copying its formula would win.
        mathematics = self._is_math and bool(settings.dataset)
        self.set_up_problems(settings, split, ("python",), needs, draw, mathematics)
        self.instructions = _INSTRUCTIONS[settings.task]
        self.blocking = True
        self.runs_tests = not self._is_math and settings.grades_by_itself
        if self.runs_tests:
            self._sandbox = grading_sandbox(settings.sandbox)

    def grade(self, reply: str) -> Grade:
        return super().grade(reply) if self._is_math else self._grade_program(reply)

    def _grade_program(self, reply: str) -> Grade:
        """Grade the reply's last program or, if it has none, the last one that was run."""
        ran = [str(arguments.get("code")) for name, arguments in self.calls if name == "python"]
        program = last_program(reply) or (ran[-1] if ran else None)
        if program is None:
            return Grade(0.0, well_formed=False)
        return Grade(self.test(program).share, well_formed=True)

    def test(self, program: str) -> Verdict:
        """What the program earns on the current task's tests."""
        assert self.task.tests is not None
        needs_all = self._options.grading == "all"
        result = run_tests(self._sandbox, program, self.task.tests, stop_early=needs_all)
        return result._replace(share=float(result.share == 1)) if needs_all else result

    def reference_program(self) -> str:
        """The current task's solution, which a dataset may give as a reply with a code block."""
        solution = self.task.solution or ""
        return solution if statements(solution) else last_program(solution) or solution

    def solve(self) -> list[str] | None:
        task = self.task
        if not self._is_math:
            return None if task.solution is None else [fenced(self.reference_program())]
        if task.answer is None:
            return None
        answer = f"\\boxed{{{task.answer}}}"
        program = last_program(task.solution or "")
        if program and self.offers("python") and not self.calls:
            return [write_call("python", {"code": program.strip()}), answer]
        return [answer]
