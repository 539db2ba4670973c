"""Records the calls that the user's own agent makes to the model, as the turns of one episode.

A call whose messages start with an earlier call's messages and reply goes on from that call's ids.
Any other call is encoded anew, and starts a new branch. Either way only its own reply is trained on,
so each sampled token is in the loss once.
"""

import asyncio
import contextlib
import dataclasses
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ragenv.chat.calls import tool_names
from ragenv.chat.message import (
    NO_PROMPT,
    Chat,
    ChatRefused,
    Content,
    ContextFull,
    Earlier,
    Message,
    images_in,
)
from ragenv.endpoint.replies import ChatReply, LimitReached, Refusal, read_reply
from ragenv.rollout.episode import Ending, Outcome, Turn, stored_prompt
from ragenv.rollout.instance import Instance
from ragenv.rollout.model import Completion, Model
from ragenv.splits import task_id

_Comparable = tuple[str, Content, list[Any]]


@dataclass
class _Call:
    tools: tuple[str, ...] | None
    history: list[_Comparable]
    """Its messages and its reply."""
    turn: Turn
    """Its prompt holds all the ids."""
    arrival: int
    is_continued: bool = False

    @property
    def as_earlier(self) -> Earlier:
        return Earlier(self.turn.prompt.followed_by(self.turn.reply.ids), len(self.history))


