"""Finds the final answer in a reply, and compares answers by value."""

import re
from collections.abc import Iterator
from fractions import Fraction

from ragenv.tasks.notation import to_latex
from ragenv.tasks.units import split_labels

MAX_LENGTH = 5000

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_HASHES = re.compile(r"####[ \t]*([^\n#][^\n]*)")
_WRAPPER = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
# A reply that quotes the instructions, or speaks of the box, gives no answer by that.
_PLACEHOLDER = re.compile(
    r"(?:[\s.?_{}]|\\[lc]?dots|\\square|\\phantom\{[^{}]*\}|<?(?:your )?(?:final )?answer>?)*"
)
_DECORATION = re.compile(r"\\left|\\right|\\?[$%]|\*")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_POWER_OF_TEN = re.compile(r"\s*(?:\\times|\\cdot)\s*10\^(?:\{([-+]?\d+)\}|(\d+))")
_DECIMAL = r"(?:\d{1,2000}(?:\.\d{0,2000})?|\.\d{1,2000})(?:[eE][-+]?\d{1,3})?"
_NUMBER = re.compile(
    rf"(?:[a-zA-Z]\s*=)?\s*(?P<sign>[-+]?)\s*"
    rf"(?:(?:(?P<whole>\d{{1,2000}})\s+)?(?P<over>-?{_DECIMAL})\s*/\s*(?P<under>-?{_DECIMAL})"
    rf"|(?P<plain>{_DECIMAL}))\s*\.?"
)
_FRACTION = re.compile(r"\\[dt]?frac\s*(?:\{\s*([-\d.]+)\s*\}|(\d))\s*(?:\{\s*([-\d.]+)\s*\}|(\d))")
_RELATIVE_TOLERANCE = Fraction(1, 10**10)


def final_answer(reply: str) -> str | None:
    """What the last filled `\\boxed{}` or the last `####` line holds, whichever comes later."""
    box = next(_filled_boxes(reply), None)
    hashes = list(_HASHES.finditer(reply))
    # `####` also starts a Markdown heading, so a line with no number is only the last resort.
    numeric = [line for line in hashes if as_number(_line_text(line)) is not None]
    if numeric or box:
        hashes = numeric
    if hashes and (not box or hashes[-1].start() > box[0]):
        return _line_text(hashes[-1]) or None
    return box[1] if box else None


def tagged_answer(reply: str) -> str:
    """What the last pair of `<answer>` tags holds, or else the whole reply."""
    _, opened, answer = reply.rpartition("</answer>")[0].rpartition("<answer>")
    return answer if opened else reply


def _line_text(line: re.Match[str]) -> str:
    return line[1].strip().removesuffix("</answer>").strip()


def _filled_boxes(reply: str) -> Iterator[tuple[int, str | None]]:
    """Each box's offset and content, from the last one back. One that is not closed holds None."""
    for box in reversed(list(_BOX.finditer(reply))):
        content = _until_closed(reply[box.end() :])
        if content is None or not _PLACEHOLDER.fullmatch(plain_text(content[:MAX_LENGTH])):
            yield box.start(), content


def _until_closed(text: str) -> str | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[: brace.start()].strip()
    return None


def as_number(answer: str) -> Fraction | None:
    """The value of a number, a fraction or a mixed number, whatever its unit. A sum is no number."""
    if len(answer) > MAX_LENGTH:
        return None
    return number_in_latex(split_labels(_unwrapped(answer))[0])


def number_in_latex(latex: str) -> Fraction | None:
    """`latex` has no unit."""
    if re.search(r"\d\s*\*+\s*[-\d.]", latex):
        return None  # A product, not emphasis.
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), _DECORATION.sub("", latex))
    text = _FRACTION.sub(lambda frac: f" {frac[1] or frac[2]}/{frac[3] or frac[4]}", text)
    if "/" not in text:
        text = _POWER_OF_TEN.sub(lambda power: f"e{power[1] or power[2]}", text)
    parts = _NUMBER.fullmatch(" ".join(text.split()))
    if parts is None:
        return None
    if parts["plain"]:
        value = Fraction(parts["plain"])
    elif Fraction(parts["under"]):
        value = int(parts["whole"] or 0) + Fraction(parts["over"]) / Fraction(parts["under"])
    else:
        return None
    return -value if parts["sign"] == "-" else value


def same_number(one: Fraction, other: Fraction) -> bool:
    """Whole numbers must be equal. Others may differ by what floating point leaves behind."""
    if one.denominator == other.denominator == 1:
        return one == other
    tolerance = min(_RELATIVE_TOLERANCE * max(abs(one), abs(other)), Fraction(1, 1000))
    return abs(one - other) <= tolerance


def same_answer(answer: str, truth: str) -> bool:
    """Numbers by value, and anything else as text, whatever its case and spacing."""
    if plain_text(answer) == plain_text(truth):
        return True
    one, other = as_number(answer), as_number(truth)
    if one is None or other is None or not same_number(one, other):
        return False
    return split_labels(_unwrapped(answer))[1].agree_with(split_labels(_unwrapped(truth))[1])


def plain_text(answer: str) -> str:
    text = _WRAPPER.sub(r"\1", to_latex(answer[: 2 * MAX_LENGTH]) + answer[2 * MAX_LENGTH :])
    return re.sub(
        r"\s*([,;])\s*", r"\1", " ".join(text.strip(" $").rstrip(" $.").split())
    ).casefold()


def _unwrapped(answer: str) -> str:
    r"""As LaTeX without emphasis. A number's own wrapper goes too, as in `\textbf{42 apples}`."""
    latex = re.sub(r"(?<!\d)\*+|\*+(?![\s\d.*-])|\*+\s*$", "", to_latex(answer))
    return _WRAPPER.sub(lambda it: f" {it[1]}" if re.search(r"(?<!\^)\d", it[1]) else it[0], latex)
