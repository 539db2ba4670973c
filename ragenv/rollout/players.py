"""A player gives each episode the model that writes its replies."""

from dataclasses import dataclass
from typing import Protocol

from ragenv.rollout.context import ContextManager
from ragenv.rollout.instance import Instance
from ragenv.rollout.model import Model, TokenModel
from ragenv.rollout.sampling import Sampler, Sampling


class Player(Protocol):
    def model_for(self, instance: Instance) -> Model:
        """The model for this episode, whose game has just been reset."""
        ...


@dataclass(frozen=True)
class SamplingPlayer:
    """Has a sampler write each reply."""

    context: ContextManager
    sampler: Sampler
    sampling: Sampling

    def model_for(self, instance: Instance) -> Model:
        game = instance.game
        return TokenModel(
            self.context.renderer(game.settings.context, has_tools=game.tools is not None),
            lambda _, request: self.sampler.sample(request),
            self.sampling,
            instance.turns,
            instance.slot.group,
        )
