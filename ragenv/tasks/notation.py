"""Gives the ways in which people and models type an answer one spelling, which the grader reads.

That spelling is LaTeX, except that Greek letters and the signs `°`, `%` and `$` are plain characters.
Only what means nothing is removed: spacing, emphasis, enclosing quotes and closing punctuation.
"""

import re
import unicodedata

_SYMBOLS = {
    "MASCULINE ORDINAL INDICATOR": "°", "RING OPERATOR": r"\circ",
    "MINUS SIGN": "-", "EN DASH": "-", "HYPHEN": "-", "NON-BREAKING HYPHEN": "-",
    "MULTIPLICATION SIGN": r"\times", "MIDDLE DOT": r"\cdot", "DOT OPERATOR": r"\cdot",
    "BULLET OPERATOR": r"\cdot", "ASTERISK OPERATOR": "*", "DIVISION SIGN": r"\div",
    "DIVISION SLASH": "/", "FRACTION SLASH": "/", "PLUS-MINUS SIGN": r"\pm",
    "LESS-THAN OR EQUAL TO": r"\le", "GREATER-THAN OR EQUAL TO": r"\ge", "NOT EQUAL TO": r"\ne",
    "LESS-THAN OR SLANTED EQUAL TO": r"\le", "GREATER-THAN OR SLANTED EQUAL TO": r"\ge",
    "ALMOST EQUAL TO": r"\approx", "INFINITY": r"\infty", "UNION": r"\cup", "INTERSECTION": r"\cap",
    "ELEMENT OF": r"\in", "EMPTY SET": r"\emptyset", "RIGHTWARDS ARROW": r"\to",
    "LEFT FLOOR": r"\lfloor", "RIGHT FLOOR": r"\rfloor", "LEFT CEILING": r"\lceil",
    "RIGHT CEILING": r"\rceil", "MUSIC SHARP SIGN": "#", "PRIME": "'",
    "LEFT SINGLE QUOTATION MARK": "'", "RIGHT SINGLE QUOTATION MARK": "'",
    "LEFT DOUBLE QUOTATION MARK": '"', "RIGHT DOUBLE QUOTATION MARK": '"',
    **{f"DOUBLE-STRUCK CAPITAL {letter}": rf"\mathbb{{{letter}}}" for letter in "CNQRZ"},
}  # fmt: skip
_TO_LATEX = {
    ord(unicodedata.lookup(name)): f"{latex} " if latex[-1].isalpha() else latex
    for name, latex in _SYMBOLS.items()
}


