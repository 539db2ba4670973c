"""Gets a warm start's episodes from the oracle, or from a file in one of four formats.

Whatever can be played again is, in the training split and through the episode loop. Its tokens are
then those that RL will use, and a held-out task cannot come up.
"""

import asyncio
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ragenv.errors import UsageError, check_format_version
from ragenv.rollout import Ending, EnvStateManager, Episode, Turn, read_episodes
from ragenv.rollout.agents import ScriptedTokenAgent, oracle, portion
from ragenv.rollout.episode import Outcome
from ragenv.rollout.instance import Instance, Slot
from ragenv.rollout.loop import play_all
from ragenv.tasks.problems import read_chat
from ragenv.tasks.tables import TableRow, read_table
from ragenv_train.sources.environments import Environments

logger = logging.getLogger(__name__)

_FIRST_ORACLE_SEED = 1 << 31  # Half a run's range away from the tasks that RL starts on.
_EPISODES_AT_ONCE = 64
_NO_OUTCOME = Outcome((), (), 0, 0, 0.0, 0.0)


class _Replay(NamedTuple):
    """What it takes to play an episode again."""

    tag: str
    env_seed: int
    task_id: str | None
    actions: Sequence[str]
    texts: Sequence[str] = ()
    """The replies themselves, with their reasoning, if they are known."""


