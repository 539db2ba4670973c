"""The episode loop: one coroutine per episode, none of which waits for another's turn."""

import asyncio
import hashlib

from ragenv.rollout.context import ContextManager
from ragenv.rollout.episode import Ending, Episode, Stop, Turn
from ragenv.rollout.instance import EnvFailure, Instance, Slot
from ragenv.rollout.sampling import Sampler
from ragenv.rollout.state_manager import EnvStateManager


async def play(
    manager: EnvStateManager,
    context: ContextManager,
    sampler: Sampler,
    *,
    step: int = 0,
    temperature: float = 1.0,
) -> list[Episode]:
    """Play all the groups of one step. The episodes come back group by group."""
    episodes = [
        asyncio.ensure_future(_play_one(instance, context, sampler, temperature))
        for instance in manager.instances(step)
    ]
    try:
        return await asyncio.gather(*episodes)
    finally:
        for episode in episodes:
            episode.cancel()
        await asyncio.gather(*episodes, return_exceptions=True)


async def _play_one(
    instance: Instance, context: ContextManager, sampler: Sampler, temperature: float
) -> Episode:
    slot = instance.slot
    turns: list[Turn] = []
    situations = []
    error = None
    try:
        await instance.reset()
        while instance.ending is None:
            situations.append(instance.situation)
            asked = context.request(situations, turns, temperature, _turn_seed(slot, len(turns)))
            if asked is None:
                instance.ending = Ending.CONTEXT_LIMIT
                break
            prompt, request = asked
            reply = await sampler.sample(request)
            text, actions = context.parse(reply)
            outcome = await instance.act(actions, cut_off=reply.stop is Stop.LENGTH)
            turns.append(Turn(situations[-1].observation, prompt, reply, text, outcome))
    except EnvFailure as failure:
        error = str(failure)
    finally:
        instance.release()
    assert instance.ending is not None
    return Episode(
        tag=slot.tag,
        group=slot.group,
        member=slot.member,
        env_seed=slot.env_seed,
        task_id=instance.task_id,
        instructions=instance.instructions,
        turns=tuple(turns),
        final_observation=instance.observation,
        ending=instance.ending,
        success=instance.success,
        error=error,
    )


def _turn_seed(slot: Slot, turn: int) -> int:
    place = f"{slot.run_seed},{slot.step},{slot.group},{slot.member},{turn}"
    return int.from_bytes(hashlib.blake2b(place.encode(), digest_size=8).digest()) >> 1
