"""Turns the text of a call's argument into a value."""

import ast
import json
import re
import warnings
from typing import Any

_CONSTANTS = {"true": True, "false": False, "null": None}
_BARE_KEY = re.compile(r"(?<=[{,])\s*([^{}\[\],:]+):")


def literal(text: str) -> Any:
    """A value in JSON, in Python, or in a mix of the two. Raises `ValueError` if it is neither."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = _JsonConstants().visit(ast.parse(text.strip(), mode="eval"))
        return json.loads(json.dumps(ast.literal_eval(tree)))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(f"not a value: {error}") from None


def with_json_quotes(text: str, quote: str) -> str:
    """With the quote `<q>`, `{city:<q>Oslo<q>}` becomes `{"city":"Oslo"}`."""
    parts = text.split(quote)
    if len(parts) % 2 == 0:
        raise ValueError("a quote is not closed")
    parts[0::2] = [_BARE_KEY.sub(lambda key: f"{json.dumps(key[1])}:", it) for it in parts[0::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    return "".join(parts)


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node
