"""What a prompt keeps of an episode's earlier turns."""

from collections.abc import Callable

from ragenv.chat.message import Message
from ragenv.rollout.conversation import Conversation

History = Callable[[Conversation], tuple[Message, ...]]
"""Gives the messages of the next prompt. If they start with the last prompt's and with its reply,
the two turns share their ids, and are trained in one row."""


def last_turns(conversation: Conversation) -> tuple[Message, ...]:
    """The turns within `context.history_window`, or all of them if there is no window."""
    window = conversation.model.format.settings.history_window
    if not window:
        return conversation.since(0)
    # A window counts observations. Without tools, the oldest one takes the place of the first.
    replies = window if conversation.game.tools is not None else window - 1
    return conversation.since(max(0, len(conversation.turns) - replies))
