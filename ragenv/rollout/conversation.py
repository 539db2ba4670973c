"""A game as chat messages, with all the words that ragenv adds to the environment's own."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from ragenv.chat.dialects import Dialect
from ragenv.chat.message import CUT_MARK, Call, Content, Message, as_lines, shown_with
from ragenv.images import Image
from ragenv.rollout.episode import Turn
from ragenv.rollout.game import Game
from ragenv.rollout.model import Model

_USER_SAID = "[In those turns, the user said:]\n"


@dataclass(slots=True)
class _View:
    """What the game showed before one turn."""

    text: str
    images: tuple[Image, ...]
    results: tuple[Message, ...]
    actions: tuple[str, ...] | None
    actions_left: int


class Kept(NamedTuple):
    """What a prompt shows of a conversation. By default, that is all of it."""

    first: int = 0
    """The turns before this one are left out."""
    note: str = ""
    """The text that is shown in their place."""
    repeats_start: bool = True
    """Whether the first observation stays above the note, unless a goal states the task."""
    first_shown: int = 0
    """The observations before this turn's are masked."""
    shortened: Mapping[int, int] = MappingProxyType({})
    """For some turns, how many characters of the observation are left."""
    quoted: int = 0
    """The most characters that are quoted, after the note, from the user's dropped messages."""

    def shortening(self, turn: int, characters: int) -> "Kept":
        return self._replace(shortened={**self.shortened, turn: characters})


class Conversation:
    """All that was said in an episode so far. The `History` chooses what a prompt keeps of it."""

    def __init__(self, game: Game, turns: Sequence[Turn], model: Model) -> None:
        self.game, self.turns, self.model = game, turns, model
        self._settings = model.format.settings
        self._reply_format = _reply_format(model.format.dialect, game.actions_per_turn)
        self._views: list[_View] = []
        self._exchanges: dict[int, tuple[Message, ...]] = {}

    def observe(self) -> None:
        """Take in what the game shows before the coming turn."""
        game = self.game
        self._views.append(
            _View(game.text, game.images, game.results, game.actions, game.actions_left)
        )

    @property
    def turn(self) -> int:
        """The number of the coming turn, from 0."""
        return len(self._views) - 1

    @property
    def newest_characters(self) -> int:
        """The length of the newest observation, or of the longest among the newest results."""
        view = self._views[-1]
        return max((len(each.text) for each in view.results), default=len(view.text))

    def messages(self, kept: Kept) -> tuple[Message, ...]:
        """The messages that ask for the coming reply."""
        messages = list(self._opening(kept))
        for turn in range(kept.first, self.turn):
            messages += self._exchange(turn, kept)
        return tuple(messages)

    def reply(self, turn: int) -> Message:
        played = self.turns[turn]
        made = () if self.game.tools is None else map(Call, played.outcome.executed)
        return Message("assistant", (played.text, *made), played.reply.ids)

    def user_quote(self, first: int, characters: int | None = None) -> str:
        """What a user said in the turns before `first`. Beyond `characters`, its middle is left out."""
        text = "\n".join(
            self.model.shorten(result.text)
            for turn, view in zip(self.turns[:first], self._views[1:], strict=False)
            for result in view.results
            if result.role == "user" and turn.outcome.valid
        )
        return _USER_SAID + _within(text, characters, "both") if text else ""

    def _opening(self, kept: Kept) -> tuple[Message, ...]:
        """The messages that state the task, and ask for the reply of the first turn that is kept."""
        game, turn = self.game, kept.first
        if game.tools is not None:
            return self._question(kept)
        if game.messages and turn == 0:
            return game.messages
        actions = self._views[turn].actions
        if kept.note and kept.repeats_start and (game.messages or not game.goal):
            lists_actions = actions != self._views[0].actions
            shown = self._observation(turn, kept, lists_actions)
            return _with_user_lines(self._opening(Kept()), "", as_lines([kept.note, shown]))
        reply_format = "" if self._settings.show_status else self._reply_format
        goal = game.goal if turn else ""  # The first observation states it.
        shown = self._observation(turn, kept, lists_actions=False)
        first_text, *rest = as_lines([kept.note, shown]) if kept.note else shown
        text = _first_text(game.instructions, goal, actions, reply_format, first_text)
        return (Message("user", (text, *rest)),)

    def _question(self, kept: Kept) -> tuple[Message, ...]:
        """With tools, the question stays at the top, however many turns are dropped."""
        game, first = self.game, self._views[0]
        chat = game.messages or (Message("user", shown_with(first.text, first.images)),)
        results = [_reworded(result, self.model.shorten).content for result in first.results]
        quote = self.user_quote(kept.first, kept.quoted) if kept.note and kept.quoted else ""
        return _with_user_lines(chat, game.instructions, *results, kept.note, quote)

    def _exchange(self, turn: int, kept: Kept) -> tuple[Message, ...]:
        """The reply of that turn, and the messages that followed it."""
        if turn < kept.first_shown or turn + 1 in kept.shortened:
            return (self.reply(turn), *self._answers_to(turn, kept))
        if turn not in self._exchanges:
            self._exchanges[turn] = (self.reply(turn), *self._answers_to(turn, kept))
        return self._exchanges[turn]

    def _answers_to(self, turn: int, kept: Kept) -> list[Message]:
        before, view = self._views[turn : turn + 2]
        if self.game.tools is not None:
            return [self._result(each, turn + 1, kept) for each in view.results]
        # A masked observation may have held the list that still applies.
        lists_actions = view.actions != before.actions or 0 < turn < kept.first_shown
        return [Message("user", self._observation(turn + 1, kept, lists_actions))]

    def _result(self, result: Message, turn: int, kept: Kept) -> Message:
        if turn < kept.first_shown and result.role == "tool":  # A user's words are never masked.
            return Message.of("tool", CUT_MARK)
        return _reworded(result, lambda text: self._shortened(text, turn, kept))

    def _observation(self, turn: int, kept: Kept, lists_actions: bool) -> Content:
        """The first observation is never shortened: it is the task, which has a separate limit."""
        if 0 < turn < kept.first_shown:
            return (CUT_MARK,)
        view = self._views[turn]
        text = self._shortened(view.text, turn, kept) if turn else view.text
        shown = shown_with(text, view.images)
        if lists_actions and view.actions:
            shown = as_lines([shown, _action_list(view.actions)])
        if not self._settings.show_status:
            return shown
        reward = f" Last reward: {round(self.turns[turn - 1].outcome.reward, 4):g}." if turn else ""
        status = f"Turn {turn + 1}.{reward} Actions left: {view.actions_left}."
        return as_lines([status, shown, self._reply_format])

    def _shortened(self, observation: str, turn: int, kept: Kept) -> str:
        text = self.model.shorten(observation)
        return _within(text, kept.shortened.get(turn), self._settings.observation_keep)


