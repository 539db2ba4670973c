"""Takes the units and the numeral bases off an answer, so that they are compared apart from its value.

A unit may be left out, but not changed. Nothing is converted: 1 km is not taken for 1000 m.
"""

import re
from typing import NamedTuple

# Each unit, followed by its other spellings. A plural in -s or -es needs no entry.
_SPELLINGS = """
mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre,
inch in, foot ft feet, yard yd, mile mi, mg milligram, g gram, kg kilogram kilo, ounce oz,
pound lb, ton tonne, ml milliliter millilitre, l liter litre, gallon gal, ms millisecond,
s sec second, minute min, h hr hour, day, week, month, year yr, am, pm, mph, degree deg, radian rad,
celsius, fahrenheit, kelvin, percent, dollar usd, cent, euro eur, yen, square sq, cubic, per
"""
_UNITS = {
    spelling + plural: entry.split()[0]
    for plural in ("es", "s", "")
    for entry in _SPELLINGS.split(",")
    for spelling in entry.split()
    if len(spelling) > 1 or not plural
}
_SIGNS = {
    r"\^\s*\{?\s*\\circ\s*\}?\s*(?:C\b|\\(?:text|mathrm)\{ ?C\})": "celsius",
    r"\^\s*\{?\s*\\circ\s*\}?\s*(?:F\b|\\(?:text|mathrm)\{ ?F\})": "fahrenheit",
    r"\^\s*(?:\{\s*\\circ\s*\}|\\circ)|\\degree": "degree",
    r"\\\$|^\$(?=[^$]*$)": "dollar",
    "€": "euro",
    "£": "pound",
    "¥": "yen",
}
_MULTIPLIERS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_MULTIPLIED = re.compile(
    rf"(?i)(?<=\d)\s*(?:\\(?:text|mathrm|mbox)\{{\s*)(?P<word>{'|'.join(_MULTIPLIERS)})\b"
    rf"|(?<=\d)\s*(?P<bare>{'|'.join(_MULTIPLIERS)})\b"
)
# These change the value before them, or hedge it, so they are no units.
_NOT_UNITS = re.compile(
    r"or|and|not|no|wrong|pi|squared|cubed|dozens?|hundreds?|thousands?|[a-z]+illions?|half|halves"
    r"|(?:third|quarter|(?:four|fif|six|seven|eigh|nin|ten|hundred)th)s?|factorial|theta|alpha|beta"
)
_POWER = r"(?:\^\{?[23]\}?)?"
_WORDS = rf"[a-zA-Z]{_POWER}(?:[a-zA-Z./ ]{_POWER})*"
_UNIT = re.compile(
    rf"(?:(?<=[\d}})%])|(?<=\\pi))(?P<unit>(?:\s*\\(?:text|textrm|mathrm|mbox)\s*\{{\s*{_WORDS}\}}{_POWER}/?)+"
    rf"|(?<=[\d%}}])\s*{_WORDS})\s*(?=[,;)]|\.?$)"
)
_BASE = re.compile(
    r"(?<![\w\\.])\(?(?P<digits>\d[\dA-F.]*)\)?\s*"
    r"(?:_\s*\{\s*(?P<braced>\d+)\s*\}|_(?P<bare>\d+)|(?:\\text\{)?\s*(?:in )?base (?P<named>\d+)\}?)"
)


class Labels(NamedTuple):
    units: frozenset[str]
    """Known units by their usual names, and other words in the singular."""
    bases: frozenset[int]

    def agree_with(self, truth: "Labels") -> bool:
        if self.bases and self.bases != (truth.bases or {10}):
            return False
        if not self.units or not truth.units:
            return True
        known = set(_UNITS.values())
        if self.units & known and truth.units & known:
            return self.units & known == truth.units & known
        return bool(self.units & truth.units)  # "red apples" are apples.


def split_labels(latex: str) -> tuple[str, Labels]:
    r"""`"5\text{ cm}^2"` gives `"5"` and the units square and cm. `"11_2"` gives `"11"` and base 2."""
    units: set[str] = set()
    bases: set[int] = set()

    def without_base(numeral: re.Match[str]) -> str:
        bases.add(int(numeral["braced"] or numeral["bare"] or numeral["named"]))
        return numeral["digits"]

    def without_unit(match: re.Match[str]) -> str:
        found = _units_in(match["unit"])
        units.update(found)
        return "" if found else match[0]

    for sign, unit in _SIGNS.items():
        latex, count = re.subn(sign, "", latex)
        if count:
            units.add(unit)
    if "%" in latex:  # It stays in the text, as it is part of the value too.
        units.add("percent")
    latex = _MULTIPLIED.sub(_as_power_of_ten, _BASE.sub(without_base, latex))
    latex = _UNIT.sub(without_unit, re.sub(r"\\text\{\s*\}", "", latex).strip(" $"))
    return latex.strip(), Labels(frozenset(units), frozenset(bases))


def _as_power_of_ten(match: re.Match[str]) -> str:
    r"""`" million"` -> `"\times 10^{6}"`. A `\text{` that held the word is opened again."""
    exponent = _MULTIPLIERS[(match["word"] or match["bare"]).lower()]
    return rf"\times 10^{{{exponent}}}" + (r"\text{" if match["word"] else " \\text{}")


def _units_in(text: str) -> set[str]:
    """The units that `text` names. None, if it may be variables or changes the value."""
    is_wrapped = "\\" in text
    spelled = re.sub(r"\\[a-z]+", " ", text).replace(".", "").replace("/", " per ")
    spelled = re.sub(r"\^\{?3", " cubic ", re.sub(r"\^\{?2", " square ", spelled))
    words = re.findall(r"[a-z]+", spelled.lower())
    if any(map(_NOT_UNITS.fullmatch, words)):
        return set()
    if not is_wrapped and re.match(r"[a-zA-Z](?![a-zA-Z])", text):
        return set()  # 5m is five times m, and 5 m is five metres.
    first = words[0]
    if first not in _UNITS and len(first) < (2 if is_wrapped else 3):
        return set()
    if first not in _UNITS and not is_wrapped and not text.startswith(" "):
        return set()
    return {_UNITS.get(word) or word.removesuffix("s") for word in words}
