"""Compares what follows the numbers of two answers: a unit, or the name of what was counted.

A unit may be left out, but not changed. Nothing is converted: 1 km is not taken for 1000 m. Other words
may be left out only if they are known to leave the number as it is, which `or more` and `BC` are not.
"""

import functools
import math
import re
import unicodedata
from fractions import Fraction
from typing import Any

from ragenv.tasks.wording import same_text

SCALES: dict[str, int | Fraction] = {
    "dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7,
    "billion": 10**9, "trillion": 10**12, "halves": Fraction(1, 2), "thirds": Fraction(1, 3),
}  # fmt: skip
"""The words that multiply the number before them."""

_NUMBER_WORD = re.compile(rf"(?:{'|'.join(SCALES)}|\w+illion)s?|\w+ths")
_MAX_LENGTH = 80
_FACTOR = r"(?:[^\W\d]|°)+(?:\^-?[1-9])?"
_PRODUCT = re.compile(rf"{_FACTOR}(?: {_FACTOR}){{0,7}}")
# With any other prefix, a product of variables would pass for a unit, as `ab` does for an attobarn.
_PREFIXES = ("", "pico", "nano", "micro", "milli", "centi", "kilo", "mega", "giga", "tera")
# Any other letter by itself is more often a variable, or a scale as in `5 M`.
_ONE_LETTER_UNITS = ("m", "m^2", "m^3", *"sghlLAJKNVWΩÅ°")


def labels_agree(one: str, other: str, question: str) -> bool:
    """Whether two labels are equal, apart from a last part that an answer may leave out."""
    if is_unit(one) and is_unit(other):
        return _same_unit(one, other)
    shorter, longer = sorted((one.split(), other.split()), key=len)
    rest = " ".join(longer[len(shorter) :])
    return all(map(_same_word, shorter, longer)) and _may_be_left_out(rest, question)


def is_unit(label: str) -> bool:
    return _unit(label) is not None


@functools.cache
def _registry() -> Any:
    import pint  # It takes a quarter of a second to load, and most answers have no unit.

    return pint.UnitRegistry()


@functools.lru_cache(maxsize=1024)
def _unit(label: str) -> Any:
    """The unit of measurement that `label` names, or None. Case counts in symbols, and not in names."""
    # Pint would evaluate anything else as an expression.
    if len(label) > _MAX_LENGTH or not _PRODUCT.fullmatch(label):
        return None
    label = label.replace("Bps", "B per s")  # Pint would read bauds, as it does in bps.
    try:
        unit = _registry().parse_units(re.sub(r"(?<![°\w])[^\W\d]+", _full_name, label))
        base = _registry().get_root_units(unit)[1]
    except (AttributeError, TypeError, ValueError):  # Each of Pint's errors is also one of these.
        return None
    return None if str(base) == "dimensionless" else unit  # Pint knows pi too, which is a number.


def _full_name(match: re.Match[str]) -> str:
    """`"mW"` -> `"milliwatt"`. A word that is no unit, such as `per`, stays as it is."""
    word = match[0]
    spellings = [word, re.sub("^K(?=.)", "k", word)]  # Kg and KB are usual slips.
    if len(word) > 3 and (word.istitle() or word.isupper()):
        spellings.append(word.lower())
    for spelling in spellings:
        for prefix, name, _ in _registry().parse_unit_name(spelling):
            if prefix not in _PREFIXES:
                raise ValueError(f"{word} is more likely a product of variables.")
            return str(prefix + name)
    return word


def _same_unit(one: str, other: str) -> bool:
    units = _unit(one), _unit(other)
    if " " not in one + other:  # Degrees Celsius are as large as kelvins, and are not the same.
        return bool(units[0] == units[1])
    (size, base), (other_size, other_base) = map(_registry().get_root_units, units)
    return bool(base == other_base and math.isclose(size, other_size))


def _same_word(one: str, other: str) -> bool:
    if is_unit(one) or is_unit(other):
        return is_unit(one) and is_unit(other) and _same_unit(one, other)
    return same_text(one, other) or (min(len(one), len(other)) > 2 and _stem(one) == _stem(other))


def _may_be_left_out(label: str, question: str) -> bool:
    """Whether an answer is whole without `label`: a unit, a plural noun, or words from the question."""
    if not label or label in _ONE_LETTER_UNITS:
        return True
    if all(unicodedata.category(letter) == "Lo" for letter in label) and label in question:
        return True  # Chinese and Japanese put no spaces between words.
    if re.fullmatch(r".(?:\^.*)?", label):
        return False
    if is_unit(label):
        return True
    words = re.sub(r"\b(?:per|square|cubic) |\^\d", "", label).split()
    if not words or min(map(len, words)) < 2 or max(map(len, words)) < 3:
        return False
    if len(words) == 2 and _is_plural(words[1]) and not _NUMBER_WORD.fullmatch(words[0].lower()):
        return True  # Red apples.
    asked = {_stem(word) for word in re.findall(r"[\w-]+", question)}
    return all(_is_plural(word) or is_unit(word) or _stem(word) in asked for word in words)


def _is_plural(word: str) -> bool:
    return bool(re.fullmatch(r"[a-z-]{2,}[^sui]s", word)) and not _NUMBER_WORD.fullmatch(word)


def _stem(word: str) -> str:
    """What a noun shares with its plural: box and boxes, apple and apples, pony and ponies."""
    return re.sub(r"(?<=..)(?:ies|es|e|s|y)$", "", word.casefold())