class Demonstrations:
    def __init__(self, envs: Environments, max_episodes: int) -> None:
        self._envs = envs
        self._tasks = envs.training.manager
        self._max_episodes = max_episodes

    def read(self, source: str) -> list[Episode]:
        """The won episodes of `source`, which is `oracle` or a file, without validation tasks."""
        if source == "oracle":
            offered, episodes = self._max_episodes, self._from_oracle()
        else:
            rows = read_table(source).rows
            offered, episodes = len(rows), self._from_file(source, rows[: self._max_episodes])
        kept = [episode for episode in episodes if episode.task_id not in self._envs.held_out]
        if not kept:
            raise UsageError(
                f"warm_start.source={source} gives nothing to learn from: none of its {offered} "
                "episodes is a win on a training task, within the limits of turn and context."
            )
        message = f"Warm start: {len(kept)} of {offered} episodes from {source}."
        if len(kept) < offered:
            message += " The rest are no wins on training tasks, or are past warm_start.episodes."
        logger.info("%s", message)
        return kept

    def _from_oracle(self) -> list[Episode]:
        settings, wanted = self._envs.settings, self._max_episodes
        # A round holds a whole number of training steps' tasks, so each tag keeps its share.
        one_step = settings.oracle_stream
        times = math.ceil(min(wanted, _EPISODES_AT_ONCE) / one_step.groups)
        shares = one_step.n_groups
        stream = one_step.updated(
            {
                "group_size": 1,
                "groups": one_step.groups * times,
                "n_groups": [count * times for count in shares] if shares else None,
                "first_seed": _FIRST_ORACLE_SEED,
            }
        )
        agent = ScriptedTokenAgent(oracle, self._envs.context)
        played: list[Episode] = []
        with EnvStateManager(settings.envs, stream, settings.turn, seed=settings.seed) as manager:
            for round_index in range(math.ceil(wanted / stream.groups)):
                instances = manager.instances(round_index)[: wanted - round_index * stream.groups]
                played += asyncio.run(play_all(instances, agent))
        return [episode for episode in played if episode.success]

    def _from_file(self, name: str, rows: Sequence[TableRow]) -> list[Episode]:
        columns = rows[0].values
        if "turns" in columns:
            won = [episode for episode in read_episodes(name) if episode.success]
            replays = [self._saved_episode(episode) for episode in won[: self._max_episodes]]
        elif "instance_id" in columns and "response" in columns:
            replays = list(self._games(rows))
        elif "actions" in columns and "env_seed" in columns:
            replays = [self._demonstration(row) for row in rows]
        else:
            return list(self._chats(rows))
        episodes = []
        for start in range(0, len(replays), _EPISODES_AT_ONCE):
            episodes += self._play_again(replays[start : start + _EPISODES_AT_ONCE])
        return episodes

    def _saved_episode(self, episode: Episode) -> _Replay:
        actions = [action for turn in episode.turns for action in turn.outcome.executed]
        texts = [turn.text for turn in episode.turns]
        return _Replay(self._tag(episode.tag), episode.env_seed, episode.task_id, actions, texts)

    def _demonstration(self, row: TableRow) -> _Replay:
        """A row as `ragenv data --demonstrations` writes it."""
        if (version := row.find("format_version")) is not None:
            check_format_version(version, 1, row.place)
        seed, actions = row.find("env_seed"), row.find("actions")
        if not isinstance(seed, int) or not isinstance(actions, list):
            raise UsageError(f"{row.place}: env_seed must be a whole number, and actions a list.")
        return _Replay(self._tag(row.find("tag")), seed, row.find("task_id"), actions)

    def _games(self, rows: Sequence[TableRow]) -> Iterator[_Replay]:
        """meow-tea-taro's rows, which name a TextWorld game and give its commands."""
        for tag, pool in self._tasks.pools.items():
            env = pool.acquire()
            pool.release(env)
            seed_of = getattr(env.unwrapped, "seed_of", None)
            if seed_of is None:
                continue
            for row in rows:
                prefix, number, response = map(row.find, ("task_prefix", "instance_id", "response"))
                if None in (prefix, response) or not str(number).isdigit():
                    raise row.missing("task_prefix, whole instance_id or response")
                if (seed := seed_of(prefix, int(number))) is not None:
                    commands = [command.strip() for command in str(response).split("<|im_end|>")]
                    yield _Replay(tag, seed, None, [command for command in commands if command])

    def _play_again(self, replays: Sequence[_Replay]) -> list[Episode]:
        """The replays that win. Replies in another dialect get a second try, as bare actions."""

        async def script(instance: Instance, turns: Sequence[Turn], _: int) -> str | Sequence[str]:
            replay = replays[instance.slot.group]
            if replay.texts:
                return replay.texts[min(len(turns), len(replay.texts) - 1)]
            done = sum(len(turn.outcome.executed) for turn in turns)
            return portion(instance, replay.actions[done:])

        for tag, pool in self._tasks.pools.items():
            pool.prepare([replay.env_seed for replay in replays if replay.tag == tag])
        slots = [
            Slot(replay.tag, run_seed=0, round_index=0, group=n, member=0, env_seed=replay.env_seed)
            for n, replay in enumerate(replays)
        ]
        agent = ScriptedTokenAgent(script, self._envs.context)
        episodes = asyncio.run(play_all(map(self._tasks.instance, slots), agent))
        won, second_tries = [], []
        for replay, episode in zip(replays, episodes, strict=True):
            if replay.task_id not in (None, episode.task_id):
                continue  # Its seed gives another task in this run.
            if episode.success:
                won.append(episode)
            elif replay.texts:
                second_tries.append(replay._replace(texts=()))
        return won + self._play_again(second_tries) if second_tries else won

    def _chats(self, rows: Sequence[TableRow]) -> Iterator[Episode]:
        """Plain chats. They name no task, so one that quotes a validation task is left out."""
        instance = self._tasks.instances(0)[0]
        asyncio.run(instance.reset())
        instance.release()
        prompter = self._envs.context.prompter(instance.situations[0].briefing)
        for row in rows:
            chat = read_chat(row)
            question = next((text for role, text in chat if role == "user"), "")
            if any(observation in question for observation in self._envs.held_out.values()):
                continue
            replies = prompter.transcribe(chat)
            turns = tuple(Turn("", prompt, reply, "", _NO_OUTCOME) for prompt, reply in replies)
            if turns:
                task_id = row.find("task_id")
                yield Episode("", 0, 0, 0, task_id, "", turns, "", Ending.TERMINATED, success=True)

    def _tag(self, tag: object) -> str:
        """The run's tag for a stored one. A run with one environment takes any."""
        tags = self._tasks.pools
        if tag in tags:
            return str(tag)
        if len(tags) > 1:
            raise UsageError(
                f"warm_start.source has the tag {tag}, and training has {', '.join(tags)}."
            )
        return next(iter(tags))
