"""`ragenv/Calculator-v0`."""

import functools
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from ragenv.chat.calls import write_call
from ragenv.config.validation import Unless
from ragenv.envs.calculator.generator import generate
from ragenv.envs.tool_env import ToolEnv, ToolOptions
from ragenv.splits import Split

_STEP = re.compile(r"<<([^<>=]+)=[^<>]*>>")


class CalculatorOptions(ToolOptions):
    style: Annotated[Literal["words", "arithmetic", "mixed"], Unless("dataset")] = "words"
    """Generated problems are short stories, bare expressions, or an even mix of the two."""
    steps: Annotated[int, Unless("dataset")] = Field(default=2, ge=1, le=12)
    """A generated problem has this many operations."""
    digits: Annotated[int, Unless("dataset")] = Field(default=4, ge=1, le=12)
    """Each number in a generated problem has this many digits, except for divisors."""


class CalculatorEnv(ToolEnv):
    """Answer a question with a number. `options` are the fields of `CalculatorOptions`."""

    instructions = "Solve the problem. Give the final answer as \\boxed{answer}."

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        settings = CalculatorOptions.parse(options)
        draw = functools.partial(generate, settings.style, settings.steps, settings.digits)
        self.set_up_problems(settings, split, ("calculator",), "answer", draw)

    def solve(self) -> list[str] | None:
        """The worked solution's `<<expression=value>>` steps not yet made, then the answer."""
        if self.task.answer is None:
            return None
        steps = _STEP.findall(self.task.solution or "") if self.offers("calculator") else []
        evaluated = [arguments.get("expression") for _, arguments in self.calls]
        remaining = [step for step in steps if step not in evaluated]
        calls = [write_call("calculator", {"expression": step}) for step in remaining]
        return [*calls, f"\\boxed{{{self.task.answer}}}"]
