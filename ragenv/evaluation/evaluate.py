"""Plays a fixed set of held-out tasks through the episode loop."""

import asyncio
import contextlib
import importlib.metadata
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ragenv.config import StreamSettings
from ragenv.config.files import named_files
from ragenv.config.loader import Layer
from ragenv.config.play import PlaySettings
from ragenv.config.references import leaves
from ragenv.config.settings import ApiModel
from ragenv.config.storable import StorableSettings, without_typed_secrets
from ragenv.config.validation import as_words
from ragenv.console.progress import Activity, progress, showing_progress
from ragenv.errors import UsageError, first_in_group, missing_extra
from ragenv.evaluation import scores
from ragenv.evaluation.api import ApiPlayer
from ragenv.evaluation.baselines import Baselines
from ragenv.evaluation.judge import Judge
from ragenv.evaluation.limits import limits_met
from ragenv.evaluation.results import ResultFolder, without_secrets
from ragenv.evaluation.seen import Seen
from ragenv.files.runs import read_prompt_format
from ragenv.rollout import Ending, EnvStateManager, Episode, Turn
from ragenv.rollout.instance import VALIDATION_ROUND, Instance, Slot
from ragenv.rollout.loop import play_one
from ragenv.rollout.players import Player
from ragenv.rollout.state_manager import FIRST_HELD_OUT_SEED
from ragenv.runtime.threads import run_async
from ragenv.splits import Split
from ragenv.user.code import current_user_code
from ragenv.user.tracebacks import with_user_frames

logger = logging.getLogger(__name__)

_EPISODES_AT_ONCE = 256


@dataclass(frozen=True)
class PlayerSettings:
    """Who plays: a `policy`, a local `model`, or a `model` at `api_base`."""

    policy: str | None = None
    model: str | None = None
    api_base: str | None = None
    temperature: float = 0.5
    local: Mapping[str, Any] = field(default_factory=dict)
    """For a local model: `subfolder`, `seed`, `engine` and `dtype`."""

    @property
    def name(self) -> str:
        return self.policy or str(self.model)

    def seen(self) -> Seen | None:
        """The observations that it was trained on, if it is a folder that records them."""
        if self.policy or self.api_base:
            return None
        return Seen.read(self._folder) or Seen.read(self._folder / "model")

    def trained_steps(self) -> int | None:
        """The step at which it was exported, if it is a model that ragenv trained."""
        if self.policy or self.api_base:
            return None
        folder = self._folder
        stored = read_prompt_format(str(folder)) or read_prompt_format(str(folder / "model"))
        return stored.get("step") if stored else None

    @property
    def _folder(self) -> Path:
        return Path(self.name, self.local.get("subfolder", "")).expanduser()


