"""Who makes an episode's moves: a sampler, or a script such as the oracle."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, runtime_checkable

from ragenv.chat.call_formats import CallFormat
from ragenv.chat.dialects import Demand, Dialect
from ragenv.config import ContextSettings
from ragenv.rollout.chat import Answer, ChatRequest, ModelCall, read_reply, scripted_reply
from ragenv.rollout.context import ContextManager
from ragenv.rollout.conversation import Conversation, make_conversation
from ragenv.rollout.episode import Move, Prompt, Reply, Stop, Turn
from ragenv.rollout.instance import Instance
from ragenv.rollout.prompter import Prompter
from ragenv.rollout.sampling import Sampler, Sampling
from ragenv.rollout.situation import Briefing

Script = Callable[[Instance, Sequence[Turn], int], Awaitable[str | Sequence[str]]]
"""(instance, turns so far, seed) -> the next reply's text, or its actions."""


class Player(Protocol):
    async def move(self, instance: Instance, turns: Sequence[Turn], seed: int) -> Move | None:
        """The reply to `instance.situations`; None if there is no room for one."""
        ...

    async def answer(self, instance: Instance, turns: Sequence[Turn], call: ModelCall) -> Answer:
        """The reply to a call that the user's own agent makes to the model."""
        ...


@runtime_checkable
class CountsTokens(Protocol):
    """An `Player` that has the model's tokenizer."""

    def count_tokens(self, call: ModelCall) -> int:
        """The length of the prompt for this call."""
        ...


class SamplingPlayer:
    """Asks a sampler for each reply."""

    def __init__(self, context: ContextManager, sampler: Sampler, sampling: Sampling) -> None:
        self._context, self._sampler, self._sampling = context, sampler, sampling

    async def move(self, instance: Instance, turns: Sequence[Turn], seed: int) -> Move | None:
        situations = instance.situations
        prompter = _prompter_for(instance, self._context)
        prepared = prompter.request(situations, turns, self._sampling, seed, instance.slot.group)
        if prepared is None:
            return None
        prompt, request = prepared
        reply = await self._sampler.sample(request)
        return prompter.read(prompt, reply, situations[-1], turns)

    async def answer(self, instance: Instance, turns: Sequence[Turn], call: ModelCall) -> Answer:
        prompter = self._context.prompter(call.briefing)
        prompt, request = prompter.chat_request(call, self._sampling, instance.slot.group)
        return prompter.chat_answer(call, prompt, await self._sampler.sample(request))

    def count_tokens(self, call: ModelCall) -> int:
        return len(self._context.prompter(call.briefing).chat_prompt(call).ids)


class ScriptedTokenAgent:
    """Follows a script in the very tokens that a sampler would have seen and produced."""

    def __init__(self, script: Script, context: ContextManager) -> None:
        self._script, self._context = script, context

    async def move(self, instance: Instance, turns: Sequence[Turn], seed: int) -> Move | None:
        situations = instance.situations
        prompter = _prompter_for(instance, self._context)
        if (prepared := prompter.request(situations, turns, Sampling(), seed)) is None:
            return None
        prompt, request = prepared
        content = await self._script(instance, turns, seed)
        reply = prompter.encode_reply(content, request, len(turns))
        return prompter.read(prompt, reply, situations[-1], turns)

    async def answer(self, instance: Instance, turns: Sequence[Turn], call: ModelCall) -> Answer:
        prompter = self._context.prompter(call.briefing)
        prompt, request = prompter.chat_request(call, Sampling())
        content = await self._script(instance, turns, call.seed)
        reply = prompter.encode_chat_reply(content, call.request, request)
        return prompter.chat_answer(call, prompt, reply)

    def count_tokens(self, call: ModelCall) -> int:
        return len(self._context.prompter(call.briefing).chat_prompt(call).ids)


class TextAgent:
    """Follows a script with no tokenizer, so its turns hold no ids."""

    def __init__(self, script: Script, settings: ContextSettings) -> None:
        self._script, self._settings = script, settings

    def conversation(self, briefing: Briefing) -> Conversation:
        return make_conversation(self._settings.updated(briefing.context), briefing)

    async def move(self, instance: Instance, turns: Sequence[Turn], seed: int) -> Move:
        situation = instance.situations[-1]
        dialect = self.conversation(situation.briefing).dialect
        content = await self._script(instance, turns, seed)
        text = content if isinstance(content, str) else dialect.write(content)
        return text_move(text, Stop.END_TOKEN, dialect, situation.demand)

    async def answer(self, instance: Instance, turns: Sequence[Turn], call: ModelCall) -> Answer:
        content = await self._script(instance, turns, call.seed)
        dialect = self.conversation(call.briefing).dialect
        text = scripted_reply(content, call.request, dialect)
        return text_answer(text, Stop.END_TOKEN, call.request, dialect.think)


def _prompter_for(instance: Instance, context: ContextManager) -> Prompter:
    """The instance is told how much of an observation the prompter will ever show."""
    prompter = context.prompter(instance.briefing)
    instance.kept_characters = prompter.kept_characters
    return prompter


def text_move(text: str, stop: Stop, dialect: Dialect, demand: Demand) -> Move:
    """The move of an agent that has no tokenizer. It holds no ids, so every call starts at 0."""
    actions, call_starts = dialect.read(text, demand, cut_off=stop is Stop.LENGTH)
    prompt = Prompt((), continues=False, observed=0)
    return Move(prompt, Reply((), (), stop), text, actions, (0,) * len(call_starts))


def text_answer(text: str, stop: Stop, request: ChatRequest, think: bool) -> Answer:
    """As `text_move`, for a call that the user's own agent made."""
    reply = read_reply(text, stop, request, CallFormat(), think)
    prompt = Prompt((), continues=False, observed=0)
    move = Move(prompt, Reply((), (), stop), text, reply.calls, (0,) * len(reply.calls))
    return Answer(move, reply)


async def oracle(instance: Instance, turns: Sequence[Turn], seed: int) -> Sequence[str]:
    return portion(instance, await instance.solve() or [])


def portion(instance: Instance, actions: Sequence[str]) -> Sequence[str]:
    """As many of `actions` as fit in a turn.

    With tools that is one, as the next may need its result. For the user's own agent it is one too,
    as each is the whole reply to a call.
    """
    briefing = instance.situations[-1].briefing
    is_one = briefing.tools is not None or instance.has_own_agent
    return actions[: 1 if is_one else briefing.actions_per_turn]
