"""Gets a warm start's episodes from the oracle, or from a file in one of four formats.

Whatever can be played again is, in the training split and through the episode loop. Its tokens are
then those that RL will use, and a held-out task cannot come up.
"""

import glob
import itertools
import json
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from ragenv.chat.message import ChatRefused, Message, Prompt
from ragenv.console.progress import counting, progress
from ragenv.envs.textworld.env import TextWorldEnv
from ragenv.errors import UsageError, check_format_version
from ragenv.rollout import Ending, EnvStateManager, Episode, Turn
from ragenv.rollout.episode import Outcome, Reply
from ragenv.rollout.instance import Instance, Slot
from ragenv.rollout.loop import play_all
from ragenv.rollout.scripts import TokenPlayer, oracle, transcribe
from ragenv.rollout.state_manager import name_by_seed
from ragenv.rollout.storage import RecordReader
from ragenv.runtime.threads import run_async
from ragenv.splits import TEST_SEEDS
from ragenv.tasks.chats import CHAT_COLUMNS
from ragenv.tasks.problems import without_nulls
from ragenv.tasks.tables import TableRow, read_table, structured
from ragenv_train.play.environments import Environments
from ragenv_train.warm_start.chats import ChatReader, as_observation

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_ORACLE_SEED = 1 << 31  # Half a run's range away from the tasks that RL starts on.
_EPISODES_AT_ONCE = 64
_COLUMNS = (*CHAT_COLUMNS, "actions", "env_seed", "instance_id", "response")
_LOST = "no win within the limits of turn and context"
_HELD_OUT = "a validation or test task"
_NO_OUTCOME = Outcome((), (), 0, 0, 0.0, 0.0)


class _Replay(NamedTuple):
    """What it takes to play an episode again."""

    tag: str
    env_seed: int
    task_id: str | None
    actions: Sequence[str]
    texts: Sequence[str] = ()
    """The replies themselves, with their reasoning, if they are known."""
    summaries: Sequence[str | None] = ()
    """For each of those replies, any summary that was written before it."""


