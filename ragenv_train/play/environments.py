"""A run's environments, and the function that plays tasks in them."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from ragenv.config import EnvSettings
from ragenv.config.play import PlaySettings
from ragenv.console.progress import progress
from ragenv.errors import UsageError
from ragenv.evaluation.baselines import Baselines
from ragenv.evaluation.held_out import HeldOut
from ragenv.rollout import ContextManager, EnvStateManager, Episode, Sampler
from ragenv.rollout.instance import VALIDATION_ROUND
from ragenv.rollout.loop import play_all
from ragenv.rollout.players import SamplingPlayer
from ragenv.rollout.progress import playing
from ragenv.rollout.state_manager import Task
from ragenv_train.config.settings import RunSettings
from ragenv_train.models.download import loading
from ragenv_train.models.image_processor import load_image_tokens, require_vision
from ragenv_train.models.loading import context_limit, load_config, load_end_ids, load_tokenizer


class Environments:
    """The environments for training and for validation, and the format of their prompts."""

    def __init__(self, settings: RunSettings) -> None:
        self.settings = settings
        envs, turn, seed = settings.envs, settings.turn, settings.seed
        self._val_envs = _with_max_turns(envs, settings.val.max_turns)
        with ExitStack() as stack:
            # Environments come first: their mistakes should not wait for a download.
            with progress("Preparing the tasks"):
                self.training = EnvStateManager(envs, settings.train, turn, seed=seed)
                stack.enter_context(self.training)
                self.validation = EnvStateManager(
                    self._val_envs, settings.val_stream, turn, split="val", seed=seed
                )
                stack.enter_context(self.validation)
            with loading(settings.model.name):
                for tag, pool in (self.training.pools | self.validation.pools).items():
                    if pool.needs_vision:  # This comes before any weights are fetched.
                        require_vision(settings.model, tag)
                self.tokenizer, self.context = load_context(settings)
            self.close = stack.pop_all().close
        self.held_out = HeldOut(envs, self.validation.first_observations)

    async def play(
        self, sampler: Sampler, round_index: int, tasks: Mapping[int, Task]
    ) -> list[Episode]:
        """A group of episodes on each task. The keys of `tasks` are the groups' numbers.

        `round_index` is `VALIDATION_ROUND`, or the number of a training step less 1.
        """
        if round_index == VALIDATION_ROUND:
            instances = self.validation.instances(round_index, tasks)
            label, sampling = "Validating", self.settings.val.sampling
        else:
            instances = self.training.instances(round_index, tasks, self_play=True)
            label, sampling = "Playing", self.settings.train.sampling
        with playing(label, instances):
            return await play_all(instances, SamplingPlayer(self.context, sampler, sampling))

    def baselines(self) -> dict[str, Any]:
        """The success of each baseline on the validation tasks."""
        settings, tasks = self.settings, self.validation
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


def load_context(settings: RunSettings) -> tuple[Any, ContextManager]:
    """The model's tokenizer, and a context manager that uses it."""
    name, subfolder = settings.model.name, settings.model.subfolder
    limit = context_limit(load_config(name, subfolder))
    if limit and settings.longest_context > limit:
        raise UsageError(f"The model takes {limit} tokens at most. Set context.max_tokens={limit}.")
    tokenizer = load_tokenizer(name, subfolder)
    end_ids = load_end_ids(name, subfolder)
    finds_choices = settings.loss.entropy_on == "actions" and settings.loss.entropy > 0
    context = ContextManager(
        tokenizer,
        settings.context,
        end_ids=end_ids,
        finds_choices=finds_choices,
        image_tokens=load_image_tokens(settings.model),
    )
    return tokenizer, context
