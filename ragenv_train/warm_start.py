"""Supervised training before RL.

Whatever can be played again is, in the training split and through the episode loop, so its tokens
are those that RL will use and a held-out task cannot come up.
"""

import asyncio
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ragenv.errors import UsageError
from ragenv.rollout import Ending, EnvStateManager, Episode, Turn, read_episodes
from ragenv.rollout.agents import ScriptedTokenAgent, oracle, portion
from ragenv.rollout.episode import Outcome
from ragenv.rollout.instance import Instance, Slot
from ragenv.rollout.loop import play_all
from ragenv.rollout.rows import episode_rows
from ragenv.tasks.problems import read_chat
from ragenv.tasks.tables import TableRow, read_table
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.batch import About, Batch
from ragenv_train.learner.learner import Learner
from ragenv_train.player import Player
from ragenv_train.trainer import Trainer

logger = logging.getLogger(__name__)

_OWN_SEEDS = 1 << 31  # Half a run's range away from the tasks that RL starts on.
_AT_ONCE = 64
_NOTHING = Outcome((), (), 0, 0, 0.0, 0.0)


class _Replay(NamedTuple):
    tag: str
    env_seed: int
    task_id: str | None
    actions: Sequence[str]
    texts: Sequence[str] = ()
    """The replies themselves, with their reasoning, if they are known."""