class Demonstrations:
    def __init__(self, envs: Environments, max_episodes: int) -> None:
        self._envs = envs
        self._tasks = envs.training
        self._max_episodes = max_episodes
        self._left_out: Counter[str] = Counter()

    def read(self, source: str) -> list[Episode]:
        """The won episodes of `source`, which is `oracle`, a file or a pattern of files."""
        self._left_out = Counter()
        if source == "oracle":
            offered, episodes = self._max_episodes, self._from_oracle()
        else:
            rows = [row for file in _files(source) for row in read_table(file, _COLUMNS).rows]
            offered, episodes = len(rows), self._from_file(rows)
        kept = [episode for episode in episodes if not self._is_held_out(episode)]
        self._left_out[_HELD_OUT] += len(episodes) - len(kept)
        causes = "; ".join(f"{cause}: {count}" for cause, count in self._left_out.items() if count)
        if not kept:
            raise UsageError(
                f"warm_start.source={source} gives nothing to learn from. All of its {offered} "
                f"episodes were left out ({causes})."
            )
        message = f"Warm start: {len(kept)} of {offered} episodes from {source}."
        logger.info("%s", f"{message} The rest were left out ({causes})." if causes else message)
        return kept

    def _is_held_out(self, episode: Episode) -> bool:
        pool = self._tasks.pools.get(episode.tag)
        if pool and pool.has_splits and not pool.takes_split and episode.env_seed in TEST_SEEDS:
            return True
        name = episode.task_id or name_by_seed(episode.tag, episode.env_seed)
        return self._envs.held_out.has_id(name)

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
        player = TokenPlayer(oracle, self._envs.context)
        played: list[Episode] = []
        with (
            EnvStateManager(settings.envs, stream, settings.turn, seed=settings.seed) as manager,
            progress("The oracle plays", wanted, "episodes") as playing,
        ):
            for round_index in range(math.ceil(wanted / stream.groups)):
                tasks = manager.tasks(round_index)[: wanted - len(played)]
                instances = manager.instances(round_index, dict(enumerate(tasks)))
                played += run_async(play_all(instances, player))
                playing.advance(len(instances))
        self._left_out[_LOST] += sum(not episode.success for episode in played)
        return [episode for episode in played if episode.success]

    def _from_file(self, rows: Sequence[TableRow]) -> list[Episode]:
        first = rows[0]
        if "turns" in first.values:
            reader = RecordReader()
            saved = [reader.episode(dict(row.values), row.place) for row in rows]
            won = [episode for episode in saved if episode.success]
            self._left_out["a lost episode"] += len(saved) - len(won)
            replays = list(map(self._saved_episode, self._first(won)))
        elif "instance_id" in first.values and "response" in first.values:
            games = self._first(rows)
            replays = list(self._games(games))
            self._left_out["not a training game of this run"] += max(len(games) - len(replays), 0)
        elif None not in (first.find("actions"), first.find("env_seed")):
            replays = list(map(self._demonstration, self._first(rows)))
        else:
            return list(self._chats(self._first(rows)))
        episodes = []
        with progress("Replaying", len(replays), "episodes") as replaying:
            for start in range(0, len(replays), _EPISODES_AT_ONCE):
                batch = replays[start : start + _EPISODES_AT_ONCE]
                episodes += self._play_again(batch)
                replaying.advance(len(batch))
        return episodes

    def _first(self, items: Sequence[T]) -> Sequence[T]:
        self._left_out["past warm_start.episodes"] += len(items[self._max_episodes :])
        return items[: self._max_episodes]

    def _saved_episode(self, episode: Episode) -> _Replay:
        actions = [action for turn in episode.turns for action in turn.outcome.executed]
        texts = [turn.text for turn in episode.turns]
        summaries = [turn.summary.text if turn.summary else None for turn in episode.turns]
        tag = self._tag(episode.tag)
        return _Replay(tag, episode.env_seed, episode.task_id, actions, texts, summaries)

    def _demonstration(self, row: TableRow) -> _Replay:
        """A row as `ragenv data --demonstrations` writes it."""
        if (version := row.find("format_version")) is not None:
            check_format_version(_whole_number(version), 1, row.place)
        seed, actions = _whole_number(row.find("env_seed")), structured(row.find("actions"))
        if not isinstance(seed, int) or not isinstance(actions, list):
            raise UsageError(
                f"{row.place}: env_seed must be a whole number, and actions a list in JSON."
            )
        return _Replay(self._tag(row.find("tag")), seed, row.find("task_id"), actions)

    def _games(self, rows: Sequence[TableRow]) -> Iterator[_Replay]:
        """meow-tea-taro's rows, which name a TextWorld game and give its commands."""
        for tag, pool in self._tasks.pools.items():
            with pool.borrow() as env:
                if not isinstance(env, TextWorldEnv):
                    continue
            for row in rows:
                prefix, number, response = map(row.find, ("task_prefix", "instance_id", "response"))
                if None in (prefix, response) or not str(number).isdigit():
                    raise row.missing("task_prefix, whole instance_id or response")
                if (seed := env.seed_of(prefix, int(number))) is not None:
                    commands = [command.strip() for command in str(response).split("<|im_end|>")]
                    yield _Replay(tag, seed, None, [command for command in commands if command])

    def _play_again(self, replays: Sequence[_Replay]) -> list[Episode]:
        """The replays that win. Replies in another dialect get a second try, as bare actions."""

        async def script(instance: Instance, _: int) -> str | Sequence[str]:
            replay, turns = replays[instance.slot.group], instance.turns
            if replay.texts:
                return replay.texts[min(len(turns), len(replay.texts) - 1)]
            done = sum(len(turn.outcome.executed) for turn in turns)
            return instance.game.portion(replay.actions[done:])

        def summary(instance: Instance) -> str | None:
            summaries, turn = replays[instance.slot.group].summaries, len(instance.turns)
            return summaries[turn] if turn < len(summaries) else None

        for tag, pool in self._tasks.pools.items():
            pool.prepare([replay.env_seed for replay in replays if replay.tag == tag])
        slots = [
            Slot(replay.tag, run_seed=0, round_index=0, group=n, member=0, env_seed=replay.env_seed)
            for n, replay in enumerate(replays)
        ]
        player = TokenPlayer(script, self._envs.context, summary)
        episodes = run_async(play_all(map(self._tasks.instance, slots), player))
        won, second_tries = [], []
        for replay, episode in zip(replays, episodes, strict=True):
            if replay.task_id not in (None, episode.task_id):
                self._left_out["its seed gives another task in this run"] += 1
            elif episode.success:
                won.append(episode)
            elif replay.texts:
                second_tries.append(replay._replace(texts=(), summaries=()))
            else:
                self._left_out[_LOST] += 1
        return won + self._play_again(second_tries) if second_tries else won

    def _chats(self, rows: Sequence[TableRow]) -> Iterator[Episode]:
        """Plain chats. They name no task, so one that quotes a held-out task is left out."""
        instance = self._tasks.instances(0, {0: self._tasks.tasks(0)[0]})[0]
        run_async(instance.reset())
        instance.close()
        game = instance.game
        reader = ChatReader(self._envs, rows)
        for row in counting("Reading", rows, "chats"):
            chat, is_held_out = reader.read(row)
            replies = sum(message.role == "assistant" for message in chat[1:])
            tools = _tools(game.tools, chat, row)
            renderer = self._envs.context.renderer(game.settings.context, tools is not None)
            try:
                turns = _turns(chat, transcribe(renderer, tuple(chat), tools or None))
            except ChatRefused as error:
                raise UsageError(f"{row.place}: {error}") from None
            if is_held_out:
                self._left_out[_HELD_OUT] += 1
            elif not replies:
                self._left_out["no message in the role assistant"] += 1
            elif not turns:
                self._left_out["longer than context.max_tokens"] += 1
            else:
                if len(turns) < replies:
                    logger.warning("%s is longer than context.max_tokens, and was cut.", row.place)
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


