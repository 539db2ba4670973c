"""Compares mathematical answers with math-verify.

It hands the model's text to sympy, which evaluates it, and its time limit works only in a main
thread. So each comparison runs in a sandbox of its own.
"""

import functools
import importlib.util
import json

from ragenv.errors import missing_extra
from ragenv.sandbox import Sandbox, SandboxSettings
from ragenv.tasks.answers import SCALE_WORDS, as_number, plain_text, same_number

# math-verify rounds, and so takes any two tiny numbers as equal. Exact ones are compared exactly.
_COMPARE = r"""
import json, logging, sys, math_verify, sympy
logging.disable()

def same(truth, answer):
    gold, guess = (
        math_verify.parse("$\\boxed{" + text.strip("$") + "}$", parsing_timeout=None)
        for text in (truth, answer)
    )
    if not math_verify.verify(gold, guess, timeout_seconds=None):
        return False
    values = [side[0].doit() for side in (gold, guess) if isinstance(side[0], sympy.Expr)]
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
            if same_number(one, other):
                return True
            # Only a decimal fraction can be a rounding, which math-verify then judges.
            if "." not in answer + truth or one.denominator == 1 or other.denominator == 1:
                return False
        if plain_text(answer) == plain_text(truth):
            return True
        if SCALE_WORDS.search(answer.replace("\\pi", "")) and not SCALE_WORDS.search(truth):
            return False  # math-verify would take "42 million" for 42.
        with self._sandbox.open() as session:
            program = f"{_COMPARE}\nprint(same(*json.load(sys.stdin)))"
            run = session.run(program, json.dumps([truth, answer]))
        return not run.failed and run.stdout == "True\n"


symbolic_grader = functools.cache(SymbolicGrader)
