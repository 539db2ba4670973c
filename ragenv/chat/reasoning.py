"""Tells a reply's reasoning from the rest. What stands in reasoning is neither an answer nor a call."""

THINK, END_THINK = "<think>", "</think>"


def after_reasoning(reply: str) -> str:
    """What follows the last finished reasoning, up to any reasoning that was never finished."""
    return reply.rpartition(END_THINK)[2].partition(THINK)[0]


def in_reasoning(reply: str, offset: int, opening: str = THINK, closing: str = END_THINK) -> bool:
    """Whether reasoning was opened before this character, and is not yet closed there."""
    return reply.rfind(opening, 0, offset) > reply.rfind(closing, 0, offset)
