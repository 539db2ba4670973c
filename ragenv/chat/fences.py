"""Python in running text, and its output after it, as ToRL and verl-tool write them."""

import re
from typing import NamedTuple

OUTPUT_FENCE = "```output"

_MAX_INDENT = 80

# A closing fence may be the start of the output fence.
_FORMS = [
    re.compile(r"<python>((?:(?!<python>).)*?)</python>", re.DOTALL),
    re.compile(r"```(?i:python3?)[ \t]*\n(.*?)```", re.DOTALL),
    re.compile(r"```(?i:py)[ \t]*\n(.*?)```", re.DOTALL),
]
_INPUT = re.compile(r"```input[ \t]*\n(.*?)```", re.DOTALL)
_UNLABELLED = re.compile(r"^```(\w*)[ \t]*\n(.*?)^```", re.DOTALL | re.MULTILINE)
_WRAPPED = re.compile(r"\s*(?:<result>\n(.*)\n</result>|```\w+\n(.*)\n```)\s*", re.DOTALL)


class Code(NamedTuple):
    start: int
    arguments: dict[str, str]
    """For the `python` tool."""


def find_code(text: str) -> Code | None:
    """All blocks of the first form that occurs, joined; and an `input` block as standard input."""
    for form in _FORMS:
        if blocks := list(form.finditer(text)):
            arguments = {"code": "\n".join(_dedented(block).strip("\n") for block in blocks)}
            if stdin := _INPUT.search(text):
                arguments["stdin"] = stdin[1]
            return Code(blocks[0].start(), arguments)
    return None


def last_program(text: str) -> str | None:
    if blocks := [block for form in _FORMS for block in form.finditer(text)]:
        return _dedented(max(blocks, key=lambda block: block.start()))
    bare = [block[2] for block in _UNLABELLED.finditer(text) if not block[1]]
    return bare[-1] if bare else None


def fenced(code: str) -> str:
    return "```python\n" + code.strip("\n") + "\n```"


def wrap_output(text: str, output: str) -> str:
    """What follows `text` to show `output`."""
    if text.rstrip().endswith(OUTPUT_FENCE):
        line_break = "" if text.endswith("\n") else "\n"
        return f"{line_break}{output}\n```\n"
    if text.rstrip().endswith("</python>"):
        return f"\n<result>\n{output}\n</result>\n"
    return f"\n```result\n{output}\n```\n"


def unwrap_output(observation: str) -> str:
    match = _WRAPPED.fullmatch(observation)
    return (match[1] or match[2] or "") if match else observation


def _dedented(block: re.Match[str]) -> str:
    """The block's code, less the indent of its opening fence, as when it is under a list item."""
    before_fence = block.string[max(block.start() - _MAX_INDENT, 0) : block.start()]
    indent = before_fence.rpartition("\n")[2]
    return re.sub(rf"(?m)^{indent}", "", block[1]) if indent.isspace() else block[1]