def _within(text: str, room: int | None, keep: str) -> str:
    """At most `room` characters of `text`, from its start, its end or both, with the gap marked."""
    if room is None or len(text) <= room + len(CUT_MARK):
        return text
    head = {"start": room, "end": 0, "both": (room + 1) // 2}[keep]
    return text[:head] + CUT_MARK + text[len(text) - (room - head) :]


def _reworded(result: Message, reword: Callable[[str], str]) -> Message:
    """A result with its text changed. Its images are never shortened."""
    images = result.images
    text = result.text.rstrip("\n") if images else result.text
    return Message(result.role, shown_with(reword(text), images))


def _with_user_lines(
    chat: tuple[Message, ...], before: str, *after: str | Content
) -> tuple[Message, ...]:
    """The chat, with more lines around the user's last message."""
    last = max((n for n, message in enumerate(chat) if message.role == "user"), default=len(chat))
    lines = [before, *(message.content for message in chat[last : last + 1]), *after]
    content = as_lines(line for line in lines if any(line))
    return (*chat[:last], Message("user", content), *chat[last + 1 :])


@functools.lru_cache(maxsize=4096)  # Many episodes reach the same state.
def _first_text(
    instructions: str, goal: str, actions: tuple[str, ...] | None, reply_format: str, text: str
) -> str:
    lines = filter(None, [instructions, goal, _action_list(actions), reply_format])
    return "\n".join([*lines, text])


@functools.lru_cache(maxsize=64)
def _reply_format(dialect: Dialect, limit: int) -> str:
    amount = "one action" if limit == 1 else f"up to {limit} actions"
    example = dialect.write(["action"] * min(limit, 2), "your reasoning")
    form = "." if example == "action" else f", in this form: {example}"
    return f"Reply with {amount}{form}"


def _action_list(actions: tuple[str, ...] | None) -> str:
    return f"Actions: {', '.join(actions)}." if actions else ""
