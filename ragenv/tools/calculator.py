"""The tools for arithmetic."""

import re
from typing import Any

from ragenv.chat.calls import function_schema
from ragenv.errors import UsageError
from ragenv.tasks.answers import final_answer
from ragenv.tasks.arithmetic import ExpressionError, evaluate, format_number
from ragenv.tasks.grader import Grader
from ragenv.tasks.quantities import as_number
from ragenv.tools.protocol import Tool, ToolResult


class Calculator(Tool):
    """Evaluates arithmetic. A task's `digits` rounds results to that many decimal places."""

    schema = function_schema(
        "calculator", "Works out an arithmetic expression.", expression="Such as (12 + 7) * 3"
    )
    blocking = False

    def create(self, digits: int | None = None, **kwargs: Any) -> int | None:
        return digits

    def execute(self, state: Any, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        try:
            value = evaluate(arguments["expression"])
        except ExpressionError as error:
            return ToolResult(f"error: {error}", failed=True)
        return ToolResult(format_number(value if state is None else round(value, int(state))))


class AnswerChecker(Tool):
    """Says whether a guess is right. Its reply depends on the answer in no other way."""

    schema = function_schema(
        "calc_gsm8k_reward", "Scores an answer: 1.0 if right, else 0.0.", answer="A number"
    )
    blocking = False
    sees_answer = True

    def create(self, ground_truth: object = None, **kwargs: Any) -> str:
        if ground_truth is None:
            raise UsageError(f"{self.name} needs tasks that have an answer.")
        return final_answer(str(ground_truth)) or str(ground_truth)

    def execute(self, state: Any, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        answer = arguments["answer"].strip()
        numbers = re.findall(r"-?\d[\d,]*(?:\.\d+)?", answer)
        if not numbers:
            return ToolResult("error: the answer holds no number", failed=True)
        guess = numbers[-1].rstrip(",") if as_number(answer) is None else answer
        return ToolResult(f"{guess} scores {float(Grader().is_right(guess, state))}")