def _command_for(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return "\\" + (name.title() if letter.isupper() else name.lower())


GREEK = {letter: _command_for(letter) for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"}
"""Each Greek letter, and its command in LaTeX."""
_FROM_COMMAND = {command: letter for letter, command in GREEK.items()} | {
    r"\leq": r"\le", r"\leqslant": r"\le", r"\geq": r"\ge", r"\geqslant": r"\ge", r"\neq": r"\ne",
    r"\lt": "<", r"\gt": ">", r"\rightarrow": r"\to", r"\varnothing": r"\emptyset",
    r"\dfrac": r"\frac", r"\tfrac": r"\frac", r"\degree": "°", r"\pounds": "£", r"\euro": "€",
    r"\left": "", r"\right": "", r"\displaystyle": "", r"\quad": " ", r"\qquad": " ",
    r"\textbf": r"\text", r"\textit": r"\text", r"\textrm": r"\text", r"\mathrm": r"\text",
    r"\mbox": r"\text", r"\!": "", r"\,": " ", r"\;": " ", r"\:": " ", "\\ ": " ", r"\%": "%",
    r"\$": "$", r"\&": "&", r"\#": "#", r"\_": "_",
}  # fmt: skip
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"\^ ?(?:\{ ?\\circ ?\}|\\circ\b)": "°",
        r"\^(?:\{ ?\\prime ?\}|\\prime\b)": "'",
        r"<=(?!>)": r"\\le ",
        r"(?<![<>])>=": r"\\ge ",
        r"(?<=[\d{}])~": " ",
        r"([\^_])\{(\w)\}(?!\d)": r"\1\2",
        r"(?<=\d) ?(?:AM\b|[Aa]\.[Mm]\b\.?)": " am",
        r"(?<=\d) ?(?:PM\b|[Pp]\.[Mm]\b\.?)": " pm",
    }.items()
]
_TEXT = re.compile(r"\\(?:text|mathbf) ?\{((?:[^{}]|\{[^{}]*\})*)\}")
# A dollar sign opens mathematics only if another closes it, which the one in "$5 or $6" does not.
_MARKUP = re.compile(
    r"(?<![\w)*\\$])(\*{1,3}|\${1,2})(?!\s)((?:\\\$|[^*$])+?)(?<![\s\\])\1(?![\w(*$])"
)
_ENCLOSED = re.compile(
    r"""(\$\$?|`{1,3}|["']|\*\*)(?P<same>(?:(?!\1).)+)\1|\\[(\[](?P<math>(?:(?!\\[)\]]).)+)\\[)\]]"""
    r"|[«「](?P<quoted>.+)[»」]|_(?P<emphasised>[^_]{2,})_|(?P<sentence>.*[^.])[.。।]|(?P<clause>.*\w),"
)
_SUPERSCRIPTS = re.compile("[\u00b2\u00b3\u00b9\u2070-\u207f]+")
_SUBSCRIPTS = re.compile("[\u2080-\u209c]+")
_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_ROOTS = {"\u221a": r"\sqrt", "\u221b": r"\sqrt[3]", "\u221c": r"\sqrt[4]"}
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_MAX_DEPTH = 50
_SIMPLE_OPERAND = re.compile(r"\s*(\d+(?:\.\d+)?|\\[a-z]+(?![a-z{])|[^\W\d_])")
_TIGHT_COMMA = re.compile(r"\{,\}|,\\! *|,\\,(?=\d{3}\b)")
_THOUSANDS = re.compile(r"(?<![\w.,^])[1-9]\d{0,2}(?: \d{3})+(?![\d/])")


def normalised(text: str) -> str:
    r"""`"**2√3 + x²**."` -> `"2\sqrt{3} + x^2"`."""
    text = _SUPERSCRIPTS.sub(lambda raised: f"^{{{_plain(raised[0])}}}", _INVISIBLE.sub("", text))
    text = _SUBSCRIPTS.sub(lambda lowered: f"_{{{_plain(lowered[0])}}}", text)
    text = _FRACTION.sub(_fraction, text)
    # Once before and once after, since NFKC both destroys some symbols and produces others.
    text = _plain(text.translate(_TO_LATEX)).translate(_TO_LATEX)
    text = _without_enclosure(_MARKUP.sub(r"\2", _without_enclosure(" ".join(text.split()))))
    for _ in range(_MAX_DEPTH):
        if (start := max(map(text.rfind, _ROOTS))) < 0:
            break
        text = text[:start] + _ROOTS[text[start]] + _with_braces(text[start + 1 :])
    text = _TIGHT_COMMA.sub(",", text)
    text = re.sub(r"\\(?:[a-zA-Z]+|.)", lambda it: _FROM_COMMAND.get(it[0], it[0]), text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _THOUSANDS.sub(lambda number: number[0].replace(" ", ""), " ".join(text.split()))


def without_text_commands(latex: str) -> str:
    r"""`"5\text{cm}"` -> `"5 cm"`."""
    spaced = re.sub(r"(?<=[\d}])(?<!_\d)(?=\\text)", " ", latex)
    plain, count = _TEXT.subn(r"\1", spaced)
    return normalised(plain) if count else latex


def _without_enclosure(text: str) -> str:
    """Takes off the quotes, the delimiters of mathematics and the full stop around a whole answer."""
    for _ in range(_MAX_DEPTH):
        if (enclosed := _ENCLOSED.fullmatch(text)) is None:
            break
        text = next(filter(None, enclosed.groupdict().values())).strip()
    return text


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
