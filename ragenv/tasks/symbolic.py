"""Compares formulas with math-verify.

It hands the model's text to sympy, which evaluates it, and its time limit works only in a main
thread. So each comparison runs in a sandbox of its own.

math-verify reads `R` as `r`, and passes over primes, accents, degree signs and words. Those are
rewritten here into what it does tell apart.
"""

import functools
import importlib.util
import json
import re
import string

from ragenv.errors import missing_extra
from ragenv.sandbox import Sandbox, SandboxSettings
from ragenv.tasks.notation import GREEK, without_text_commands

# math-verify rounds, and so takes any two tiny numbers as equal. Exact ones are compared exactly.
# It also takes any equation for its right side, which is fair only if the left side is a name.
_COMPARE = r"""
import dataclasses, json, logging, sys, math_verify, sympy
from math_verify.grader import is_assignment_relation, is_equation
logging.disable()
usual = math_verify.LatexExtractionConfig()
keep_words = dataclasses.replace(usual.normalization_config, units=False)
reader = dataclasses.replace(usual, normalization_config=keep_words)

def same(truth, answer):
    gold, guess = (
        math_verify.parse(
            "$\\boxed{" + text + "}$", [reader], fallback_mode="no_fallback",
            extraction_mode="first_match", parsing_timeout=None,
        )
        for text in (truth, answer)
    )
    if not math_verify.verify(gold, guess, timeout_seconds=None):
        return False
    gold, guess = gold[0], guess[0]
    if is_equation(guess) and not is_equation(gold) and not is_assignment_relation(guess):
        return not guess.free_symbols or guess.lhs.is_Function
    values = [side.doit() for side in (gold, guess) if isinstance(side, sympy.Expr)]
    if len(values) == 2 and all(value.is_number and value.is_finite for value in values):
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
_CONNECTIVE = re.compile(r",? ?(?<![\w\\])(and|or)\b")
_INEQUALITY = re.compile(r"[<>]|\\[lgn]e\b")
_VECTOR_PRODUCT = re.compile(r"\\(?:vec|hat)\b.*\\times.*\\(?:vec|hat)\b")
_PAIR = re.compile(r"[(\[][^()\[\]]*,[^()\[\]]*[)\]]")
_SET = re.compile(r"\\\{.*\\\}|[^(\[=<>]*,[^(\[=<>]*")
_FUNCTION = re.compile(r"(?<![a-zA-Z\\])((?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp)\b")
# A command stays as it is. Anything else that this matches is the name of a variable.
_COMMAND_OR_NAME = re.compile(
    r"(?P<name>\\(?:vec|hat|bar|dot|ddot|tilde|overline) ?(?:\{[^\W\d]+\}|[^\W\d])'*"
    r"|\\(?:angle|triangle) ?[A-Z]+)"
    r"|\\(?:begin|end|mathbb|operatorname)\{\w+\}|\\(?:[a-zA-Z]+|.)"
    r"|(?P<word>[^\W\d_]{5,})|(?P<letter>[^\W\d_]'*)"
)
_SMALL_LETTERS = [*string.ascii_lowercase, *filter(str.islower, GREEK)]
# These have meanings of their own in math-verify.
_RESERVED = ("d", "e", "i", r"\gamma", r"\pi", r"\epsilon", r"\iota", r"\upsilon")
_SPARE_LETTERS = [each for each in _SMALL_LETTERS if GREEK.get(each, each) not in _RESERVED]
# math-verify passes over quotes, percent signs, dots and bases. It reads a[0] as a product, and a
# date as a subtraction or a division.
_UNREADABLE = re.compile(
    r"""['"$%]|dots|\.\d*\.|(?<![\^_])\d_|\b\w\[|\d{4}-\d\d-\d\d|/\d\d?/\d{4}"""
)


