"""The episode loop: one coroutine per episode, none of which waits for another's turn."""

import abc
import asyncio
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

from ragenv.chat import calls
from ragenv.chat.dialects import CodeFences
from ragenv.chat.message import ContextFull, ImageRefused
from ragenv.errors import Outage
from ragenv.rollout.context import ContextManager
from ragenv.rollout.conversation import Conversation
from ragenv.rollout.episode import Ending, Episode, Stop, Turn, with_added
from ragenv.rollout.history import History
from ragenv.rollout.instance import Instance, Slot
from ragenv.rollout.model import Completion, Model
from ragenv.rollout.players import Player, SamplingPlayer
from ragenv.rollout.sampling import Sampler, Sampling
from ragenv.rollout.state_manager import EnvStateManager
from ragenv.user.metrics import collect_metrics


class OwnLoop(abc.ABC):
    """An environment that calls the model by itself, as the user's own agent does."""

    @abc.abstractmethod
    async def play_turns(self, instance: Instance, model: Model) -> None:
        """Play to the end. Add each reply to `instance.turns`, and set the game's `ending`."""


async def play(
    manager: EnvStateManager,
    context: ContextManager,
    sampler: Sampler,
    *,
    step: int = 0,
    sampling: Sampling | None = None,
) -> list[Episode]:
    """Play all the groups of one step. The episodes come back group by group."""
    player = SamplingPlayer(context, sampler, sampling or Sampling())
    return await play_all(manager.instances(step), player)


async def play_all(instances: Iterable[Instance], player: Player) -> list[Episode]:
    episodes = [asyncio.ensure_future(play_one(each, player)) for each in instances]
    try:
        return await asyncio.gather(*episodes)
    finally:
        for episode in episodes:
            episode.cancel()
        await asyncio.gather(*episodes, return_exceptions=True)


async def play_one(instance: Instance, player: Player) -> Episode:
    game, slot, turns = instance.game, instance.slot, instance.turns
    error = None
    try:
        with collect_metrics() as logged:
            await instance.reset()
            model = player.model_for(instance)
            if isinstance(game.env, OwnLoop):
                await game.env.play_turns(instance, model)
            else:
                await _play_turns(instance, model)
            if (penalty := await instance.call(game.finish)) and turns:
                turns[-1] = with_added(turns[-1], penalty=penalty)
    except Outage as failure:
        game.ending, error = Ending.ERROR, str(failure)
    finally:
        instance.close()
    assert game.ending is not None
    return Episode(
        tag=slot.tag,
        group=slot.group,
        member=slot.member,
        env_seed=slot.env_seed,
        task_id=game.task_id,
        instructions=game.instructions,
        turns=tuple(turns),
        final_observation=game.observation,
        ending=game.ending,
        success=game.success and error is None,
        error=error,
        metrics=logged.result() | game.metrics,
        final_picture=game.picture,
        reference_answer=game.reference_answer,
        seat=game.seat,
        final_images=game.new_images,
    )


async def _play_turns(instance: Instance, model: Model) -> None:
    """Play to the end. Each turn is recorded at once, so that a failure loses none."""
    game, turns = instance.game, instance.turns
    game.kept_characters = model.kept_characters
    history = History(Conversation(game, turns, model))
    is_one_message = model.format.spliced and isinstance(model.format.dialect, CodeFences)
    seeds = _turn_seeds(instance.slot)
    await instance.wait_for_other_seats()
    while game.ending is None:
        observation, images, picture = game.observation, game.new_images, game.picture
        try:
            completion, prompt, follows_cut, summary = await history.reply(next(seeds))
        except ContextFull:
            game.ending = Ending.CONTEXT_LIMIT
            break
        except ImageRefused as error:  # A model can ask a tool for such an image at any step.
            raise Outage(str(error)) from None

        reply, text, choices = completion.reply, completion.text, completion.choices
        actions = _whole_answer(completion, turns) if is_one_message else completion.actions
        outcome = await instance.call(game.play, actions, reply.stop is Stop.LENGTH, text)
        call_starts = completion.call_starts[: len(outcome.executed)]
        record = (observation, prompt, reply, text, outcome, call_starts, picture)
        turns.append(
            Turn(*record, choices=choices, follows_cut=follows_cut, summary=summary, images=images)
        )
        if instance.seats and (reward := await instance.wait_for_other_seats()):
            turns[-1] = with_added(turns[-1], reward=reward)


def _whole_answer(completion: Completion, turns: Sequence[Turn]) -> tuple[str, ...]:
    """The reply's actions, where code's output is spliced in.

    The model then writes one long message in several replies, and its final answer is all of them.
    """
    actions = completion.actions
    if actions and not calls.is_call(actions[0]):
        return ("\n".join([*(turn.text for turn in turns), actions[0]]),)
    return actions


def _turn_seeds(slot: Slot) -> Iterator[int]:
    of_episode = hashlib.blake2b(f"{slot.place},".encode(), digest_size=8)
    for turn in itertools.count():
        of_turn = of_episode.copy()
        of_turn.update(b"%d" % turn)
        yield int.from_bytes(of_turn.digest()) >> 1
