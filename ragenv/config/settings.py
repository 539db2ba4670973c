"""Settings for playing episodes. None of them depends on a trainer."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ragenv.validation import Settings


class EnvSettings(Settings):
    id: str
    """A Gymnasium id, or a class as `file.py:MyEnv`. `file.py:MyEnv-v0` imports the file first."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for `gym.make`."""
    max_actions: PositiveInt = 10
    """The action budget of an episode. Only executed actions count."""
    instructions: str | None = None
    """Replaces the environment's own instructions."""
    extra_instructions: str = ""
    """Follows the instructions."""
    threaded: bool | None = None
    """Run `reset` and `step` in threads, to hold up no other episode. By default, if `blocking`."""
    seconds: PositiveFloat = 600.0
    """How long a threaded call may take before its episode ends in an error."""
    turn: dict[str, Any] = Field(default_factory=dict)
    """`turn` settings for this tag alone."""
    context: dict[str, Any] = Field(default_factory=dict)
    """`context` settings for this tag alone, `train_on` aside."""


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
    """Actions or tool calls taken from one reply; further ones are dropped at no cost."""
    min_turns: NonNegativeInt = 0
    """With tools: this many first replies are taken as calls, and cannot be the final answer."""
    force_last_answer: bool = False
    """With tools: the last turn has no stop strings, and its reply is the final answer."""
    call_tool_first: bool = False
    """With tools: the first prompt holds the result of an empty call to the first tool."""
    format_penalty: float = Field(default=-0.1, le=0)
    """Added for each turn with an unknown action or with none."""
    length_penalty: float = Field(default=-0.1, le=0)
    """Added, in place of `format_penalty`, for each reply that was cut off."""
    unfinished_penalty: float = Field(default=0.0, le=0)
    """Added once if a limit ends the episode."""

    @model_validator(mode="after")
    def _room_to_answer(self) -> Self:
        if self.min_turns >= self.max_turns:
            raise ValueError("min_turns must be below max_turns, or no reply could be the answer.")
        return self


class ContextSettings(Settings):
    dialect: Literal["auto", "answer", "bare", "tool_call", "code"] = "auto"
    """How actions are written. `auto` is `tool_call` if there are tools, and else `answer`."""
    think: bool = True
    """Replies start with reasoning between `<think>` tags."""
    restrict_actions: bool = False
    """Sample only tokens that spell listed actions. Needs `dialect=bare` and `think=false`."""
    action_separator: str = Field(default="||", pattern=r"^\S+$")
    """What stands between the actions of one reply."""
    system_message: str | None = None
    """By default there is none, or the chat template's own."""
    show_status: bool = True
    """Without tools: give each turn's number, last reward, actions left and reply format."""
    show_tools: bool = True
    """With tools: describe them in the prompt."""
    observations: Literal["auto", "message", "spliced"] = "auto"
    """With tools: a result is a new message, or continues the reply. `auto` splices for `code`."""
    stop_strings: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Further strings that end a reply. With `dialect=code`, each marks a call."""
    end_ids: tuple[NonNegativeInt, ...] = ()
    """Further tokens that end a reply."""
    turn_end: str | None = None
    """What closes a reply that lacks it, in place of the chat template's end token."""
    turn_separator: str | None = Field(default=None, pattern=r"\{obs\}")
    """What follows that, in place of the template's own text. `{obs}` is the observation."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's template."""
    prompt_ending: Literal["header", "closed", "open"] = "header"
    """A prompt ends with a new assistant header, its last message closed, or that one left open."""
    history_window: PositiveInt | None = None
    """Observations kept in a prompt, the current one included; by default all."""
    history: Literal["auto", "append", "rerender"] = "auto"
    """Extend the sampled ids, or render each prompt anew. `auto` follows the chat template."""
    max_tokens: PositiveInt = 3600
    """Limit on a prompt and its reply together."""
    max_reply_tokens: PositiveInt = 400
    """Limit on one reply."""
    max_first_tokens: PositiveInt | None = None
    """A longer first prompt loses its start, with a warning."""
    max_episode_tokens: PositiveInt | None = None
    """Limit on all replies and later observations together."""
    max_observation_tokens: int | None = Field(default=None, ge=8)
    """A longer observation or tool result is cut, and the cut is marked."""
    observation_keep: Literal["start", "end", "both"] = "end"
    """Which end of it is kept."""
    overflow: Literal["end", "roll", "roll_after_prompt"] = "end"
    """At `max_tokens` the episode ends, or the oldest tokens go, those of the first prompt or not."""
    train_on: Literal["replies", "observations", "all"] = "replies"
    """Sampled tokens only; later observations too; or all that follows the system message."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.restrict_actions and (self.think or self.dialect != "bare"):
            raise ValueError(
                "restrict_actions=true leaves no room for tags or reasoning. Set it to false, "
                "or set dialect=bare and think=false."
            )
        if self.overflow != "end" and self.max_reply_tokens >= self.max_tokens:
            raise ValueError("A rolling context needs max_reply_tokens below max_tokens.")
        if self.observations == "spliced" and self.turn_separator:
            raise ValueError("turn_separator starts a new turn, so observations cannot be spliced.")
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
