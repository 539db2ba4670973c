"""Compares two answers as text.

Every character counts, except for the punctuation between words and a leading article. Letter case
does not count in words, such as `Paris`. It does in symbols, such as `mW`, `Co`, `Aa` and `myVar`.
"""

import re

_LETTER = r"[^\W\d_]"
_WORD = rf"{_LETTER}{{3}}"
_PUNCTUATION = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"^\(([A-Za-z])\)$|^([A-Za-z])\)$": r"\1\2",  # The label of a choice: (C)
        r"^\(?([A-Z])[):] ": r"\1 ",  # (C) Lima
        r"(?<=\b[A-Z]\.) (?=[A-Z]\. ?[A-Z])": "",  # J. K. Rowling
        rf"(?<![\w.])({_LETTER})\.(?={_LETTER}\.|[A-Z]\b)": r"\1",  # U.S. Navy
        r"(?<=[A-Z])\.(?=[A-Z]\b)": "",  # U.S.A
        rf"(?<={_LETTER})\.(?=[ ,])": "",  # St. Louis
        rf"(?<={_LETTER}{_LETTER})'(?={_LETTER})|(?<={_LETTER})'(?={_LETTER}{_LETTER}|[mst]\b)": "",
        rf"(?<={_WORD}s)'(?= |$)": "",  # the Beatles' song
        rf"(?<={_WORD})-(?={_LETTER})|(?<={_LETTER})-(?={_WORD})": " ",  # Jean-Luc, X-ray
        rf"(?<={_WORD})(?:[,:] |,(?={_LETTER}))": " ",  # Paris, France
        rf"(?<={_WORD} )(\d\d?), (?=\d{{4}}\b)": r"\1 ",  # July 4, 1776
        rf"(?<={_WORD})[!?]+$": "",  # Paris!
        r"(?<=[A-Z)])_(?=\d)|(?<=[A-Z][a-z])_(?=\d)": "",  # H_2O
    }.items()
]
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_TOKEN = re.compile(
    rf"\\[a-zA-Z]+|[\u0391-\u03c9](?![\u0386-\u03ce])|\d+(?:\.\d+)?|{_LETTER}\w*|\S"
)
_LONG_WORD = re.compile(rf"\b{_LETTER}-?{_WORD}")
_OPERATOR = re.compile(r"[=+*/^_<>|\\]|\w\(")
_NAME = re.compile(  # McCoy, iPhone, OBrien, OpenAI
    r"(?:[a-z]|[A-Z][a-z]*)(?:[A-Z][a-z]{2,})+|[A-Z]{2}[a-z]{4,}|[A-Z][a-z]{3,}[A-Z]+"
)
_GENOTYPE = re.compile(r"(?i)(?![ivx]+$)(?:([a-z])\1)+|(?-i:Ii|Xx|Vv)")
_CHOICES = tuple("ABCDE")


def same_text(answer: str, truth: str) -> bool:
    """Whether the two say the same. Both must be `normalised`, and have no text commands."""
    given, wanted = _tokens(answer), _tokens(truth)
    if len(wanted) == 1 and wanted[0] in _CHOICES:
        return [token.upper() for token in given] == wanted
    if {*given[:1], *wanted[:1]} == {"a", "A"} and re.fullmatch(rf". {_WORD}", truth):
        given[0] = wanted[0]  # "A dog" starts a sentence, though its word is too short for prose.
    is_prose = bool(_LONG_WORD.search(f"{answer} {truth}")) and not _OPERATOR.search(truth)
    return any(
        _same_tokens(one, other, is_prose)
        for one in (given, _without_article(given))
        for other in (wanted, _without_article(wanted))
    )


def _tokens(text: str) -> list[str]:
    """`"The U.S. Navy's 3.5"` -> `["The", "US", "Navys", "3.5"]`"""
    if not re.search(r"[(\[{]", text):  # In (1,200), the comma parts two numbers.
        text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    for pattern, replacement in _PUNCTUATION:
        text = pattern.sub(replacement, text)
    return _TOKEN.findall(text)


def _without_article(tokens: list[str]) -> list[str]:
    """The A of `A major` is no article, and neither is the a of `a sin x`."""
    first, rest = "".join(tokens[:1]), tokens[1:]
    if first == "a" and all(len(token) > 1 and token.isalpha() for token in rest):
        return rest or tokens
    return rest if first.lower() in ("the", "an") and rest and rest[0].isalnum() else tokens


def _same_tokens(given: list[str], wanted: list[str], is_prose: bool) -> bool:
    if [token.casefold() for token in given] != [token.casefold() for token in wanted]:
        return False
    is_all_capitals = "".join(given).isupper() or "".join(wanted).isupper()
    for before, one, other in zip(["", *wanted], given, wanted, strict=False):
        may_be_a_unit = before[:1].isdigit()
        if one != other and _case_counts(
            one, other, is_prose and not may_be_a_unit, is_all_capitals
        ):
            return False
    return True


def _case_counts(one: str, other: str, is_prose: bool, is_all_capitals: bool) -> bool:
    """Whether two spellings that differ only in case are two things."""
    if not (_is_word(one) and _is_word(other)):
        return True
    if len(one) > 2 or one.lower() == "no":
        return False
    if is_prose:  # `Of` equals `of`, and `II` equals `ii`, but `Co` differs from `CO`.
        return not (one.islower() or other.islower() or is_all_capitals)
    # A short word with a vowel may start with a capital: `Go` equals `go`, but `Mg` differs from `mg`.
    has_vowel = not one.isascii() or any(letter in "aeiou" for letter in one.lower())
    return one.isupper() or other.isupper() or not has_vowel


def _is_word(token: str) -> bool:
    has_usual_case = token.islower() or token.isupper() or token.istitle() or _NAME.fullmatch(token)
    return bool(token.isalpha() and has_usual_case and not _GENOTYPE.fullmatch(token))
