"""Two new tools: a typed function, and a class that keeps state for an episode.

ragenv-train --env calculator --model tiny --steps 3 \\
    "options.tools=[calculator, examples/notebook_tool.py:gcd, examples/notebook_tool.py:Notebook]"
"""

import math

from ragenv.tools import Tool, ToolResult


def gcd(a: int, b: int) -> int:
    """Finds the greatest common divisor.

    Args:
        a: One whole number
        b: The other
    """
    return math.gcd(a, b)


class Notebook(Tool):
    blocking = False
    schema = {  # noqa: RUF012
        "type": "function",
        "function": {
            "name": "note",
            "description": "Adds a note, and shows all notes so far.",
            "parameters": {
                "type": "object",
                "properties": {"text": {"type": "string"}},
                "required": ["text"],
            },
        },
    }

    def create(self, **kwargs):
        return []

    def execute(self, notes, arguments, **kwargs):
        repeated = arguments["text"] in notes
        notes.append(arguments["text"])
        return ToolResult("\n".join(notes), reward=-0.1 if repeated else 0.0)
