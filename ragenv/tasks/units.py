"""Takes the units and the numeral bases off an answer, so that they are compared apart from its value.

A unit may be left out, but not changed. Nothing is converted: 1 km is not taken for 1000 m.
"""

import re
from typing import NamedTuple

# Each unit, followed by its other spellings. A plural in -s or -es needs no entry.
_SPELLINGS = """
mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, inch,
foot ft feet, yard yd, mile mi, mg milligram, g gram, kg kilogram kilo, ounce oz, pound lb, ton tonne,
ml milliliter millilitre, l liter litre, gallon gal, ms millisecond, s sec second, minute min,
h hr hour, day, week, month, year yr, am, pm, degree deg, radian rad, celsius, fahrenheit, kelvin,
percent, dollar usd, cent, euro eur, yen, square sq, cubic, newton n, joule j, volt v, watt w
"""
_UNITS = {
    spelling + plural: entry.split()[0]
    for plural in ("es", "s", "")
    for entry in _SPELLINGS.split(",")
    for spelling in entry.split()
    if len(spelling) > 1 or not plural
}
_MONEY = {"dollar", "cent", "euro", "pound", "yen"}
_IN_FULL = {
    r"\^\{?2\}?": " square ", r"\^\{?3\}?": " cubic ", "/": " per ", r"\bmph\b": "mile per h",
    r"\bkm?ph\b": "km per h", r"\bin\b(?=\W*(?:per|square|cubic|$))": "inch", r"\bpeople\b": "person",
}  # fmt: skip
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
    rf"(?i)(?<=\d)\s*(?P<wrapper>\\(?:text|mathrm|mbox)\{{\s*)?(?P<word>{'|'.join(_MULTIPLIERS)})\b"
)
# These change the value before them, or take it back, so they are no units.
_NOT_UNITS = re.compile(
    r"\b(?:or|and|not|is (?:wrong|incorrect)|pi|squared|cubed|dozens?|hundreds?|thousands?|half"
    r"|[a-z]+illions?|halves|(?:third|quarter|(?:four|fif|six|seven|eigh|nin|ten|hundred)th)s?"
    r"|factorial|theta|alpha|beta|sin|cos|tan|log|exp|sqrt)\b|^[ie]$"
)
_POWER = r"(?:\^\{?\d\}?)?"
_END_OF_ITEM = r"\s*(?=[,;)]|\.?$)"
_WRAPPED_UNIT = (
    rf"(?:(?<=[\d}})%])|(?<=\\pi))"
    rf"(?:\s*\\(?:text|textrm|mathrm|mbox)\s*\{{(?:[^{{}}\d\\^]|\^\{{\d\}}|\^\d)+\}}{_POWER}/?)+"
)
# Letters with no wrapper may be variables. They can be a unit only after an item that is one number.
_NUMBER = r"[-\d.,:/ ]*\d(?:e-?\d+|\s*\\times 10\^\{?-?\d+\}?|\\?%)?|-?\\[dt]?frac\{\d+\}\{\d+\}"
_LETTERS = r" ?[a-zA-Z](?:[a-zA-Z./ ]|\^\{?\d\}?)*"
_BARE_UNIT = rf"(?:^|(?<=[;(=])|(?<=, ))(?P<number>{_NUMBER})\s*?(?P<bare>{_LETTERS})"
_UNIT = re.compile(rf"(?:{_WRAPPED_UNIT}|{_BARE_UNIT}){_END_OF_ITEM}")
_BASE_NAMES = "two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_BASE_NUMBER = rf"(\d{{1,4}}|{'|'.join(_BASE_NAMES)})"
_BASE = re.compile(
    r"(?<![\w\\.])\(?([A-F]*\d[\dA-F.]*)\)?\s*"
    rf"(?:_\s*\{{\s*(?:\\text\{{\s*|\()?{_BASE_NUMBER}(?:\s*[)}}])?\s*\}}|_(\d{{1,4}})"
    rf"|(?:\\text\{{)?\s*(?:in )?base {_BASE_NUMBER}\}}?)"
)


