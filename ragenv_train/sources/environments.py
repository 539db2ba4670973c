"""A run's Gymnasium environments, and what plays tasks in them."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from ragenv.config import ContextSettings, EnvSettings, RewardSettings, TurnSettings
from ragenv.config.presets import PlaySettings
from ragenv.config.settings import JudgeSettings
from ragenv.errors import UsageError
from ragenv.evaluation.baselines import Baselines
from ragenv.evaluation.held_out import HeldOut
from ragenv.rollout import ContextManager, EnvStateManager, Episode, Sampler, Sampling
from ragenv.rollout.instance import VALIDATION_ROUND
from ragenv.rollout.loop import play_all
from ragenv.rollout.players import SamplingPlayer
from ragenv.rollout.state_manager import Task
from ragenv_train.config.models import ModelSettings
from ragenv_train.config.settings import TrainSettings, ValSettings
from ragenv_train.models.loading import context_limit, load_config, load_end_ids, load_tokenizer
from ragenv_train.sources.tasks import Player


@dataclass(frozen=True)
class EnvironmentSettings:
    envs: dict[str, EnvSettings]
    train: TrainSettings
    val_stream: ValSettings
    oracle_stream: TrainSettings
    turn: TurnSettings
    context: ContextSettings
    reward: RewardSettings
    judge: JudgeSettings | None
    model: ModelSettings
    seed: int
    longest_context: int


@dataclass(frozen=True)
class EnvPlayer(Player):
    manager: EnvStateManager
    context: ContextManager
    sampling: Sampling
    is_validation: bool

    async def play(self, sampler: Sampler, step: int, tasks: Mapping[int, Task]) -> list[Episode]:
        round_index = VALIDATION_ROUND if self.is_validation else step - 1
        agent = SamplingPlayer(self.context, sampler, self.sampling)
        instances = self.manager.instances(round_index, tasks, self_play=not self.is_validation)
        return await play_all(instances, agent)


class Environments:
    """A run's environments, with one player for training and one for validation."""

    def __init__(self, settings: EnvironmentSettings) -> None:
        self.settings = settings
        envs, seed, val = settings.envs, settings.seed, settings.val_stream
        self._val_envs = _with_max_turns(envs, val.max_turns)
        with ExitStack() as stack:
            # Environments come first: their mistakes should not wait for a download.
            train_tasks = EnvStateManager(envs, settings.train, settings.turn, seed=seed)
            stack.enter_context(train_tasks)
            val_tasks = EnvStateManager(self._val_envs, val, settings.turn, split="val", seed=seed)
            stack.enter_context(val_tasks)
            self.tokenizer, self.context = load_context(settings)
            self.close = stack.pop_all().close
        self.training = EnvPlayer(train_tasks, self.context, settings.train.sampling, False)
        self.validation = EnvPlayer(val_tasks, self.context, val.sampling, True)
        self.held_out = HeldOut(envs, val_tasks.first_observations)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def baselines(self) -> dict[str, Any]:
        """The success of each baseline on the validation tasks."""
        settings, tasks = self.settings, self.validation.manager
        envs = {tag: self._val_envs[tag] for tag in tasks.pools}
        baselines = Baselines(
            PlaySettings(
                envs=envs, turn=settings.turn, context=settings.context, judge=settings.judge
            )
        )
        return baselines.figures(baselines.play(lambda: tasks.instances(VALIDATION_ROUND)))


def _with_max_turns(envs: dict[str, EnvSettings], max_turns: int | None) -> dict[str, EnvSettings]:
    """The limit goes into each tag's own settings, as those win over the `turn` section."""
    if max_turns is None:
        return envs
    return {
        tag: env.model_copy(update={"turn": env.turn | {"max_turns": max_turns}})
        for tag, env in envs.items()
    }


def load_context(settings: EnvironmentSettings) -> tuple[Any, ContextManager]:
    """The model's tokenizer, and a context manager that uses it."""
    name, subfolder = settings.model.name, settings.model.subfolder
    limit = context_limit(load_config(name, subfolder))
    if limit and settings.longest_context > limit:
        raise UsageError(f"The model takes {limit} tokens at most. Set context.max_tokens={limit}.")
    tokenizer = load_tokenizer(name, subfolder)
    end_ids = load_end_ids(name, subfolder)
    return tokenizer, ContextManager(tokenizer, settings.context, settings.reward, end_ids=end_ids)