class Recording:
    """Its methods run on the event loop that made it."""

    def __init__(self, instance: Instance, model: Model) -> None:
        self._instance, self._model = instance, model
        self._calls: list[_Call] = []
        self._times_asked: Counter[str] = Counter()
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._is_open = True
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """Is set if the model fails, which is no fault of the agent's."""
        self.limit_reached: Ending | None = None
        """The limit that refused the latest call or cut its reply off, if one did."""
        self.max_calls = instance.game.rules.max_turns

    @property
    def call_count(self) -> int:
        return len(self._calls)

    @property
    def is_answering(self) -> bool:
        return bool(self._in_flight)

    async def answer(self, chat: Chat, count: int = 1) -> list[ChatReply]:
        """That many replies of the model, or else a `Refusal`."""
        tasks = []
        try:
            self._check_room(count)
            self.limit_reached = None
            tasks = [asyncio.create_task(self._record(chat)) for _ in range(count)]
            self._in_flight.update(tasks)
            return await asyncio.gather(*tasks)
        except LimitReached as limit:
            self.limit_reached = limit.ending
            raise
        except Refusal:
            raise
        except Exception as error:
            if not self.failure.done():
                self.failure.set_result(error)
            raise Refusal("The model failed.", status=503) from error
        finally:
            self._in_flight.difference_update(tasks)

    async def count_tokens(self, chat: Chat) -> int:
        with self._refusing():
            return self._model.count_tokens(self._continuing(chat, self._parent(chat)))

    def close(self) -> None:
        """Take no more calls. Those that are unanswered had no effect on the score, and are dropped."""
        self._is_open = False
        for task in self._in_flight:
            task.cancel()

    def clear(self) -> None:
        """Forget all calls, for an agent that is started again."""
        self.close()
        self._is_open, self.limit_reached = True, None
        self._calls.clear()
        self._times_asked.clear()

    def turns(self) -> list[Turn]:
        """The calls in the order that they were made, each without the ids of the one before."""
        turns = []
        previous = NO_PROMPT
        for call in sorted(self._calls, key=lambda call: call.arrival):
            prompt, reply = call.turn.prompt, call.turn.reply
            stored = stored_prompt(prompt, previous)
            turns.append(dataclasses.replace(call.turn, prompt=stored))
            previous = prompt.followed_by(reply.ids)
        return turns

    def _check_room(self, count: int) -> None:
        if not self._is_open:
            raise Refusal("This key's episode is over.", status=401, code="invalid_api_key")
        limit = self.max_calls
        if count > limit:
            raise Refusal(f"Each reply is a turn, and turn.max_turns is {limit}.", param="n")
        if len(self._calls) + len(self._in_flight) + count > limit:
            message = f"The episode has made its {limit} calls to the model (turn.max_turns)."
            raise LimitReached(Ending.TURN_LIMIT, message)

    async def _record(self, chat: Chat) -> ChatReply:
        if self._instance.game.settings.blank_images:
            chat = chat._replace(messages=tuple(map(Message.blanked, chat.messages)))
        new_messages = chat.messages
        if parent := self._parent(chat):
            new_messages = chat.messages[len(parent.history) :]
            _note_results(parent, new_messages)
        arrival = self._times_asked.total()
        asked = self._continuing(chat, parent)._replace(seed=self._seed(chat))
        with self._refusing():
            completion = await self._model.reply(asked)
        reply = read_reply(completion, asked, self._model.format)
        if reply.finish == "length":
            self.limit_reached = self.limit_reached or Ending.REPLY_LIMIT
        said = Message.of("assistant", chat.prefill + reply.text, reply.calls)
        history = list(map(_comparable, (*chat.messages, said)))
        turn = self._turn(asked, new_messages, completion, reply)
        self._calls.append(_Call(chat.tools, history, turn, arrival))
        self._in_flight.discard(asyncio.current_task())
        return reply

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """Word the model's errors as an API does."""
        try:
            yield
        except ChatRefused as error:
            raise Refusal(str(error), param="messages") from None
        except ContextFull as error:
            # Clients know this error by its words, which are those of Anthropic and of OpenAI.
            limit = (
                str(error)
                or f"{self._model.format.settings.max_tokens} tokens (context.max_tokens)"
            )
            message = f"The prompt is too long: this model's maximum context length is {limit}."
            raise LimitReached(Ending.CONTEXT_LIMIT, message) from None

    def _continuing(self, chat: Chat, parent: _Call | None) -> Chat:
        """The chat as the model is given it."""
        if chat.tool_choice == "required":
            names = tool_names(chat.tools or ())
            if not names or chat.required_tool not in (None, *names):
                message = "tool_choice asks for a tool that is not in tools."
                raise Refusal(message, param="tool_choice")
            if chat.prefill:
                raise Refusal("A prefilled reply cannot be a required call.", param="tool_choice")
        return chat._replace(
            tools=chat.tools or None, earlier=parent.as_earlier if parent else None
        )

    def _parent(self, chat: Chat) -> _Call | None:
        """The call that covers most of the chat. Of two that are alike, one not yet continued."""
        history = list(map(_comparable, chat.messages))
        starts = [
            call
            for call in self._calls
            if call.tools == chat.tools and call.history == history[: len(call.history)]
        ]
        return max(starts, key=lambda c: (len(c.history), not c.is_continued), default=None)

    def _seed(self, chat: Chat) -> int:
        """It depends on what is asked, and not on the order in which parallel calls arrive."""
        asked = task_id(ascii(chat))
        self._times_asked[asked] += 1
        place = self._instance.slot.place
        return int(task_id(f"{place},{asked},{self._times_asked[asked]}"), 16) >> 1

    def _turn(
        self, chat: Chat, new_messages: Sequence[Message], completion: Completion, reply: ChatReply
    ) -> Turn:
        actions = reply.calls or (reply.text,)
        valid = 0 if reply.has_bad_call else len(actions)
        penalty = self._instance.game.penalty(reply.finish == "length", reply.has_bad_call)
        outcome = Outcome(actions, actions, valid, effective=valid, reward=0.0, penalty=penalty)
        prompt = completion.prompt
        if chat.earlier is None:  # A new branch may repeat old replies, which must get no loss.
            prompt = dataclasses.replace(prompt, observed=0)
        observation = "\n\n".join(map(_as_text, new_messages))
        text = chat.prefill + completion.text
        call_starts = completion.call_starts[: len(reply.calls)]
        record = (observation, prompt, completion.reply, text, outcome, call_starts)
        return Turn(*record, choices=completion.choices, images=images_in(new_messages))


def _comparable(message: Message) -> _Comparable:
    """Clients trim a reply's text, and write its calls' JSON anew."""
    content = (message.text.strip(),) if message.role == "assistant" else message.content
    return message.role, content, list(map(json.loads, message.calls))


def _note_results(parent: _Call, new_messages: Sequence[Message]) -> None:
    """The first call that goes on from `parent` shows what its tool calls gave."""
    if parent.is_continued:
        return
    parent.is_continued = True
    results = tuple(message.transcript for message in new_messages if message.role == "tool")
    outcome = dataclasses.replace(
        parent.turn.outcome, results=results[: len(parent.turn.call_starts)]
    )
    parent.turn = dataclasses.replace(parent.turn, outcome=outcome)


def _as_text(message: Message) -> str:
    return f"{message.role}: " + "\n".join(filter(None, [message.transcript, *message.calls]))
