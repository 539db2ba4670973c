"""The episode loop: one coroutine per episode, none of which waits for another's turn."""

import asyncio
import hashlib
import itertools
from collections.abc import Iterable, Iterator

from ragenv.errors import Outage
from ragenv.rollout.context import ContextManager
from ragenv.rollout.episode import Ending, Episode, Stop, Turn, with_added
from ragenv.rollout.instance import Instance, Slot
from ragenv.rollout.players import Player, SamplingPlayer
from ragenv.rollout.recording import Recording
from ragenv.rollout.sampling import Sampler, Sampling
from ragenv.rollout.state_manager import EnvStateManager
from ragenv.user.metrics import collect_metrics


async def play(
    manager: EnvStateManager,
    context: ContextManager,
    sampler: Sampler,
    *,
    step: int = 0,
    sampling: Sampling | None = None,
) -> list[Episode]:
    """Play all the groups of one step. The episodes come back group by group."""
    agent = SamplingPlayer(context, sampler, sampling or Sampling())
    return await play_all(manager.instances(step), agent)


async def play_all(instances: Iterable[Instance], agent: Player) -> list[Episode]:
    episodes = [asyncio.ensure_future(play_one(instance, agent)) for instance in instances]
    try:
        return await asyncio.gather(*episodes)
    finally:
        for episode in episodes:
            episode.cancel()
        await asyncio.gather(*episodes, return_exceptions=True)


async def play_one(instance: Instance, agent: Player) -> Episode:
    slot = instance.slot
    turns: list[Turn] = []
    error = None
    try:
        with collect_metrics() as logged:
            await instance.reset()
            if instance.has_own_agent:
                await _record_own_agent(instance, agent, turns)
            else:
                await _play_turns(instance, agent, turns)
    except Outage as failure:
        instance.ending = Ending.ERROR
        error = str(failure)
    finally:
        instance.release()
    if turns and instance.closing_penalty:
        turns[-1] = with_added(turns[-1], penalty=instance.closing_penalty)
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
        success=instance.success and error is None,
        error=error,
        metrics=logged.result() | instance.metrics,
        final_picture=instance.picture,
        reference_answer=instance.reference_answer,
        seat=instance.seat,
    )


async def _play_turns(instance: Instance, agent: Player, turns: list[Turn]) -> None:
    """Play to the end. Each turn is added to `turns` at once, so that a failure loses none."""
    seeds = _turn_seeds(instance.slot)
    await instance.wait_for_turn()
    while instance.ending is None:
        observation, picture = instance.observation, instance.picture
        move = await agent.move(instance, turns, next(seeds))
        if move is None:
            instance.ending = Ending.CONTEXT_LIMIT
            break
        outcome = await instance.act(move.actions, move.reply.stop is Stop.LENGTH, move.text)
        call_starts = move.call_starts[: len(outcome.executed)]
        turns.append(
            Turn(observation, move.prompt, move.reply, move.text, outcome, call_starts, picture)
        )
        if reward := await instance.wait_for_turn():
            turns[-1] = with_added(turns[-1], reward=reward)
    await instance.finish()


async def _record_own_agent(instance: Instance, model: Player, turns: list[Turn]) -> None:
    """Let the user's own agent play. Its calls to the model become the turns."""
    recording = Recording(instance, model)
    try:
        score = await instance.run_own_agent(recording)
    finally:
        recording.close()
        turns += recording.turns()
    if turns:
        turns[-1] = with_added(turns[-1], reward=score)


def _turn_seeds(slot: Slot) -> Iterator[int]:
    place = f"{slot.run_seed},{slot.round_index},{slot.group},{slot.member},"
    of_episode = hashlib.blake2b(place.encode(), digest_size=8)
    for turn in itertools.count():
        of_turn = of_episode.copy()
        of_turn.update(b"%d" % turn)
        yield int.from_bytes(of_turn.digest()) >> 1
