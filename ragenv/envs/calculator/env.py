"""`ragenv/Calculator-v0`."""

import functools
import re
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ragenv.envs.calculator.generator import generate
from ragenv.envs.tool_env import Grade, ToolEnv, ToolOptions
from ragenv.splits import Split
from ragenv.tasks.answers import final_answer, same_answer
from ragenv.tools.calls import write_call

_STEP = re.compile(r"<<([^<>=]+)=[^<>]*>>")


class CalculatorOptions(ToolOptions):
    style: Literal["words", "arithmetic", "mixed"] = "words"
    """Generated problems are stories, bare expressions, or either."""
    steps: int = Field(default=2, ge=1, le=12)
    """Operations in a generated problem."""
    digits: int = Field(default=4, ge=1, le=12)
    """Digits in each of its numbers, divisors aside."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.dataset:
            self.refuse_unused({"style", "steps", "digits"}, "dataset")
        return self


class CalculatorEnv(ToolEnv):
    """Answer a question with a number. `options` are the fields of `CalculatorOptions`."""

    instructions = "Solve the problem. Give the final answer as \\boxed{answer}."

    def __init__(
        self, *, split: Split | None = None, render_mode: str | None = None, **options: Any
    ) -> None:
        settings = CalculatorOptions.parse(options)
        draw = functools.partial(generate, settings.style, settings.steps, settings.digits)
        super().__init__(split, render_mode, settings, "calculator", "answer", draw)

    def grade(self, reply: str) -> Grade:
        answer = final_answer(reply)
        right = answer is not None and same_answer(answer, self.task.answer or "")
        return Grade(float(right), answer is not None)

    def solve(self) -> list[str] | None:
        """The worked solution's `<<expression=value>>` steps not yet made, then the answer."""
        if self.task.answer is None:
            return None
        steps = _STEP.findall(self.task.solution or "") if self.offers("calculator") else []
        made = [arguments.get("expression") for _, arguments in self.calls]
        calls = [write_call("calculator", {"expression": s}) for s in steps if s not in made]
        return [*calls, f"\\boxed{{{self.task.answer}}}"]
