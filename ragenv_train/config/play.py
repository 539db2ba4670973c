"""The settings that decide which episodes a training step gets."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ragenv.config.validation import Needs, Settings

_BY_LEVEL, _BY_SUCCESS = Needs("curriculum.by", "level"), Needs("curriculum.by", "success")


class CurriculumSettings(Settings):
    by: Literal["level", "success"] | None = None
    """With `level`, the training tags are levels from easy to hard. With `success`, the tasks of a
    finite set are drawn by their latest success. By default there is no curriculum."""
    threshold: Annotated[float, _BY_LEVEL] = Field(default=0.7, gt=0, le=1)
    """With `level`, the training success on the current level that opens the next one."""
    window: Annotated[PositiveInt, _BY_LEVEL] = 64
    """With `level`, over how many of the level's latest tasks that success is measured."""
    review: Annotated[float, _BY_LEVEL] = Field(default=0.5, ge=0, lt=1)
    """With `level`, the share of the groups that go to the earlier levels."""
    low_weight: Annotated[float, _BY_SUCCESS] = Field(default=0.2, gt=0, le=1)
    """With `success`, the weight of a task that was last won at most a quarter of the time, or more
    than three quarters. Other tasks have the weight 1."""


class RefillSettings(Settings):
    rounds: int = Field(default=0, ge=0, le=100)
    """Play up to this many more batches in a step, until `train.groups` groups have any spread."""
    metric: Literal["score", "success"] = "score"
    """What must differ between the episodes of a group for it to count."""


class OverlongSettings(Settings):
    buffer: NonNegativeInt = 0
    """A training reply is penalised once it is within this many tokens of `context.max_reply_tokens`."""
    penalty: PositiveFloat = 1.0
    """What is taken off the reward at the limit. It grows evenly from 0 across the buffer."""


class SelfPlaySettings(Settings):
    baseline_decay: float = Field(default=0.95, ge=0, le=1)
    """In self-play, each seat's running mean score is taken off its scores. After each game, the mean
    keeps this share of its old value. At 1 it stays 0, and only the estimator's baseline applies."""
