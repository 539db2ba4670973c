"""Compares mathematical answers with math-verify.

It hands the model's text to sympy, which evaluates it, and its time limit works only in a main
thread. So each comparison runs in a sandbox of its own.

math-verify judges the values. It would drop units and bases unseen, so those are compared here.
"""

import functools
import importlib.util
import json
import re

from ragenv.errors import missing_extra
from ragenv.sandbox import Sandbox, SandboxSettings
from ragenv.tasks.answers import MAX_LENGTH, number_in_latex, plain_text
from ragenv.tasks.notation import to_latex
from ragenv.tasks.units import split_labels

# math-verify rounds, and so takes any two tiny numbers as equal. Exact ones are compared exactly.
_COMPARE = r"""
import dataclasses, json, logging, sys, math_verify, sympy
logging.disable()
usual = math_verify.LatexExtractionConfig()
keep_words = dataclasses.replace(usual.normalization_config, units=False)
reader = dataclasses.replace(usual, normalization_config=keep_words)

def same(truth, answer):
    gold, guess = (
        math_verify.parse(
            "$\\boxed{" + text + "}$", [reader], extraction_mode="first_match", parsing_timeout=None
        )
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
# math-verify reads 1.5e3 as a product with Euler's number, and "4 2" as 4 plus 2.
_EXPONENT = re.compile(r"^([-+]?[\d.]+)[eE]([-+]?\d+)$")
_TWO_NUMBERS = re.compile(r"^([\d.]+) (?=[\d. ]+$)")


class SymbolicGrader:
    def __init__(self, isolation: str) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise missing_extra("math-verify", "math")
        settings = {"isolation": isolation, "packages": ["math_verify"], "seconds": 5}
        self._sandbox = Sandbox(SandboxSettings.parse(settings), _WARM_UP)
        self.same = functools.lru_cache(maxsize=1024)(self._same)

    def _same(self, answer: str, truth: str) -> bool:
        """An answer too large to compare in time is wrong."""
        if plain_text(answer) == plain_text(truth):
            return True
        if len(answer) > MAX_LENGTH:
            return False
        answer, truth = to_latex(answer), to_latex(truth)
        true_value, true_labels = split_labels(truth, has_variables=True)
        is_formula = number_in_latex(true_value) is None
        value, labels = split_labels(answer, has_variables=is_formula)
        if not labels.agree_with(true_labels):
            return False
        if (verdict := compare_plain_numbers(value, true_value)) is not None:
            return verdict
        if self.verify(value, true_value):
            return True
        # What was taken for a unit may be a variable after all, as m is in 2 m.
        return is_formula and bool(labels.units) and self.verify(answer, truth)

    def verify(self, answer: str, truth: str) -> bool:
        """What math-verify says of two values in LaTeX."""
        values = [_EXPONENT.sub(r"\1 \\times 10^{\2}", text) for text in (truth, answer)]
        values = [_TWO_NUMBERS.sub(r"\1, ", text) for text in values]
        with self._sandbox.open() as session:
            program = f"{_COMPARE}\nprint(same(*json.load(sys.stdin)))"
            run = session.run(program, json.dumps(values))
        return not run.failed and run.stdout == "True\n"


def compare_plain_numbers(answer: str, truth: str) -> bool | None:
    """Most answers are plain numbers, which need no sandbox. None leaves it to math-verify."""
    one, other = number_in_latex(answer), number_in_latex(truth)
    if one is None or other is None or "%" in answer + truth or "=" in truth:
        return None
    # A decimal fraction may be a rounding of the other.
    may_be_rounded = "." in answer + truth and one.denominator > 1 and other.denominator > 1
    return None if one != other and may_be_rounded else one == other


symbolic_grader = functools.cache(SymbolicGrader)