class Unit(NamedTuple):
    """`km/h to the north` has the measure km, per h, and the words to, the and north."""

    measure: frozenset[str]
    per: frozenset[str]
    words: frozenset[str]

    def agrees_with(self, other: "Unit") -> bool:
        if self.per != other.per:  # $18 may stand for $18 per day, but 5 km is not 5 km/h.
            is_a_count = self.measure | other.measure <= _MONEY
            if (self.per and other.per) or not is_a_count:
                return not any(self) or not any(other)
        if self.words and other.words and not self.words & other.words:  # Red apples are apples.
            return False
        if self.measure and other.measure:
            return self.measure == other.measure
        # One side has no measure, so it must not name something else in its place.
        without, other_side = (other, self) if self.measure else (self, other)
        return not (other_side.measure and without.words and not other_side.words)


class Labels(NamedTuple):
    units: tuple[Unit, ...]
    """One for each item that has any, as `3 cm, 4 m` has two."""
    bases: frozenset[int]

    def agree_with(self, truth: "Labels") -> bool:
        if self.bases and self.bases != (truth.bases or {10}):
            return False
        if len(self.units) == len(truth.units):
            return all(map(Unit.agrees_with, self.units, truth.units))
        return all(unit.agrees_with(true) for unit in self.units for true in truth.units)


def split_labels(latex: str, has_variables: bool = False) -> tuple[str, Labels]:
    r"""`"5\text{ cm}^2"` gives `"5"` and the unit square cm. `"11_2"` gives `"11"` and base 2.

    Where an answer `has_variables`, such as `5m` or `4 abc`, fewer letters are taken for a unit.
    """
    signs = ["percent"] if "%" in latex else []  # It stays in the text, as part of the value.
    units: list[Unit] = []
    bases: set[int] = set()

    def without_base(numeral: re.Match[str]) -> str:
        base = numeral[2] or numeral[3] or numeral[4]
        bases.add(int(base) if base.isdigit() else 2 + _BASE_NAMES.index(base))
        return numeral[1]

    def without_unit(match: re.Match[str]) -> str:
        words = _words_in(match["bare"] or match[0])
        if not words or _NOT_UNITS.search(" ".join(words)):
            return match[0]
        if match["bare"] and not _is_bare_unit(match["bare"], match["number"], has_variables):
            return match[0]
        units.append(_unit([*signs, *words]))
        return match["number"] or ""

    latex = re.sub(r"\\text\{\s*(\\?%)\s*\}", r"\1", latex)
    for sign, unit in _SIGNS.items():
        latex, count = re.subn(sign, "", latex)
        if count:
            signs.append(unit)
    latex = _MULTIPLIED.sub(_as_power_of_ten, _BASE.sub(without_base, latex))
    latex = _UNIT.sub(without_unit, re.sub(r"\\text\{\s*\}", "", latex).strip(" $"))
    if signs and not units:
        units.append(_unit(signs))
    return latex.strip(), Labels(tuple(units), frozenset(bases))


def _as_power_of_ten(match: re.Match[str]) -> str:
    r"""`" million"` -> `" \times 10^{6}"`. A `\text{` that held the word is opened again."""
    return rf" \times 10^{{{_MULTIPLIERS[match['word'].lower()]}}}{match['wrapper'] or ''}"


def _words_in(text: str) -> list[str]:
    spelled = re.sub(r"\\[a-z]+", " ", text).replace(".", "").lower()
    for short, in_full in _IN_FULL.items():
        spelled = re.sub(short, in_full, spelled)
    return re.findall(r"[^\W\d_]+", spelled)


def _is_bare_unit(text: str, number: str, has_variables: bool) -> bool:
    first = _words_in(text)[0]
    is_known, is_apart = first in _UNITS, text.startswith(" ")
    if not has_variables:
        return is_known or first in ("st", "nd", "rd", "th") or (is_apart and len(first) > 2)
    if len(first) == 1:  # 5 m is five metres, and 5m and 5 s^2 may be products.
        return is_known and is_apart and "^" not in text and "frac" not in number
    return (is_known and (is_apart or "frac" not in number)) or (is_apart and len(first) > 3)


def _unit(words: list[str]) -> Unit:
    split = words.index("per") if "per" in words else len(words)
    measure = {_UNITS[word] for word in words[:split] if word in _UNITS}
    others = {_singular(word) for word in words[:split] if word not in _UNITS}
    per = {_UNITS.get(word) or _singular(word) for word in words[split + 1 :]}
    if measure & {"celsius", "fahrenheit"}:
        measure.discard("degree")
    return Unit(frozenset(measure), frozenset(per), frozenset(others))


def _singular(word: str) -> str:
    """A stem that a noun shares with its plural: box and boxes, apple and apples, pony and ponies."""
    return re.sub(r"(?:ies|es|e|s|y)$", "", word) or word
