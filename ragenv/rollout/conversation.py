"""A game as chat messages, with all the words that ragenv adds to the environment's own."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ragenv.chat.dialects import Dialect
from ragenv.chat.message import Call, Message
from ragenv.rollout.episode import Turn
from ragenv.rollout.game import Game
from ragenv.rollout.model import Model


@dataclass(slots=True)
class _View:
    """What the game showed before one turn."""

    observation: str
    results: tuple[Message, ...]
    actions: tuple[str, ...] | None
    actions_left: int


class Conversation:
    """All that was said in an episode so far. A `History` chooses what a prompt keeps of it."""

    def __init__(self, game: Game, turns: Sequence[Turn], model: Model) -> None:
        self.game, self.turns, self.model = game, turns, model
        self._settings = model.format.settings
        self._reply_format = _reply_format(model.format.dialect, game.actions_per_turn)
        self._views: list[_View] = []
        self._exchanges: dict[int, tuple[Message, ...]] = {}

    def observe(self) -> None:
        """Take in what the game shows before the coming turn."""
        game = self.game
        self._views.append(_View(game.observation, game.results, game.actions, game.actions_left))

    def since(self, turn: int) -> tuple[Message, ...]:
        """The messages that ask for the coming reply, without the turns before `turn`."""
        messages = self.opening(turn)
        for index in range(turn, len(self._views) - 1):
            messages += self.exchange(index)
        return messages

    def opening(self, turn: int) -> tuple[Message, ...]:
        """The messages that state the task, for a prompt whose first reply is that of `turn`."""
        game, view = self.game, self._views[turn]
        if game.tools is not None:
            return self._question()
        if game.messages and turn == 0:
            return game.messages
        reply_format = "" if self._settings.show_status else self._reply_format
        goal = game.goal if turn else ""  # The first observation states it.
        text = self._observation(turn)
        return _first_message(game.instructions, goal, view.actions, reply_format, text)

    def exchange(self, turn: int) -> tuple[Message, ...]:
        """The reply of that turn, and the messages that followed it."""
        if turn not in self._exchanges:
            self._exchanges[turn] = (self.reply(turn), *self._answers_to(turn))
        return self._exchanges[turn]

    def reply(self, turn: int) -> Message:
        played = self.turns[turn]
        made = () if self.game.tools is None else map(Call, played.outcome.executed)
        return Message("assistant", (played.text, *made), played.reply.ids)

    def _question(self) -> tuple[Message, ...]:
        """With tools, the question stays at the top, however many turns are dropped."""
        game, first = self.game, self._views[0]
        chat = list(game.messages or [Message.of("user", first.observation)])
        last = max(index for index, message in enumerate(chat) if message.role == "user")
        results = [self.model.shorten(result.text) for result in first.results]
        texts = [game.instructions, chat[last].text, *results]
        chat[last] = Message.of("user", "\n".join(filter(None, texts)))
        return tuple(chat)

    def _answers_to(self, turn: int) -> list[Message]:
        before, view = self._views[turn : turn + 2]
        if self.game.tools is not None:
            return [Message.of(each.role, self.model.shorten(each.text)) for each in view.results]
        has_new_actions = view.actions and view.actions != before.actions
        addition = f"\n{_action_list(view.actions)}" if has_new_actions else ""
        return [Message.of("user", self._observation(turn + 1, addition))]

    def _observation(self, turn: int, addition: str = "") -> str:
        """The first observation is never shortened: it is the task, which has a separate limit."""
        view = self._views[turn]
        text = (self.model.shorten(view.observation) if turn else view.observation) + addition
        if not self._settings.show_status:
            return text
        reward = f" Last reward: {round(self.turns[turn - 1].outcome.reward, 4):g}." if turn else ""
        status = f"Turn {turn + 1}.{reward} Actions left: {view.actions_left}."
        return f"{status}\n{text}\n{self._reply_format}"


@functools.lru_cache(maxsize=4096)  # Many episodes reach the same state.
def _first_message(
    instructions: str, goal: str, actions: tuple[str, ...] | None, reply_format: str, text: str
) -> tuple[Message]:
    lines = filter(None, [instructions, goal, _action_list(actions), reply_format])
    return (Message.of("user", "\n".join([*lines, text])),)


@functools.lru_cache(maxsize=64)
def _reply_format(dialect: Dialect, limit: int) -> str:
    amount = "one action" if limit == 1 else f"up to {limit} actions"
    example = dialect.write(["action"] * min(limit, 2), "your reasoning")
    form = "." if example == "action" else f", in this form: {example}"
    return f"Reply with {amount}{form}"


def _action_list(actions: tuple[str, ...] | None) -> str:
    return f"Actions: {', '.join(actions)}." if actions else ""
