"""Finds the final answer in a reply, and compares answers by value."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_HASHES = re.compile(r"####[ \t]*([^\n#][^\n]*)")
_WRAPPER = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_DECORATION = re.compile(r"\\[!,;:]|\\left|\\right|\\?[$%]|[€£*]|</answer>|\^\{?\\circ\}?")
_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?![\d,])")
_DECIMAL = r"(?:\d{1,2000}(?:\.\d{0,2000})?|\.\d{1,2000})(?:[eE][-+]?\d{1,3})?"
_NUMBER = re.compile(
    rf"(?:[a-zA-Z]\s*=)?\s*(?P<sign>[-+]?)\s*"
    rf"(?:(?:(?P<whole>\d{{1,2000}})\s+)?(?P<over>-?{_DECIMAL})\s*/\s*(?P<under>-?{_DECIMAL})"
    rf"|(?P<plain>{_DECIMAL}))(?P<unit>(?:\s+[a-zA-Z]{{2,}})*)\s*\.?"
)
_FRACTION = re.compile(r"\\[dt]?frac\s*(?:\{\s*([-\d.]+)\s*\}|(\d))\s*(?:\{\s*([-\d.]+)\s*\}|(\d))")
SCALE_WORDS = re.compile(
    r"\b(?:or|and|pi|squared|cubed|dozen|hundred|thousand|[a-z]+illion|half|halve|third|quarter"
    r"|(?:four|fif|six|seven|eigh|nin|ten|hundred)th)s?\b",
    re.IGNORECASE,
)
"""Words that change the value of the number before them, and so are not units."""
_RELATIVE_TOLERANCE = Fraction(1, 10**10)
_MAX_LENGTH = 5000


def final_answer(reply: str) -> str | None:
    """What the last `\\boxed{}` or the last `####` line holds, whichever comes later."""
    boxes = list(_BOX.finditer(reply))
    hashes = list(_HASHES.finditer(reply))
    # `####` also starts a Markdown heading, so a line with no number is only the last resort.
    numeric = [line for line in hashes if as_number(line[1]) is not None]
    if numeric or boxes:
        hashes = numeric
    if hashes and (not boxes or hashes[-1].start() > boxes[-1].start()):
        return hashes[-1][1].removesuffix("</answer>").strip() or None
    if not boxes:
        return None
    start = boxes[-1].end()
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", reply[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return reply[start : start + brace.start()].strip() or None
    return None


def as_number(answer: str, *, units: bool = True) -> Fraction | None:
    """The value of a number, a fraction or a mixed number. A sum is not a number."""
    quantity = _quantity(answer, units=units)
    return quantity.value if quantity else None


class _Quantity(NamedTuple):
    value: Fraction
    unit: str


def _quantity(answer: str, *, units: bool = True) -> _Quantity | None:
    """`"1,200 Apples"` -> `(1200, "apple")`."""
    if len(answer) > _MAX_LENGTH:
        return None
    text = _WRAPPER.sub(r" \1", answer.replace("{,}", ",").replace("\u2212", "-"))
    text = text.replace("~", " ").replace("\\ ", " ")
    if re.search(r"\d\s*\*+\s*[-\d.]", text):
        return None  # A product, not emphasis.
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), _DECORATION.sub("", text))
    text = _FRACTION.sub(lambda frac: f" {frac[1] or frac[2]}/{frac[3] or frac[4]}", text)
    parts = _NUMBER.fullmatch(" ".join(text.split()))
    if parts is None or SCALE_WORDS.search(parts["unit"]) or (parts["unit"] and not units):
        return None
    if parts["plain"]:
        value = Fraction(parts["plain"])
    elif Fraction(parts["under"]):
        value = int(parts["whole"] or 0) + Fraction(parts["over"]) / Fraction(parts["under"])
    else:
        return None
    unit = parts["unit"].strip().lower().rstrip("s")
    return _Quantity(-value if parts["sign"] == "-" else value, unit)


def same_number(one: Fraction, other: Fraction) -> bool:
    """Whole numbers must be equal. Others may differ by what floating point leaves behind."""
    if one.denominator == other.denominator == 1:
        return one == other
    tolerance = min(_RELATIVE_TOLERANCE * max(abs(one), abs(other)), Fraction(1, 1000))
    return abs(one - other) <= tolerance


def same_answer(answer: str, truth: str) -> bool:
    """Numbers by value, and anything else as text, whatever its case and spacing."""
    one, other = _quantity(answer), _quantity(truth)
    if one and other:
        units_agree = not one.unit or not other.unit or one.unit == other.unit
        return units_agree and same_number(one.value, other.value)
    return plain_text(answer) == plain_text(truth)


def plain_text(answer: str) -> str:
    text = unicodedata.normalize("NFC", answer)  # macOS may store an accent apart from its letter.
    return " ".join(_WRAPPER.sub(r"\1", text).strip(" $.").split()).casefold()
