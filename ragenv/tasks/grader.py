"""Decides whether a final answer is right. All the environments that ask questions use it.

Two numbers are compared by value, with their units. Anything else is compared as text, and then, if
the right answer is a formula, as mathematics.
"""

import functools
import logging
import re
from collections.abc import Sequence

from ragenv.errors import UsageError
from ragenv.tasks.arithmetic import format_number
from ragenv.tasks.notation import normalised, without_text_commands
from ragenv.tasks.quantities import (
    MAX_LENGTH,
    Quantity,
    read_quantity,
    same_quantity,
    surroundings_agree,
)
from ragenv.tasks.symbolic import FormulaComparer, formula_comparer
from ragenv.tasks.wording import same_text

logger = logging.getLogger(__name__)

# 1990-1995, 3:30, AC/DC and 3, 1, 2 could be read as mathematics, and mostly are not.
_VARIABLE = r"(?<![^\W\d])[a-z\u03b1-\u03c9](?![^\W\d])"
_PLAINLY_A_FORMULA = re.compile(
    rf"\\[a-z]{{2}}|\^|(?<![^\W\d])π\b|{_VARIABLE} ?(?:[+=<>]|- ?(?:\d|{_VARIABLE}))|[+=<>] ?\d*{_VARIABLE}"
)
_PERHAPS_A_FORMULA = re.compile(r"[\d\\^=<>+*/(,π]|(?<![^\W\d])[a-z]?-")


class Grader:
    def __init__(self, isolation: str = "auto", mathematics: bool = False) -> None:
        """With `mathematics`, numbers are compared as formulas too, so that `6*7` is right for 42."""
        self._isolation, self._mathematics = isolation, mathematics
        if mathematics:
            formula_comparer(isolation)  # Fails now, and not in an episode, if it cannot run.

    def accepts(
        self, answer: str, truths: Sequence[str], wrong_choices: Sequence[str], question: str
    ) -> bool:
        """Whether the answer is one of `truths`. If it fits a wrong choice too, as `5` fits both
        `5 m` and `5 km`, it must be spelled as the right one."""
        if not any(self.is_right(answer, truth, question) for truth in truths):
            return False
        if any(self.is_right(answer, wrong, question) for wrong in wrong_choices):
            return _spelling(answer) in map(_spelling, truths)
        return True

    def is_right(self, answer: str, truth: str, question: str = "") -> bool:
        """The `question` tells what may follow a number, as "people" may after "How many people?"."""
        if max(len(answer), len(truth)) > MAX_LENGTH:
            return answer.split() == truth.split()
        answer, truth = normalised(answer), normalised(truth)
        given, wanted = read_quantity(answer), read_quantity(truth)
        if given.number is not None and wanted.number is not None:
            readings = given, read_quantity(answer, scaled=False)
            return any(same_quantity(each, wanted, question) for each in readings)
        if same_text(without_text_commands(answer), without_text_commands(truth)):
            return True
        return self._is_formula(wanted, truth) and self._same_formula(answer, truth, question)

    def _is_formula(self, truth: Quantity, written: str) -> bool:
        if self._mathematics:
            return bool(_PERHAPS_A_FORMULA.search(without_text_commands(written)))
        return truth.number is None and bool(
            _PLAINLY_A_FORMULA.search(without_text_commands(written))
        )

    def _same_formula(self, answer: str, truth: str, question: str) -> bool:
        comparer = _available_comparer(self._isolation)
        if comparer is None:
            return False
        given, wanted = _items(answer), _items(truth)
        # A unit may be given once for a whole list.
        pairs = (
            zip(given, wanted, strict=True)
            if len(given) == len(wanted)
            else ((one, other) for one in given for other in wanted)
        )
        unnamed = ((one._replace(name=""), other) for one, other in pairs)
        agree = all(surroundings_agree(one, other, question) for one, other in unnamed)
        if agree and comparer.same(_values(given), _values(wanted)):
            return True
        # What was taken for a label may be part of the value, as in `2 x` and `2π`.
        has_letters = any(item.label for item in given + wanted)
        return has_letters and comparer.same(answer, truth)


@functools.cache
def _available_comparer(isolation: str) -> FormulaComparer | None:
    """The comparer of formulas, or None if it cannot run. Most datasets have few formulas or none."""
    try:
        return formula_comparer(isolation)
    except UsageError as error:
        logger.warning("A formula is right only if it is written as in the dataset. %s", error)
        return None


def _spelling(text: str) -> str:
    return "".join(without_text_commands(normalised(text)).split())


def _items(latex: str) -> list[Quantity]:
    """`3 cm, 4 m` has two items. What has brackets or thousands is left whole."""
    is_list = not re.search(r"[(\[]|\\\{|\d,\d{3}(?!\d)", latex)
    return [read_quantity(item.strip()) for item in (latex.split(",") if is_list else [latex])]


def _values(items: list[Quantity]) -> str:
    """The items without their labels."""
    return ", ".join(map(_value, items))


def _value(item: Quantity) -> str:
    value = item.value
    if item.number is not None:  # A decimal stays one, since it may have been rounded.
        value = format_number(item.number) if "." in value else str(item.number)
    return f"{item.name} = {value}" if item.name else value
