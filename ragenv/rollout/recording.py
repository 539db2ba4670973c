"""Records the calls that the user's own agent makes to the model, as the turns of one episode.

A call whose messages start with an earlier call's messages and reply goes on from that call's ids.
Any other call is encoded anew, and starts a new branch. Either way only its own reply is trained on,
so each sampled token is in the loss once.
"""

import asyncio
import dataclasses
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ragenv.rollout.chat import (
    Answer,
    ChatReply,
    ChatRequest,
    Earlier,
    LimitReached,
    ModelCall,
    Refusal,
)
from ragenv.rollout.episode import Ending, Ids, Outcome, Turn, stored_prompt
from ragenv.rollout.instance import Instance
from ragenv.rollout.players import CountsTokens, Player
from ragenv.splits import task_id
from ragenv.tasks.chats import ChatMessage

_CHARACTERS_PER_TOKEN = 4

_Comparable = tuple[str, str, list[Any]]


@dataclass
class _Call:
    tools: tuple[str, ...]
    history: list[_Comparable]
    """Its messages and its reply."""
    turn: Turn
    """Its prompt holds all the ids."""
    arrival: int
    is_continued: bool = False

    @property
    def as_earlier(self) -> Earlier:
        return Earlier(self.turn.prompt.ids + self.turn.reply.ids, len(self.history))


class Recording:
    """Its methods run on the event loop that made it."""

    def __init__(self, instance: Instance, model: Player) -> None:
        self._instance, self._model = instance, model
        self._calls: list[_Call] = []
        self._times_asked: Counter[str] = Counter()
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._is_open = True
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """Is set if the model fails, which is no fault of the agent's."""
        self.limit_reached: Ending | None = None
        """The limit that refused the latest call or cut its reply off, if one did."""
        self.max_calls = instance.turn_settings.max_turns

    @property
    def call_count(self) -> int:
        return len(self._calls)

    @property
    def is_answering(self) -> bool:
        return bool(self._in_flight)

    async def answer(self, request: ChatRequest, count: int = 1) -> list[ChatReply]:
        """That many replies of the model, or else a `Refusal`."""
        tasks = []
        try:
            self._check_room(count)
            self.limit_reached = None
            tasks = [asyncio.create_task(self._record(request)) for _ in range(count)]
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

    async def count_tokens(self, request: ChatRequest) -> int:
        """The length of the request's prompt. It is estimated if the model's tokenizer is not here."""
        if not isinstance(self._model, CountsTokens):
            return math.ceil(request.character_count / _CHARACTERS_PER_TOKEN)
        parent = self._parent(list(map(_comparable, request.messages)), request.tools)
        return self._model.count_tokens(self._model_call(request, parent, seed=0))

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
        previous: Ids = ()
        for call in sorted(self._calls, key=lambda call: call.arrival):
            prompt, reply = call.turn.prompt, call.turn.reply
            stored = stored_prompt(prompt.ids, previous, prompt.observed)
            turns.append(dataclasses.replace(call.turn, prompt=stored))
            previous = prompt.ids + reply.ids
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

    async def _record(self, request: ChatRequest) -> ChatReply:
        history = list(map(_comparable, request.messages))
        parent = self._parent(history, request.tools)
        new_messages = request.messages
        if parent:
            new_messages = request.messages[len(parent.history) :]
            _note_results(parent, new_messages)
        arrival = self._times_asked.total()
        call = self._model_call(request, parent, self._seed(request))
        answer = await self._model.answer(self._instance, [c.turn for c in self._calls], call)
        reply = answer.reply
        if reply.finish == "length":
            self.limit_reached = self.limit_reached or Ending.REPLY_LIMIT
        history.append(
            _comparable(ChatMessage("assistant", request.prefill + reply.text, reply.calls))
        )
        turn = self._turn(new_messages, answer)
        self._calls.append(_Call(request.tools, history, turn, arrival))
        self._in_flight.discard(asyncio.current_task())
        return reply

    def _model_call(self, request: ChatRequest, parent: _Call | None, seed: int) -> ModelCall:
        briefing = dataclasses.replace(self._instance.briefing, tools=request.tools)
        return ModelCall(request, briefing, parent.as_earlier if parent else None, seed)

    def _parent(self, history: list[_Comparable], tools: tuple[str, ...]) -> _Call | None:
        """The call that covers most of `history`. Of two that are alike, one not yet continued."""
        starts = [
            call
            for call in self._calls
            if call.tools == tools and call.history == history[: len(call.history)]
        ]
        return max(starts, key=lambda c: (len(c.history), not c.is_continued), default=None)

    def _seed(self, request: ChatRequest) -> int:
        """It depends on what is asked, and not on the order in which parallel calls arrive."""
        asked = task_id(ascii(request))
        self._times_asked[asked] += 1
        slot = self._instance.slot
        place = f"{slot.run_seed},{slot.round_index},{slot.group},{slot.member}"
        return int(task_id(f"{place},{asked},{self._times_asked[asked]}"), 16) >> 1

    def _turn(self, new_messages: Sequence[ChatMessage], answer: Answer) -> Turn:
        move, reply = answer
        settings = self._instance.turn_settings
        actions = reply.calls or (reply.text,)
        valid = 0 if reply.has_bad_call else len(actions)
        penalty = 0.0
        if reply.finish == "length":
            penalty = settings.length_penalty
        elif reply.has_bad_call:
            penalty = settings.format_penalty
        outcome = Outcome(actions, actions, valid, effective=valid, reward=0.0, penalty=penalty)
        observation = "\n\n".join(map(_as_text, new_messages))
        return Turn(observation, move.prompt, move.reply, move.text, outcome, move.call_starts)


def _comparable(message: ChatMessage) -> _Comparable:
    """Clients trim a reply's text, and write its calls' JSON anew."""
    text = message.text.strip() if message.role == "assistant" else message.text
    return message.role, text, list(map(json.loads, message.calls))


def _note_results(parent: _Call, new_messages: Sequence[ChatMessage]) -> None:
    """The first call that goes on from `parent` shows what its tool calls gave."""
    if parent.is_continued:
        return
    parent.is_continued = True
    results = tuple(message.text for message in new_messages if message.role == "tool")
    outcome = dataclasses.replace(
        parent.turn.outcome, results=results[: len(parent.turn.call_starts)]
    )
    parent.turn = dataclasses.replace(parent.turn, outcome=outcome)


def _as_text(message: ChatMessage) -> str:
    return f"{message.role}: " + "\n".join(filter(None, [message.text, *message.calls]))
