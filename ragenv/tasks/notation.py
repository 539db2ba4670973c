"""Rewrites the ways in which people and models type mathematics as LaTeX, which the graders read."""

import re
import unicodedata

_SYMBOLS = {
    "DEGREE SIGN": r"^\circ", "MASCULINE ORDINAL INDICATOR": r"^\circ", "RING OPERATOR": r"\circ",
    "MINUS SIGN": "-", "EN DASH": "-", "HYPHEN": "-", "NON-BREAKING HYPHEN": "-",
    "MULTIPLICATION SIGN": r"\times", "MIDDLE DOT": r"\cdot", "DOT OPERATOR": r"\cdot",
    "BULLET OPERATOR": r"\cdot", "ASTERISK OPERATOR": "*", "DIVISION SIGN": r"\div",
    "DIVISION SLASH": "/", "FRACTION SLASH": "/", "PLUS-MINUS SIGN": r"\pm",
    "LESS-THAN OR EQUAL TO": r"\le", "GREATER-THAN OR EQUAL TO": r"\ge", "NOT EQUAL TO": r"\ne",
    "LESS-THAN OR SLANTED EQUAL TO": r"\le", "GREATER-THAN OR SLANTED EQUAL TO": r"\ge",
    "ALMOST EQUAL TO": r"\approx", "INFINITY": r"\infty", "UNION": r"\cup", "INTERSECTION": r"\cap",
    "ELEMENT OF": r"\in", "EMPTY SET": r"\emptyset", "DOUBLE-STRUCK CAPITAL R": r"\mathbb{R}",
    "LEFT FLOOR": r"\lfloor", "RIGHT FLOOR": r"\rfloor", "LEFT CEILING": r"\lceil",
    "RIGHT CEILING": r"\rceil", "GREEK SMALL LETTER PI": r"\pi",
}  # fmt: skip
_TO_LATEX = {
    ord(unicodedata.lookup(name)): f"{latex} " if latex[-1].isalpha() else latex
    for name, latex in _SYMBOLS.items()
}
_SUPERSCRIPTS = re.compile("[\u00b2\u00b3\u00b9\u2070-\u207f]+")
_SUBSCRIPTS = re.compile("[\u2080-\u209c]+")
_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_ROOTS = {"\u221a": r"\sqrt", "\u221b": r"\sqrt[3]", "\u221c": r"\sqrt[4]"}
_MAX_ROOTS = 50
_SIMPLE_OPERAND = re.compile(r"\s*(\d+(?:\.\d+)?|\\[a-z]+(?![a-z{])|[a-zA-Z])")
_SPACING = re.compile(r"(?<!\\)\\(?:[,;: ]|q?quad\b)|~")
_TIGHT_COMMA = re.compile(r"\{,\}|,\\! *|,\\,(?=\d{3}\b)")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?: \d{3})+(?![\d/])")


def to_latex(text: str) -> str:
    r"""`"2√3 + x²"` -> `"2\sqrt{3} + x^{2}"`. Text that is LaTeX already keeps its meaning."""
    text = _SUPERSCRIPTS.sub(lambda raised: f"^{{{_plain(raised[0])}}}", text)
    text = _SUBSCRIPTS.sub(lambda lowered: f"_{{{_plain(lowered[0])}}}", text)
    text = _FRACTION.sub(_fraction, text)
    # Once before and once after, since NFKC both destroys some symbols and produces others.
    text = _plain(text.translate(_TO_LATEX)).translate(_TO_LATEX)
    for _ in range(_MAX_ROOTS):
        if (start := max(map(text.rfind, _ROOTS))) < 0:
            break
        text = text[:start] + _ROOTS[text[start]] + _with_braces(text[start + 1 :])
    text = _TIGHT_COMMA.sub(",", text)
    text = _SPACING.sub(" ", text.replace(r"\!", ""))
    return _THOUSANDS.sub(lambda number: number[0].replace(" ", ""), " ".join(text.split()))


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _fraction(character: re.Match[str]) -> str:
    over, under = _plain(character[0]).split("\u2044")
    return rf"\frac{{{over}}}{{{under}}}"


def _with_braces(text: str) -> str:
    """Puts braces around what a root sign applies to: `"(x+1)/2"` -> `"{x+1}/2"`."""
    if operand := _SIMPLE_OPERAND.match(text):
        return f"{{{operand[1]}}}{text[operand.end() :]}"
    depth = 0
    for index, character in enumerate(text if text.startswith("(") else ""):
        depth += {"(": 1, ")": -1}.get(character, 0)
        if not depth:
            return f"{{{text[1:index]}}}{text[index + 1 :]}"
    return text
