"""`ragenv/Calculator-v0`."""

import functools
import re
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ragenv.chat.calls import write_call
from ragenv.envs.calculator.generator import generate
from ragenv.envs.tool_env import ToolEnv, ToolOptions
from ragenv.splits import Split

_STEP = re.compile(r"<<([^<>=]+)=[^<>]*>>")


class CalculatorOptions(ToolOptions):
    style: Literal["words", "arithmetic", "mixed"] = "words"
    """Generated problems are short stories, bare expressions, or an even mix of the two."""
    steps: int = Field(default=2, ge=1, le=12)
    """A generated problem has this many operations."""
    digits: int = Field(default=4, ge=1, le=12)
    """Each number in a generated problem has this many digits, except for divisors."""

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
        super().__init__(split, render_mode, settings, ("calculator",), "answer", draw)

    def solve(self) -> list[str] | None:
        """The worked solution's `<<expression=value>>` steps not yet made, then the answer."""
        if self.task.answer is None:
            return None
        steps = _STEP.findall(self.task.solution or "") if self.offers("calculator") else []
        evaluated = [arguments.get("expression") for _, arguments in self.calls]
        remaining = [step for step in steps if step not in evaluated]
        calls = [write_call("calculator", {"expression": step}) for step in remaining]
        return [*calls, f"\\boxed{{{self.task.answer}}}"]
