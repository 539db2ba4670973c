"""Compares mathematical answers with math-verify.

It hands the model's text to sympy, which evaluates it, and its time limit works only in a main
thread. So each comparison runs in a sandbox of its own.
"""

import functools
import importlib.util
import json

from ragenv.errors import missing_extra
from ragenv.sandbox import Sandbox, SandboxSettings
from ragenv.tasks.answers import SCALES, as_number, plain_text, same_number

# math-verify rounds, and so takes any two tiny numbers as equal. Exact ones are compared exactly.
_COMPARE = r"""
import json, logging, sys, math_verify, sympy
logging.disable()

def same(truth, answer):
    gold, given = (
        math_verify.parse("$\\boxed{" + text.strip("$") + "}$", parsing_timeout=None)
        for text in (truth, answer)
    )
    if not math_verify.verify(gold, given, timeout_seconds=None):
        return False
    values = [each[0].doit() for each in (gold, given) if isinstance(each[0], sympy.Expr)]
    percent = "%" in truth + answer
    if len(values) == 2 and all(v.is_number and v.is_finite for v in values) and not percent:
        if "." not in truth + answer and all(value.is_Rational for value in values):
            return values[0] == values[1]
        one, other = (value.evalf(30) for value in values)
        return bool(abs(one - other) <= 1e-5 * abs(one))
    return True
"""
_WARM_UP = (
    f"{_COMPARE}\n"
    r"same(r'\frac{\sqrt{2}}{2} + x^{2}', r'x^2 + \frac{1}{\sqrt{2}}'); same('(1, 2]', r'3\pi')"
)


class SymbolicGrader:
    def __init__(self, isolation: str) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise missing_extra("math-verify", "math")
        settings = {"isolation": isolation, "packages": ["math_verify"], "seconds": 5}
        self._sandbox = Sandbox(SandboxSettings.parse(settings), _WARM_UP)
        self.same = functools.lru_cache(maxsize=1024)(self._same)

    def _same(self, answer: str, truth: str) -> bool:
        """An answer too large to compare in time is wrong."""
        one, other = as_number(answer, units=False), as_number(truth, units=False)
        if one is not None and other is not None and "%" not in answer + truth:
            rounded = "." in answer + truth and one.denominator != 1 != other.denominator
            if same_number(one, other) or not rounded:
                return same_number(one, other)
        if plain_text(answer) == plain_text(truth):
            return True
        if SCALES.findall(answer.replace("\\pi", "")) and not SCALES.findall(truth):
            return False
        with self._sandbox.open() as session:
            program = f"{_COMPARE}\nprint(same(*json.load(sys.stdin)))"
            run = session.run(program, json.dumps([truth, answer]))
        return not run.failed and run.stdout == "True\n"


symbolic_grader = functools.cache(SymbolicGrader)