class FormulaComparer:
    def __init__(self, isolation: str) -> None:
        """Raises `UsageError` if math-verify is missing, or if there can be no sandbox."""
        if importlib.util.find_spec("math_verify") is None:
            raise missing_extra("math-verify", "math")
        settings = {"isolation": isolation, "packages": ["math_verify"], "seconds": 5}
        self._sandbox = Sandbox(SandboxSettings.parse(settings), _WARM_UP)
        self.same = functools.lru_cache(maxsize=1024)(self._same)

    def _same(self, answer: str, truth: str) -> bool:
        """Both are `normalised`. An answer too large to compare in time is wrong."""
        values = _for_math_verify(truth, answer)
        if values is None:
            return False
        with self._sandbox.open() as interpreter:
            program = f"{_COMPARE}\nprint(same(*json.load(sys.stdin)))"
            run = interpreter.run(program, json.dumps(values))
        return not run.failed and run.stdout == "True\n"


formula_comparer = functools.cache(FormulaComparer)


def _for_math_verify(*formulas: str) -> list[str] | None:
    """The formulas as math-verify should read them, or None if it would overlook a difference."""
    texts = [without_text_commands(formula) for formula in formulas]
    if _differ_in_form(texts):
        return None
    texts = _with_plain_names([_spelled_out(text) for text in texts])
    if not texts or any(map(_UNREADABLE.search, texts)):
        return None
    greek = {ord(letter): f"{command} " for letter, command in GREEK.items()}
    return [text.translate(greek) for text in texts]


def _differ_in_form(texts: list[str]) -> bool:
    """Whether the texts differ in a way that math-verify does not see."""
    uses_or = {"or" in _CONNECTIVE.findall(text) for text in texts}
    if len(uses_or) > 1 and all(map(_INEQUALITY.search, texts)):
        return True  # It reads both "and" and "or" as a comma.
    if any(_VECTOR_PRODUCT.search(text) for text in texts):
        return True  # It takes both products of vectors for that of numbers.
    if all(":" in text for text in texts):
        return True  # It takes the time 3:30 for the ratio 1:10.
    if any(map(_PAIR.fullmatch, texts)) and any(map(_SET.fullmatch, texts)):
        return True  # It takes the pair (1, 2) for the set of 2 and 1.
    lengths = {text.count(",") for text in texts if _SET.fullmatch(text) and r"\pm" not in text}
    return len(lengths) > 1  # It takes the list 1, 1, 2 for 1, 2.


def _spelled_out(text: str) -> str:
    """Writes `and`, `sin`, `pi`, `sqrt()` and degrees as LaTeX."""
    text = _FUNCTION.sub(r"\\\1", _CONNECTIVE.sub(",", text))
    text = re.sub(r"(?<![a-zA-Z\\])pi\b", "π", text)
    text = re.sub(r"(?<![a-zA-Z\\])sqrt\(([^()]*)\)", r"\\sqrt{\1}", text)
    text = re.sub(r"([\d.]+) ?°", r"(\\frac{\1 π}{180})", text)
    # math-verify reads 1.5e3 as a product with Euler's number, and "4 2" as 4 plus 2.
    text = re.sub(r"^([-+]?[\d.]+)[eE]([-+]?\d+)$", r"\1 \\times 10^{\2}", text)
    return re.sub(r"(?<![\w^.])([\d.]+) (?=[\d.]+(?![\d.]*/))", r"\1, ", text)


def _with_plain_names(texts: list[str]) -> list[str]:
    """Gives `R`, `f'`, `\\vec{v}` and each word a small letter that is not in use, the same in all."""
    found = [
        each[0] for text in texts for each in _COMMAND_OR_NAME.finditer(text) if each.lastgroup
    ]
    names = [name for name in dict.fromkeys(found) if name not in _SMALL_LETTERS]
    spare = [letter for letter in _SPARE_LETTERS if letter not in found]
    if len(names) > len(spare):
        return []
    letters = {name: f" {letter}" for name, letter in zip(names, reversed(spare), strict=False)}
    return [
        _COMMAND_OR_NAME.sub(lambda each: letters.get(each[0], each[0]), text) for text in texts
    ]
