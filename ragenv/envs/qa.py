"""`ragenv/QA-v0`."""

import re
import unicodedata
from typing import Any, Literal

from ragenv.envs.tool_env import Grade, ToolEnv, ToolOptions
from ragenv.splits import Split
from ragenv.tasks.answers import as_number, final_answer, same_answer, tagged_answer

# A number keeps its sign, its point and its slash. C++ is not C, and O- is not O. Operators count
# too, but a hyphen between letters only parts words, as other marks do.
_WORD = re.compile(
    r"(?<!\w)-?\d+(?:[./]\d+)*(?!\w)|[^\W_]+(?:[+#]+|-(?!\w))?|[<>=^+]|(?<=\d)\s*[-*](?=\s*\d)"
)
# "A, C" and "A or C" have no article.
_ARTICLE = re.compile(r"^\W*(?:a|an|the)\s+(?!(?:and|or)\b)(?=\w\w)")
_WITHIN_A_WORD = re.compile(r"(?<=\d),(?=\d{3}(?!\d))|['\u2019]|(?<=[^\W\d])\.(?=[^\W\d]\b)")


class QAOptions(ToolOptions):
    match: Literal["exact", "none"] = "exact"
    """With `exact`, the answer must be one of the row's, apart from case, punctuation and a leading
    article. With `none`, rows need no answer and nothing is graded, which leaves it to a judge."""


class QAEnv(ToolEnv):
    """Answer a dataset's questions. `options` are the fields of `QAOptions`."""

    def __init__(
        self, *, split: Split | None = None, render_mode: str | None = None, **options: Any
    ) -> None:
        settings = QAOptions.parse(options)
        self._matches = settings.match == "exact"
        super().__init__(
            split, render_mode, settings, (), "answer" if self._matches else None, None
        )
        self.only_answers = not self.tools

    def grade(self, reply: str) -> Grade:
        given = tagged_answer(reply)
        answer = final_answer(given) or given
        right = self._matches and any(exact_match(answer, truth) for truth in self.task.accepted)
        return Grade(float(right), well_formed=bool(answer.strip()))

    def solve(self) -> list[str] | None:
        return None if self.task.answer is None else [self.task.answer]


def exact_match(answer: str, truth: str) -> bool:
    """Numbers are compared by value, and any other text word by word."""
    if as_number(answer) is not None and as_number(truth) is not None:
        return same_answer(answer, truth)
    if words := _words(truth):
        return _words(answer) == words
    return answer.strip() == truth.strip()


def _words(text: str) -> list[str]:
    """`"The U.S. Navy's 3.5!"` -> `["us", "navys", "3.5"]`"""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    # A combining mark, such as a vowel sign in Hindi, is part of its word.
    plain = "".join(f"u{ord(c)}" if unicodedata.category(c)[0] == "M" else c for c in plain)
    words = _WORD.findall(_ARTICLE.sub("", _WITHIN_A_WORD.sub("", plain)))
    return [word.strip() for word in words]
