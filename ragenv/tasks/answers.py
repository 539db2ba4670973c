"""Finds the final answer in a reply, and compares answers by value."""

import re
from fractions import Fraction

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_HASHES = re.compile(r"####[ \t]*([^\n#][^\n]*)")
_WRAPPER = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_DRESSING = re.compile(r"\\[!,;:]|\\left|\\right|\\?[$%]|[€£*]|</answer>|\^\{?\\circ\}?")
_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?![\d,])")
_DECIMAL = r"(?:\d{1,2000}(?:\.\d{0,2000})?|\.\d{1,2000})(?:[eE][-+]?\d{1,3})?"
_NUMBER = re.compile(
    rf"(?:[a-zA-Z]\s*=)?\s*(?P<sign>[-+]?)\s*"
    rf"(?:(?:(?P<whole>\d{{1,2000}})\s+)?(?P<over>-?{_DECIMAL})\s*/\s*(?P<under>-?{_DECIMAL})"
    rf"|(?P<plain>{_DECIMAL}))(?P<unit>(?:\s+[a-zA-Z]{{2,}})*)\s*\.?"
)
_FRACTION = re.compile(r"\\[dt]?frac\s*(?:\{\s*([-\d.]+)\s*\}|(\d))\s*(?:\{\s*([-\d.]+)\s*\}|(\d))")
SCALES = re.compile(
    r"\b(?:or|and|pi|squared|cubed|dozen|hundred|thousand|[a-z]+illion|half|halve|third|quarter"
    r"|(?:four|fif|six|seven|eigh|nin|ten|hundred)th)s?\b",
    re.IGNORECASE,
)
"""Words after a number that change its value, and so are no unit."""
_RESIDUE = Fraction(1, 10**10)
_MAX_LENGTH = 5000


def final_answer(reply: str) -> str | None:
    """What the last `\\boxed{}` or the last `####` line holds, whichever comes later."""
    boxes, hashes = list(_BOX.finditer(reply)), list(_HASHES.finditer(reply))
    hashes = [found for found in hashes if _split(found[1], True)] or hashes * (not boxes)
    if hashes and (not boxes or hashes[-1].start() > boxes[-1].start()):
        return hashes[-1][1].removesuffix("</answer>").strip() or None
    if not boxes:
        return None
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", reply[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return reply[start : start + brace.start()].strip() or None
    return None


def as_number(answer: str, *, units: bool = True) -> Fraction | None:
    """The value of a number, a fraction or a mixed number. A sum is not a number."""
    found = _split(answer, units)
    return found[0] if found else None


def _split(answer: str, units: bool) -> tuple[Fraction, str] | None:
    """The value and the unit."""
    if len(answer) > _MAX_LENGTH:
        return None
    text = _WRAPPER.sub(r" \1", answer.replace("{,}", ",").replace("\u2212", "-"))
    text = text.replace("~", " ").replace("\\ ", " ")
    if re.search(r"\d\s*\*+\s*[-\d.]", text):
        return None  # A product, not emphasis.
    text = _THOUSANDS.sub(lambda found: found[0].replace(",", ""), _DRESSING.sub("", text))
    text = _FRACTION.sub(lambda f: f" {f[1] or f[2]}/{f[3] or f[4]}", text)
    found = _NUMBER.fullmatch(" ".join(text.split()))
    if found is None or (found["unit"] and (not units or SCALES.search(found["unit"]))):
        return None
    if found["plain"]:
        value = Fraction(found["plain"])
    elif Fraction(found["under"]):
        value = int(found["whole"] or 0) + Fraction(found["over"]) / Fraction(found["under"])
    else:
        return None
    return -value if found["sign"] == "-" else value, found["unit"].strip().lower().rstrip("s")


def same_number(one: Fraction, other: Fraction) -> bool:
    """Whole numbers must be equal. Others may differ by what floating point leaves behind."""
    if one.denominator == other.denominator == 1:
        return one == other
    return abs(one - other) <= min(_RESIDUE * max(abs(one), abs(other)), Fraction(1, 1000))


def same_answer(answer: str, truth: str) -> bool:
    """Numbers by value, and anything else as text, whatever its case and spacing."""
    one, other = _split(answer, True), _split(truth, True)
    if one and other:
        return same_number(one[0], other[0]) and (one[1] == other[1] or "" in (one[1], other[1]))
    return plain_text(answer) == plain_text(truth)


def plain_text(answer: str) -> str:
    return " ".join(_WRAPPER.sub(r"\1", answer).strip(" $.").split()).casefold()
