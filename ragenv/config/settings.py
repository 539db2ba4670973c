"""Settings for playing episodes. None of them depends on a trainer."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from ragenv.validation import Settings


class EnvSettings(Settings):
    id: str
    """A registered Gymnasium id. `my_module:MyEnv-v0` imports the module first."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for `gym.make`."""
    max_actions: PositiveInt = 10
    """The action budget of an episode. Only executed actions count."""
    instructions: str | None = None
    """Replaces the environment's own instructions."""
    threaded: bool = False
    """Run `reset` and `step` in a thread, so that a slow call holds up no other episode."""


class StreamSettings(Settings):
    groups: PositiveInt = 8
    """Tasks per step."""
    group_size: PositiveInt = 16
    """Episodes per task."""
    tags: tuple[str, ...] | None = Field(default=None, min_length=1)
    """The entries of `envs` to play; by default all."""
    n_groups: tuple[PositiveInt, ...] | None = None
    """How many of the groups each tag gets; by default equal shares."""
    first_seed: NonNegativeInt = 10_000
    """The environment seed of the first task; later tasks count up from it."""

    @model_validator(mode="after")
    def _groups_add_up(self) -> Self:
        if self.tags and len(set(self.tags)) < len(self.tags):
            raise ValueError("tags names an environment twice.")
        if self.n_groups is not None and sum(self.n_groups) != self.groups:
            raise ValueError(f"n_groups adds up to {sum(self.n_groups)}, but groups={self.groups}.")
        return self


class TurnSettings(Settings):
    max_turns: PositiveInt = 5
    """Replies per episode."""
    max_actions: PositiveInt = 5
    """Actions taken from one reply; further ones are dropped at no cost."""
    format_penalty: float = Field(default=-0.1, le=0)
    """Added for each turn with an unknown action or with none."""
    length_penalty: float = Field(default=-0.1, le=0)
    """Added, in place of `format_penalty`, for each reply that was cut off."""


class ContextSettings(Settings):
    dialect: Literal["answer", "bare"] = "answer"
    """Actions go between `<answer>` tags, or stand alone on the reply's first line."""
    think: bool = True
    """Replies start with reasoning between `<think>` tags."""
    restrict_actions: bool = False
    """Sample only tokens that spell listed actions. Needs `dialect=bare` and `think=false`."""
    action_separator: str = Field(default="||", pattern=r"^\S+$")
    """What stands between the actions of one reply."""
    system_message: str | None = None
    """By default there is none, or the chat template's own."""
    show_status: bool = True
    """Give each turn's number, last reward, actions left and reply format with its observation."""
    history_window: PositiveInt | None = None
    """Observations kept in a prompt, the current one included; by default all."""
    history: Literal["auto", "append", "rerender"] = "auto"
    """Extend the sampled ids, or render each prompt anew. `auto` follows the chat template."""
    max_tokens: PositiveInt = 3600
    """Limit on a prompt and its reply together."""
    max_reply_tokens: PositiveInt = 400
    """Limit on one reply."""
    response_mask: bool = True
    """Train on sampled tokens only. Off, all that follows the system message is trained on."""

    @model_validator(mode="after")
    def _restriction_fits(self) -> Self:
        if self.restrict_actions and (self.think or self.dialect != "bare"):
            raise ValueError(
                "restrict_actions=true leaves no room for tags or reasoning. Set it to false, "
                "or set dialect=bare and think=false."
            )
        return self


class RewardSettings(Settings):
    placement: Literal["last_token", "per_turn"] = "last_token"
    """The episode's score goes on its last token, or each turn's on that turn's last token."""
    normalization: Literal["identity", "mean", "mean_std", "asym_clip"] = "identity"
    """How scores are normalised."""
    grouping: Literal["state", "inductive", "batch"] = "state"
    """Scores are normalised within their group, their tag, or the whole batch."""

    @model_validator(mode="after")
    def _normalizes_scores(self) -> Self:
        if self.placement == "per_turn" and self.normalization != "identity":
            raise ValueError(
                "normalization applies to whole episodes. Set it to identity, or set "
                "placement=last_token."
            )
        return self
