"""`ragenv/Calculator-v0`: arithmetic and word problems, with a calculator at hand."""

import functools
import re
from collections.abc import Iterator
from random import Random
from typing import Annotated, Any, Literal

from pydantic import Field

from ragenv.chat.calls import write_call
from ragenv.config.validation import Unless
from ragenv.envs.tool_env import ToolEnv, ToolOptions
from ragenv.splits import Split, task_id
from ragenv.tasks.problems import Problem

_STEP = re.compile(r"<<([^<>=]+)=[^<>]*>>")
_STORES = (
    ("warehouse", "crates"), ("library", "books"), ("orchard", "apples"), ("factory", "bolts"),
    ("museum", "coins"), ("bakery", "rolls"), ("nursery", "seedlings"), ("post office", "parcels"),
    ("stadium", "tickets"), ("school", "pencils"), ("harbour", "barrels"), ("quarry", "stones"),
)  # fmt: skip
_OPENINGS = ("A {place} has {n} {things}.", "There are {n} {things} at the {place}.")
_EVENTS = {
    "+": ("Then {n} more arrive.", "It receives another {n}.", "A delivery adds {n} {things}."),
    "-": ("Then {n} are sent away.", "It loses {n} of them.", "A buyer takes {n} {things}."),
    "*": ("Then the stock grows to {n} times its size.", "Later it has {n} times as many."),
    "/": (
        "They are split into {n} equal lots, and only one lot is kept.",
        "Then only one in every {n} is kept.",
    ),
}
_QUESTIONS = ("How many {things} are there now?", "How many {things} does the {place} end up with?")
_LARGEST_DIVISOR = 99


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
        draw = functools.partial(_generate, settings.style, settings.steps, settings.digits)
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


def _generate(style: str, steps: int, digits: int, rng: Random) -> Iterator[Problem]:
    """Problems that apply a few operations, one after another, to a running total.

    The id comes from the expression, so no story moves a problem to another split.
    """
    while True:
        total = first = _operand(rng, digits)
        expression = str(first)
        operations: list[tuple[str, int]] = []
        for _ in range(steps):
            sign, number, total = _operation(rng, digits, total)
            if operations and operations[-1][0] in "+-" and sign in "*/":
                expression = f"({expression})"
            expression += f" {sign} {number}"
            operations.append((sign, number))
        in_words = style == "words" or (style == "mixed" and rng.random() < 0.5)
        question = _story(rng, first, operations) if in_words else f"What is {expression}?"
        solution = f"<<{expression}={total}>>\n#### {total}"
        yield Problem(task_id(expression), question, str(total), solution, data_source="calculator")


def _operand(rng: Random, digits: int) -> int:
    return rng.randrange(max(2, 10 ** (digits - 1)), 10**digits)


def _operation(rng: Random, digits: int, total: int) -> tuple[str, int, int]:
    """Draw until the new total is a positive whole number. Returns sign, operand and new total."""
    while True:
        sign, number = rng.choice("+-*/"), _operand(rng, digits)
        if sign == "/":
            divisors = [n for n in range(2, min(total, _LARGEST_DIVISOR + 1)) if total % n == 0]
            if divisors:
                divisor = rng.choice(divisors)
                return sign, divisor, total // divisor
        else:
            result = {"+": total + number, "-": total - number, "*": total * number}[sign]
            if result > 0:
                return sign, number, result


def _story(rng: Random, first: int, operations: list[tuple[str, int]]) -> str:
    place, things = rng.choice(_STORES)
    events = [(_EVENTS[sign], number) for sign, number in operations]
    story = " ".join(
        rng.choice(wordings).format(n=number, place=place, things=things)
        for wordings, number in [(_OPENINGS, first), *events, (_QUESTIONS, 0)]
    )
    return story.replace("A orchard", "An orchard")