@dataclass(frozen=True)
class Evaluation:
    settings: PlaySettings
    player: PlayerSettings
    split: Split = "test"
    tasks: int = 256
    samples: int = 1
    seed: int = 0
    baselines: bool = True
    lookup_tasks: int | None = None
    concurrency: int = 8
    api: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `ApiModel` that the player does not give."""

    def plan(self) -> dict[str, Any]:
        """All that decides an episode. More tasks or samples only add to the ones there are."""
        folder = Path(self.player.name).expanduser()
        weights = [
            file
            for each in (folder, folder / "model")
            for file in sorted(each.glob("*.safetensors"))
        ]
        settings = self.settings.stored()
        files = _files_in(self.settings.model_dump(mode="json"))
        if digests := self.settings.variable_digests():
            settings["value of an environment variable"] = digests
        if self.player.api_base and self.api.get("request"):
            hidden = without_typed_secrets({"custom": self.api["request"]})
            settings["request"] = hidden["custom"]
        for key in ("custom", "judge"):
            if not settings[key]:
                del settings[key]  # Plans of format 1 may lack it.
        if self.player.policy == "lookup":
            settings["lookup_tasks"] = self.lookup_tasks
        return {
            "player": asdict(self.player),
            "set of weights": list(map(_stamp, weights)),
            "split": self.split,
            "seed": self.seed,
            **settings,
            "version of a file that its settings name": list(map(_stamp, files)),
        }

    @showing_progress()
    def run(self, out: Path | None) -> tuple[scores.Figures, list[Episode]]:
        """Play the episodes that `out` lacks. Returns the figures, and all the episodes."""
        settings = self.settings
        current_user_code().set_custom(settings.custom)
        seen = self.player.seen()
        folder = ResultFolder(out, self.plan())
        baselines = Baselines(settings, self.lookup_tasks)
        with folder.opened(), self._open_tasks() as manager:
            slots = [
                # Its draws depend on its task, and not on how many others there are.
                Slot(tag, self.seed, VALIDATION_ROUND, env_seed, member, env_seed)
                for tag, env_seed in manager.tasks(0)
                for member in range(self.samples)
            ]
            tokens = run_async(self._play(manager, slots, folder, baselines))
            episodes = [folder.episodes[slot.tag, slot.env_seed, slot.member] for slot in slots]
            result = {
                "player": self.player.name,
                "env": "+".join(settings.envs),
                "split": self.split,
                "step": self.player.trained_steps(),
                **scores.figures(episodes),
                "limits": limits_met(episodes, manager, settings.turn, settings.context),
                "tokens": tokens,
                "baselines": {},
                "seen": seen.figures(episodes) if seen else None,
            }
            folder.write_result(result)  # It is kept, whatever becomes of the baselines.
            if self.baselines:
                with going_on_without_baselines(settings):
                    beside = baselines.play(lambda: list(map(manager.instance, slots)))
                    result |= scores.figures(episodes, beside.get("oracle", ()))
                    result["baselines"] = baselines.figures(beside)
                folder.write_result(result)
        return result, episodes

    @progress("Preparing the tasks")
    def _open_tasks(self) -> EnvStateManager:
        stream = StreamSettings.parse(
            {"groups": self.tasks, "group_size": self.samples, "first_seed": FIRST_HELD_OUT_SEED}
        )
        envs, turn = self.settings.envs, self.settings.turn
        return EnvStateManager(envs, stream, turn, split=self.split, fixed=True)

    async def _play(
        self,
        manager: EnvStateManager,
        slots: Sequence[Slot],
        folder: ResultFolder,
        baselines: Baselines,
    ) -> dict[str, int] | None:
        """Play what is missing, and return the API's token counts."""
        done = {
            key for key, episode in folder.episodes.items() if episode.ending is not Ending.ERROR
        }
        missing = [slot for slot in slots if (slot.tag, slot.env_seed, slot.member) not in done]
        if len(missing) < len(slots):
            logger.info(
                "%d of %d episodes are already in %s.",
                len(slots) - len(missing),
                len(slots),
                folder.path,
            )
        if not missing and not self.player.api_base:
            return None
        judge = Judge(self.settings.judge, self.settings.envs) if self.settings.judge else None
        judging = contextlib.aclosing(judge) if judge else contextlib.nullcontext()
        async with judging, self._open_player(folder, baselines) as player:

            async def play(instance: Instance) -> None:
                episode = await play_one(instance, player)
                if judge:
                    [episode] = await judge.score([episode])
                folder.add(without_secrets(episode, self.settings))

            at_once = 2 * self.concurrency if self.player.api_base else _EPISODES_AT_ONCE
            await _play_each(map(manager.instance, missing), play, len(missing), at_once)
            return player.tokens if isinstance(player, ApiPlayer) else None

    @contextlib.asynccontextmanager
    async def _open_player(
        self, folder: ResultFolder, baselines: Baselines
    ) -> AsyncIterator[Player]:
        who = self.player
        if who.policy:
            yield baselines.player(who.policy, by_name=True)
        elif who.api_base:
            assert folder.path is not None  # Only a policy plays without a folder.
            endpoint = ApiModel.parse({"url": who.api_base, "model": who.model, **self.api})
            log = folder.path / "replies.jsonl"
            yield ApiPlayer(endpoint, self.settings.context, who.temperature, log, self.concurrency)
        else:
            with local_models().open_player(self.settings, who, folder.path) as player:
                yield player


async def _play_each(
    instances: Iterator[Instance],
    play: Callable[[Instance], Awaitable[None]],
    count: int,
    at_once: int,
) -> None:
    """Await `play` for each of the `count` instances, and show how far that has come."""
    turns: list[list[Turn]] = []  # Those of each episode that has begun.

    async def worker(playing: Activity) -> None:
        for instance in instances:
            turns.append(instance.turns)
            await play(instance)
            playing.advance()

    def turns_so_far() -> str:
        return f"{sum(map(len, turns)):,} turns"

    try:
        with progress(
            "Playing", count, "episodes", detail=turns_so_far, at_once=at_once
        ) as playing:
            async with asyncio.TaskGroup() as workers:
                for _ in range(at_once):
                    workers.create_task(worker(playing))
    except ExceptionGroup as errors:
        raise first_in_group(errors) from None


@contextlib.contextmanager
def going_on_without_baselines(settings: StorableSettings) -> Iterator[None]:
    """The baselines also play training tasks, on which the user's code may fail."""
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = with_user_frames(f"{type(error).__name__}: {error}", error)
        logger.warning("The baselines failed, and are left out. %s", settings.redacted(cause))


def _stamp(file: Path) -> tuple[int, int]:
    return file.stat().st_size, file.stat().st_mtime_ns


def _files_in(settings: Layer) -> Iterator[Path]:
    """The files that settings name, such as a dataset or the `file.py` of `file.py:name`."""
    for path, value in leaves(settings):
        if path[-1] == "search" and Path(str(value)).expanduser().is_dir():
            yield from filter(Path.is_file, sorted(Path(str(value)).expanduser().rglob("*")))
        else:
            named = named_files(as_words(value) if path[-1] == "mcp" else value)
            yield from filter(Path.is_file, map(Path, named.values()))


def local_models() -> Any:
    """The trainer's module for local models. It is found by name, as ragenv cannot import it."""
    for entry in importlib.metadata.entry_points(group="ragenv.models", name="local"):
        try:
            with progress("Importing PyTorch and Transformers"):
                return entry.load()
        except ModuleNotFoundError as error:
            raise missing_extra(str(error.name), "train") from error
    raise UsageError("Local models need ragenv to be installed, with its 'train' extra.")
