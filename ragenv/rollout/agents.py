"""Who makes an episode's moves: a sampler, or a script such as the oracle."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from ragenv.config import ContextSettings
from ragenv.rollout.context import ContextManager
from ragenv.rollout.conversation import Conversation, make_conversation
from ragenv.rollout.episode import Move, Prompt, Reply, Stop, Turn
from ragenv.rollout.instance import Instance
from ragenv.rollout.sampling import Sampler, Sampling
from ragenv.rollout.situation import Briefing

Script = Callable[[Instance, Sequence[Turn], int], Awaitable[str | Sequence[str]]]
"""(instance, turns so far, seed) -> the next reply's text, or its actions."""

NO_PROMPT = Prompt((), False, 0)


class Agent(Protocol):
    async def move(self, instance: Instance, turns: Sequence[Turn], seed: int) -> Move | None:
        """The reply to `instance.situations`; None if there is no room for one."""
        ...


class SamplingAgent:
    def __init__(self, context: ContextManager, sampler: Sampler, sampling: Sampling) -> None:
        self._context, self._sampler, self._sampling = context, sampler, sampling

    async def move(self, instance: Instance, turns: Sequence[Turn], seed: int) -> Move | None:
        situations = instance.situations
        prompter = self._context.prompter(situations[0].briefing)
        asked = prompter.request(situations, turns, self._sampling, seed, instance.slot.group)
        if asked is None:
            return None
        reply = await self._sampler.sample(asked[1])
        return prompter.read(asked[0], reply, situations[-1].demand, turns)


class ScriptedTokenAgent:
    """Follows a script in the very tokens that a sampler would have seen and produced."""

    def __init__(self, script: Script, context: ContextManager) -> None:
        self._script, self._context = script, context

    async def move(self, instance: Instance, turns: Sequence[Turn], seed: int) -> Move | None:
        situations = instance.situations
        prompter = self._context.prompter(situations[0].briefing)
        if (asked := prompter.request(situations, turns, Sampling(), seed)) is None:
            return None
        reply = prompter.encode_reply(
            await self._script(instance, turns, seed), asked[1], len(turns)
        )
        return prompter.read(asked[0], reply, situations[-1].demand, turns)


class TextAgent:
    """Follows a script with no tokenizer, so its turns hold no ids."""

    def __init__(self, script: Script, settings: ContextSettings) -> None:
        self._script, self._settings = script, settings

    def conversation(self, briefing: Briefing) -> Conversation:
        return make_conversation(self._settings.updated(briefing.context), briefing)

    async def move(self, instance: Instance, turns: Sequence[Turn], seed: int) -> Move:
        situation = instance.situations[-1]
        dialect = self.conversation(situation.briefing).dialect
        said = await self._script(instance, turns, seed)
        text = said if isinstance(said, str) else dialect.write(said)
        actions, starts = dialect.read(text, situation.demand, False)
        return Move(NO_PROMPT, Reply((), (), Stop.END_TOKEN), text, actions, (0,) * len(starts))


async def oracle(instance: Instance, turns: Sequence[Turn], seed: int) -> Sequence[str]:
    return portion(instance, await instance.solve() or [])


def portion(instance: Instance, actions: Sequence[str]) -> Sequence[str]:
    """As many of `actions` as one turn takes. A call waits for its result."""
    briefing = instance.situations[-1].briefing
    return actions[: briefing.actions_per_turn if briefing.tools is None else 1]