def warm_start(trainer: Trainer, settings: RunSettings) -> dict[str, float]:
    own = settings.warm_start
    sources = _Sources(trainer.player, settings)
    episodes = [episode for source in own.source for episode in sources.episodes(source)]
    per_epoch = math.ceil(len(episodes) / own.batch_episodes)
    rng, steps = np.random.default_rng([settings.seed, 0]), own.epochs * per_epoch
    orders = (np.array_split(rng.permutation(len(episodes)), per_epoch) for _ in range(own.epochs))
    losses = []
    with tqdm(itertools.chain.from_iterable(orders), "Warm start", steps, disable=None) as bar:
        for step, chosen in enumerate(bar, start=1):
            rows = [
                row
                for number, index in enumerate(chosen)
                for row in episode_rows(
                    number, episodes[index], [0.0] * len(episodes[index].turns), "replies"
                )
            ]
            batch = Batch(rows, [About(0)] * len(chosen))
            losses.append(trainer.change(0, Learner.imitate, batch, step, steps))
            bar.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
            if bar.disable and not step % max(1, steps // 10):
                logger.info("warm start %d/%d: loss %.3f", step, steps, losses[-1])
    last = losses[-max(1, steps // 10) :]
    return {"episodes": len(episodes), "first_loss": losses[0], "loss": sum(last) / len(last)}


class _Sources:
    def __init__(self, player: Player, settings: RunSettings) -> None:
        self._player, self._settings, self._most = player, settings, settings.warm_start.episodes

    def episodes(self, source: str) -> list[Episode]:
        offered, episodes = self._from_oracle() if source == "oracle" else self._from_file(source)
        kept = [
            episode
            for episode in episodes
            if episode.task_id not in self._player.val.first_observations
        ]
        if not kept:
            raise UsageError(
                f"warm_start.source={source} gives nothing to learn from: none of its {offered} "
                "episodes is a win on a training task, within the limits of turn and context."
            )
        why = " The rest are no wins on training tasks, or are past warm_start.episodes."
        why *= len(kept) < offered
        logger.info("Warm start: %d of %d episodes from %s.%s", len(kept), offered, source, why)
        return kept

    def _from_oracle(self) -> tuple[int, list[Episode]]:
        settings, stream = self._settings, self._settings.train
        times = math.ceil(min(self._most, _AT_ONCE) / stream.groups)
        changes = {"group_size": 1, "groups": stream.groups * times, "first_seed": _OWN_SEEDS}
        shares = stream.n_groups and [count * times for count in stream.n_groups]
        stream = stream.updated({**changes, "n_groups": shares})
        agent, won = ScriptedTokenAgent(oracle, self._player.context), list[Episode]()
        with EnvStateManager(settings.envs, stream, settings.turn, seed=settings.seed) as manager:
            for step in range(math.ceil(self._most / stream.groups)):
                instances = manager.instances(step)[: self._most - step * stream.groups]
                won += (e for e in asyncio.run(play_all(instances, agent)) if e.success)
        return self._most, won

    def _from_file(self, name: str) -> tuple[int, list[Episode]]:
        rows = read_table(name).rows
        if "turns" in rows[0].values:
            won = [episode for episode in read_episodes(name) if episode.success]
            replays = [
                _Replay(
                    self._tag(episode.tag), episode.env_seed, episode.task_id,
                    [action for turn in episode.turns for action in turn.outcome.executed],
                    [turn.text for turn in episode.turns],
                )
                for episode in won[: self._most]
            ]  # fmt: skip
        elif "instance_id" in rows[0].values and "response" in rows[0].values:
            replays = list(self._games(rows[: self._most]))
        elif "actions" in rows[0].values and "env_seed" in rows[0].values:
            replays = [self._demonstration(row) for row in rows[: self._most]]
        else:
            return len(rows), list(self._chats(rows[: self._most]))
        return len(rows), [
            e
            for at in range(0, len(replays), _AT_ONCE)
            for e in self._played(replays[at : at + _AT_ONCE])
        ]

    def _demonstration(self, row: TableRow) -> _Replay:
        if (version := row.find("format_version")) not in (None, 1):
            raise UsageError(
                f"{row.place} has format version {version!r}; upgrade ragenv to read it."
            )
        seed, actions = row.find("env_seed"), row.find("actions")
        if not isinstance(seed, int) or not isinstance(actions, list):
            raise UsageError(f"{row.place}: env_seed must be a whole number, and actions a list.")
        return _Replay(self._tag(row.find("tag")), seed, row.find("task_id"), actions)

    def _games(self, rows: Sequence[TableRow]) -> Iterator[_Replay]:
        """meow-tea-taro's rows name a TextWorld game, and give its commands."""
        for tag, pool in self._player.train.pools.items():
            env = pool.acquire()
            pool.release(env)
            for row in rows if hasattr(env.unwrapped, "seed_of") else ():
                prefix, number, response = map(row.find, ("task_prefix", "instance_id", "response"))
                if None in (prefix, response) or not str(number).isdigit():
                    raise row.missing("task_prefix, whole instance_id or response")
                if (seed := env.get_wrapper_attr("seed_of")(prefix, int(number))) is not None:
                    commands = filter(None, map(str.strip, str(response).split("<|im_end|>")))
                    yield _Replay(tag, seed, None, list(commands))

    def _played(self, replays: Sequence[_Replay]) -> list[Episode]:
        """The wins. Replies that were written in another dialect are then tried as bare actions."""

        async def script(instance: Instance, turns: Sequence[Turn], _: int) -> str | Sequence[str]:
            replay = replays[instance.slot.group]
            if replay.texts:
                return replay.texts[min(len(turns), len(replay.texts) - 1)]
            return portion(instance, replay.actions[sum(len(t.outcome.executed) for t in turns) :])

        manager = self._player.train
        for tag, pool in manager.pools.items():
            pool.prepare([replay.env_seed for replay in replays if replay.tag == tag])
        slots = (Slot(replay.tag, 0, 0, n, 0, replay.env_seed) for n, replay in enumerate(replays))
        agent = ScriptedTokenAgent(script, self._player.context)
        episodes = asyncio.run(play_all(map(manager.instance, slots), agent))
        same = [
            (r, e) for r, e in zip(replays, episodes, strict=True) if r.task_id in (None, e.task_id)
        ]
        again = [replay._replace(texts=()) for replay, e in same if replay.texts and not e.success]
        return [episode for _, episode in same if episode.success] + (
            self._played(again) if again else []
        )

    def _chats(self, rows: Sequence[TableRow]) -> Iterator[Episode]:
        """A chat names no task, so one that quotes a validation task's opening is left out."""
        instance = self._player.train.instances(0)[0]
        asyncio.run(instance.reset())
        instance.release()
        prompter = self._player.context.prompter(instance.situations[0].briefing)
        for row in rows:
            chat = read_chat(row)
            asked = next((text for role, text in chat if role == "user"), "")
            if not any(
                opening in asked for opening in self._player.val.first_observations.values()
            ):
                turns = tuple(
                    Turn("", prompt, reply, "", _NOTHING)
                    for prompt, reply in prompter.transcribe(chat)
                )
                if turns:
                    yield Episode(
                        "", 0, 0, 0, row.find("task_id"), "", turns, "", Ending.TERMINATED, True
                    )

    def _tag(self, tag: object) -> str:
        tags = self._player.train.pools
        if tag not in tags and len(tags) > 1:
            raise UsageError(
                f"warm_start.source has the tag {tag}, and training has {', '.join(tags)}."
            )
        return str(tag) if tag in tags else next(iter(tags))
