"""Reads an answer as a value with what stands around it, such as a currency, a unit or a base."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

from ragenv.tasks.notation import normalised, without_text_commands
from ragenv.tasks.units import SCALES, is_unit, labels_agree

MAX_LENGTH = 2000
"""A longer answer is compared only as text."""

_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3}(?!\d))?"
_OPERAND = rf"(?:\{{ ?-?{_DECIMAL} ?\}}|\d)"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?:(?P<whole>\d+) )?(?P<over>{_DECIMAL}) ?/ ?(?P<under>-?{_DECIMAL})"
    rf"|(?P<units>\d+)? ?\\frac ?(?P<top>{_OPERAND}) ?(?P<bottom>{_OPERAND})"
    rf"|(?P<plain>{_DECIMAL})(?: ?(?:\\times|\\cdot|[*x]) ?10\^\{{?(?P<power>[-+]?\d{{1,3}})(?!\d)\}}?)?)"
)
_NAME = re.compile(r"([^\W\d_](?:_\w)?) ?= ?(?!.*=)")
_BASE = re.compile(r"\(?([A-F]*\d[\dA-F.]*)\)?(?: ?_\{?\(?| (?:in )?base )(\d{1,4})\)?\}?")
_LABEL = re.compile(r"(?:[^\W\d_]|[ °%/]|(?<=\w)[.-](?!\d)|\^-?\d(?![\d^]))*")
_LABEL_AFTER_FORMULA = re.compile(r"(?<=[\d})π]) ?(?:\\text|[°%]|(?<= )[a-zA-Z]{2})")
_VARIABLE = re.compile(r"[a-zA-Z\u03b1-\u03c9](?:\^.*)?")
_TRIGONOMETRY = re.compile(r"sin|cos|tan|cot|sec|csc")
_CURRENCIES = {"$": "dollars?|USD", "€": "euros?|EUR", "£": "GBP", "¥": "yen|JPY"}
_RELATIVE_TOLERANCE = Fraction(1, 10**10)


class Quantity(NamedTuple):
    """`x = $18 per day` has the name x, the currency $, the value 18 and the label `per day`."""

    value: str
    number: Fraction | None = None
    """The value, if it is a plain number and not an expression such as `1 + 2`."""
    label: str = ""
    currency: str = ""
    name: str = ""
    base: int | None = None


def as_number(answer: str) -> Fraction | None:
    """The value of a number, a fraction or a mixed number, whatever its label."""
    return read_quantity(normalised(answer)).number if len(answer) <= MAX_LENGTH else None


def read_quantity(latex: str, scaled: bool = True) -> Quantity:
    """`latex` is `normalised`. Unless `scaled`, the word in `5 million` is only a label."""
    text, name, currency = without_text_commands(latex), "", ""
    if named := _NAME.match(text):
        text, name = text[named.end() :], named[1]
    if numeral := _BASE.fullmatch(text):
        return Quantity(numeral[1], _value_of(numeral[1]), name=name, base=int(numeral[2]))
    if signs := [each for each in text if unicodedata.category(each) == "Sc"]:
        text, currency = text.replace(signs[0], "", 1).strip(), signs[0]
    written = _NUMBER.match(text)
    number = _value_of(written[0]) if written else None
    rest = text[written.end() :] if written else ""
    label = _as_label(rest)
    if written is None or number is None or label is None or _is_part_of_value(rest, label):
        return _read_formula(latex)
    first, _, others = label.partition(" ")
    scale = SCALES.get(first.lower()) or SCALES.get(first.lower().removesuffix("s"))
    if scaled and scale:
        number, label = number * scale, others
    for sign, names in _CURRENCIES.items():
        if currency in ("", sign) and (word := re.match(rf"(?i)(?:{names})\b ?", label)):
            currency, label = sign, label[word.end() :]
    return Quantity(written[0], number, label, currency, name)


def surroundings_agree(answer: Quantity, truth: Quantity, question: str) -> bool:
    """Whether the bases, names, currencies and labels agree. One that only one side has may pass."""
    if answer.base and answer.base != (truth.base or 10):
        return False
    if answer.name and truth.name and answer.name != truth.name:
        return False
    if "£" in (answer.currency, truth.currency):
        answer, truth = _pounds_as_money(answer), _pounds_as_money(truth)
    if answer.currency != truth.currency:
        without = truth if answer.currency else answer
        if without.currency or without.label.partition(" ")[0] not in ("", "per"):
            return False
    if {answer.label, truth.label} == {"%", ""}:
        return bool(re.search(r"(?i)per ?cent|(?<![\d\\])(?<!\d )\\?%", question))
    return labels_agree(answer.label, truth.label, question)


def same_quantity(answer: Quantity, truth: Quantity, question: str) -> bool:
    """Whether both are plain numbers, with the same value and unit. 50% equals 0.5."""
    if answer.number is None or truth.number is None:
        return False
    if _same_number(answer.number, truth.number):
        return surroundings_agree(answer, truth, question)
    if {answer.label, truth.label} == {"%", ""} and not answer.currency + truth.currency:
        percentage, share = (answer, truth) if answer.label else (truth, answer)
        assert percentage.number is not None and share.number is not None
        return _same_number(percentage.number / 100, share.number)
    return False


def _same_number(one: Fraction, other: Fraction) -> bool:
    """Whole numbers must be equal. Others may differ by what floating point leaves behind.

    A fraction whose decimals never end, such as 1/3, may also be rounded to six places or more.
    """
    if one.denominator == other.denominator == 1:
        return one == other
    size = max(abs(one), abs(other))
    tolerance = min(_RELATIVE_TOLERANCE * size, Fraction(1, 1000))
    if _decimals_end(one) != _decimals_end(other) and 1 not in (one.denominator, other.denominator):
        tolerance = max(tolerance, min(size / 10**5, Fraction(5, 10**7)))
    return abs(one - other) <= tolerance


def _decimals_end(number: Fraction) -> bool:
    return not pow(10, number.denominator.bit_length(), number.denominator)


def _value_of(text: str) -> Fraction | None:
    if (parts := _NUMBER.fullmatch(text)) is None:
        return None
    over = parts["plain"] or parts["over"] or parts["top"]
    under = parts["under"] or parts["bottom"] or "1"
    over, under = (Fraction(part.strip("{} ").replace(",", "")) for part in (over, under))
    if not under:
        return None
    value: Fraction = int(parts["whole"] or parts["units"] or 0) + over / under
    value *= Fraction(10) ** int(parts["power"] or 0)
    return -value if parts["sign"] == "-" else value


def _as_label(text: str) -> str | None:
    r"""`" km/h"` -> `"km per h"`. None if the text is more than words and units."""
    text = re.sub(r"\^\{(-?\d)\}", r"^\1", text).replace(r"\cdot", " ")
    if not _LABEL.fullmatch(text):
        return None
    if text in ("st", "nd", "rd", "th"):
        return ""
    text = re.sub(
        r"(?i)(?:°|degrees?) ?([CF])(?:elsius|ahrenheit)?\b", lambda it: f"°{it[1].upper()}", text
    )
    text = re.sub(r"(?i)\bper ?cent\b", "%", text).replace("μ ", "μ")
    return " ".join(text.replace(".", "").replace("/", " per ").replace("°", " °").split()).replace(
        " ^", "^"
    )


def _is_part_of_value(rest: str, label: str) -> bool:
    """Whether what follows a number is mathematics, as in `2^3`, `5M`, `2xy`, `2 π` and `1/x`."""
    touches = bool(re.match("[a-zA-Z]", rest))
    if label.startswith("^") or (touches and _VARIABLE.fullmatch(label)):
        return True
    has_variable = any(map(_VARIABLE.fullmatch, label.split()))
    return bool(label) and (touches or has_variable) and not is_unit(label)


def _read_formula(latex: str) -> Quantity:
    """A formula, and the unit after it if it has one. The degrees in `sin 30°` are part of the value."""
    for start in _LABEL_AFTER_FORMULA.finditer(latex):
        value, rest = latex[: start.start()].strip(), latex[start.start() :].strip()
        label = _as_label(without_text_commands(rest))
        if not label or (rest == "°" and _TRIGONOMETRY.search(value)):
            continue
        if rest.startswith(r"\text") or label == "%" or is_unit(label):
            return Quantity(value, label=label)
    return Quantity(latex)


def _pounds_as_money(quantity: Quantity) -> Quantity:
    label, count = re.subn(r"(?i)^pounds?\b ?", "", quantity.label)
    return quantity._replace(currency=quantity.currency or "£", label=label) if count else quantity
