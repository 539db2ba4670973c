"""Finds the final answer in a reply."""

import re

from ragenv.tasks.quantities import as_number

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*(?P<brace>\{)| +(?=[-+]?(?:\d|\.\d|\\[a-zA-Z])))")
# A box with no braces takes all that could belong to it, so that `\boxed 41 or 42` is not 41.
_END_WITHOUT_BRACES = re.compile(r"(?<!\\)\$|\\[)\]]|\.\s|\n|</answer>|\Z")
_HASHES = re.compile(r"####[ \t]*([^\n#][^\n]*)")
# A reply that quotes the instructions, or speaks of the box, gives no answer by that.
_PLACEHOLDER = re.compile(
    r"(?i)(?:[\s.…?_{}]|\\(?:[lc]?dots|square|q?quad|text|[,;: ])|\\phantom\{[^{}]*\}"
    r"|<?(?:your )?(?:final )?answer>?)*+"
)
_OPENING, _CLOSING = "<answer>", "</answer>"


def final_answer(reply: str) -> str | None:
    r"""What the last filled `<answer>` tag, `\boxed{}` or `####` line holds, whichever comes last."""
    marked = dict(filter(None, [_last_tag(reply), _last_box(reply)]))
    lines = {
        line.start(): line[1].partition(_CLOSING)[0].strip() for line in _HASHES.finditer(reply)
    }
    # `####` also starts a Markdown heading, so a line with no number is only the last resort.
    marked |= {start: line for start, line in lines.items() if as_number(line) is not None}
    marked = marked or dict(lines)
    return marked[max(marked)] or None if marked else None


def tagged_answer(reply: str) -> str:
    """What the last pair of `<answer>` tags holds, or else the whole reply."""
    _, opened, answer = reply.rpartition(_CLOSING)[0].rpartition(_OPENING)
    return answer if opened else reply


def _last_tag(reply: str) -> tuple[int, str] | None:
    """The last filled tag's offset and content. A `####` that opens the content is no part of it."""
    end = len(reply)
    while (end := reply.rfind(_CLOSING, 0, end)) >= 0 and (
        start := reply.rfind(_OPENING, 0, end)
    ) >= 0:
        content, end = reply[start + len(_OPENING) : end].strip(), start
        if not _PLACEHOLDER.fullmatch(content):
            return start, content.removeprefix("####").strip()
    return None


def _last_box(reply: str) -> tuple[int, str] | None:
    """The last filled box's offset and content. One that is not closed holds nothing."""
    for box in reversed(list(_BOX.finditer(reply))):
        rest = reply[box.end() :]
        content = _until_closed(rest) if box["brace"] else _END_WITHOUT_BRACES.split(rest, 1)[0]
        if content is None or not _PLACEHOLDER.fullmatch(content):
            return box.start(), _without_second_braces((content or "").strip())
    return None


def _without_second_braces(content: str) -> str:
    """LaTeX does not show braces around a number. Around anything else, they may be a set's or JSON's."""
    is_enclosed = content.startswith("{") and content.endswith("}")
    return content[1:-1] if is_enclosed and as_number(content[1:-1]) is not None else content


def _until_closed(text: str) -> str | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[: brace.start()]
    return None
