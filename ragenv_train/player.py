"""The environments and the context manager of a run, which play its episodes."""

from contextlib import ExitStack
from typing import Any

from ragenv.errors import UsageError
from ragenv.rollout import ContextManager, EnvStateManager, Episode, Sampler
from ragenv.rollout.agents import SamplingAgent
from ragenv.rollout.loop import play_all
from ragenv_train.config.settings import RunSettings
from ragenv_train.models.loading import context_limit, load_config, load_end_ids, load_tokenizer

VALIDATION = -1
"""The step whose random draws every validation uses, so that its results pair up."""


def load_context(settings: RunSettings) -> tuple[Any, ContextManager]:
    """The model's tokenizer, and a context manager on it."""
    place = (settings.model.name, settings.model.subfolder)
    limit = context_limit(load_config(*place))
    if limit and settings.longest_context > limit:
        raise UsageError(f"The model takes {limit} tokens at most. Set context.max_tokens={limit}.")
    tokenizer, ends = load_tokenizer(*place), load_end_ids(*place)
    return tokenizer, ContextManager(tokenizer, settings.context, settings.reward, end_ids=ends)


class Player:
    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        with ExitStack() as stack:
            # Environments come first: their mistakes should not wait for a download.
            envs, turn, seed = settings.envs, settings.turn, settings.seed
            self.train = stack.enter_context(EnvStateManager(envs, settings.train, turn, seed=seed))
            turn = turn.updated({"max_turns": settings.val.max_turns or turn.max_turns})
            self.val = stack.enter_context(
                EnvStateManager(envs, settings.val_stream, turn, split="val", seed=seed)
            )
            self.tokenizer, self.context = load_context(settings)
            self.close = stack.pop_all().close

    async def play(
        self, sampler: Sampler, step: int, part: int = 0, parts: int = 1
    ) -> list[Episode]:
        """The episodes of `step`, which counts from 0 or is `VALIDATION`."""
        settings = self._settings
        manager, stream = (
            (self.val, settings.val) if step == VALIDATION else (self.train, settings.train)
        )
        agent = SamplingAgent(self.context, sampler, stream.sampling)
        return await play_all(manager.instances(step, part, parts), agent)