def _files(source: str) -> list[str]:
    """The files that a pattern such as `episodes/train-*.jsonl` matches, in the order of their names."""
    path = Path(source).expanduser()
    return [source] if path.exists() else sorted(glob.glob(str(path))) or [source]  # noqa: PTH207


def _turns(chat: Sequence[Message], tokens: Iterable[tuple[Prompt, Reply]]) -> tuple[Turn, ...]:
    """A turn's observation is the message before its reply. It counts as met in training."""
    pairs = itertools.pairwise(chat)
    seen = [before for before, message in pairs if message.role == "assistant"]
    return tuple(
        Turn(as_observation(message), prompt, reply, "", _NO_OUTCOME, images=message.images)
        for message, (prompt, reply) in zip(seen, tokens, strict=False)
    )


def _tools(
    of_env: tuple[str, ...] | None, chat: Sequence[Message], row: TableRow
) -> tuple[str, ...] | None:
    """A chat is shown the tools in its row's `tools`, or the environment's if it calls any."""
    has_calls = any(message.calls for message in chat)
    if of_env is None and not has_calls:
        return None
    listed = without_nulls(structured(row.find("tools")) or [])
    if not isinstance(listed, list) or not all(isinstance(tool, dict) for tool in listed):
        raise UsageError(f"{row.place}: tools must be a list of function schemas.")
    schemas = [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in listed
    ]
    tools = tuple(json.dumps(schema, ensure_ascii=False) for schema in schemas)
    return (of_env or ()) if has_calls and not tools else tools


def _whole_number(cell: object) -> object:
    """A CSV file holds every number as text."""
    return int(cell) if isinstance(cell, str) and cell.isdecimal() else cell
