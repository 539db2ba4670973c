"""`ragenv/CodeSandbox-v0`."""

import functools
from collections.abc import Callable, Iterator, Mapping
from random import Random
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ragenv.envs.code import code_tasks, math_tasks
from ragenv.envs.tool_env import Grade, ToolEnv, ToolOptions
from ragenv.errors import suggest
from ragenv.sandbox import Sandbox
from ragenv.splits import Split
from ragenv.tasks.answers import as_number, final_answer
from ragenv.tasks.problems import Problem
from ragenv.tasks.programs import pass_rate
from ragenv.tasks.symbolic import symbolic_grader
from ragenv.tools.calls import write_call
from ragenv.tools.fences import fenced, last_program

_KINDS: dict[str, Mapping[str, object]] = {"code": code_tasks.KINDS, "math": math_tasks.KINDS}
_INSTRUCTIONS = {
    "code": "Write a program for the task. Give the final program in a ```python block.",
    "math": "Solve the problem. Give the final answer as \\boxed{answer}.",
}


class CodeSandboxOptions(ToolOptions):
    task: Literal["code", "math"] = "code"
    """Write a program that passes hidden tests, or solve a problem with Python at hand."""
    level: int | None = Field(default=None, ge=1, le=3)
    """The difficulty of generated tasks, from 1 to 3; by default any."""
    kinds: tuple[str, ...] | None = Field(default=None, min_length=1)
    """The kinds of generated task; by default all."""
    grading: Literal["all", "pass_rate"] = "all"
    """A program earns 1 if it passes every test, or earns the share that it passes."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.dataset:
            self.refuse_unused({"level", "kinds"}, "dataset")
        if self.task == "math" and self.grading != "all":
            raise ValueError("grading has no effect with task=math.")
        for kind in self.kinds or ():
            if kind not in _KINDS[self.task]:
                raise ValueError(f"Unknown kind '{kind}'. {suggest(kind, _KINDS[self.task])}")
        if self.task == "code" and not code_tasks.chosen(self.kinds, self.level):
            raise ValueError(f"None of kinds is of level={self.level}.")
        return self


class CodeSandboxEnv(ToolEnv):
    """`options` are the fields of `CodeSandboxOptions`."""

    def __init__(
        self, *, split: Split | None = None, render_mode: str | None = None, **options: Any
    ) -> None:
        self._options = settings = CodeSandboxOptions.parse(options)
        self._is_math = settings.task == "math"
        draw: Callable[[Random], Iterator[Problem]] = functools.partial(
            (math_tasks if self._is_math else code_tasks).generate, settings.kinds, settings.level
        )
        needs = "answer" if self._is_math else "tests"
        super().__init__(split, render_mode, settings, "python", needs, draw)
        self.instructions, self.blocking = _INSTRUCTIONS[settings.task], True
        if self._is_math and not settings.reward_function:
            self._grader = symbolic_grader(settings.sandbox.isolation)
        elif not settings.reward_function:
            self._sandbox = Sandbox(settings.sandbox)

    def grade(self, reply: str) -> Grade:
        task = self.task
        if self._is_math:
            answer = final_answer(reply)
            # math-verify would work out a generated question that was merely written down again.
            usable = answer is not None and (self._options.dataset or as_number(answer) is not None)
            right = bool(usable) and self._grader.same(answer, task.answer or "")
            return Grade(float(right), answer is not None)
        assert task.tests is not None
        ran = [str(arguments.get("code")) for name, arguments in self.calls if name == "python"]
        if (program := last_program(reply) or (ran[-1] if ran else None)) is None:
            return Grade(0.0, False)
        whole = self._options.grading == "all"
        rate = pass_rate(self._sandbox, program, task.tests, stop_early=whole)
        return Grade(float(rate == 1) if whole else rate, True)

    def solve(self) -> list[str] | None:
        task = self.task
        if not self._is_math:
            return None if task.solution is None else [fenced(task.solution)]
        if task.answer is None:
            return None
        program = last_program(task.solution or "")
        run = program and self.offers("python") and not self.calls
        calls = [write_call("python", {"code": str(program).strip()})] if run else []
        return [*calls, f"\\boxed{{{task.answer}}}"]
