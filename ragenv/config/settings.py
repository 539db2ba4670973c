"""Settings for playing episodes. None of them depends on a trainer."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ragenv.config.validation import Needs, Settings, Url
from ragenv.splits import SplitVersion

MAX_EPISODES = 2_000_000
_NOT_BY_GROUP = Needs("advantage.estimator", "gae", "turn_gae", "bi_level_gae", "reinforce_pp")
_WITH_SUMMARIES = Needs("context.overflow", "summarise")
_SUMMARY_REQUEST = (
    "The earlier turns will now be removed. Write a short summary of all that you still need from "
    "them. Take no action."
)
OPENAI_KEY = "OPENAI_API_KEY"
QA_ENV = "ragenv/QA-v0"
GYM_ENV = "ragenv/Gym-v0"


class EnvSettings(Settings):
    id: str
    """The environment: a Gymnasium id, a class as `file.py:MyEnv`, or `file.py:MyEnv-v0` for an id
    that the file registers."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments that the environment is made with."""
    max_actions: PositiveInt = 10
    """How many actions an episode may take. Only the actions that are executed count."""
    instructions: str | None = None
    """Text for the prompt that replaces the environment's own instructions."""
    extra_instructions: str = ""
    """Text that is added to the prompt after the instructions."""
    blank_images: bool = False
    """Replace each image by a grey one of its size. Scoring a model so shows what it gains by looking."""
    threaded: bool | None = None
    """Run `reset` and `step` in threads, so that they hold up no other episode. By default this is
    on if the environment is `blocking`."""
    seconds: PositiveFloat = 600.0
    """How many seconds a call in a thread may take before its episode ends as an error."""
    turn: dict[str, Any] = Field(default_factory=dict)
    """Settings from the `turn` section that apply to this environment only."""
    context: dict[str, Any] = Field(default_factory=dict)
    """Settings from the `context` section, except `train_on`, for this environment only."""
    split_version: SplitVersion = 2
    """Which rules split the tasks. A run that was stored in format 1 has 1, and so keeps its splits."""

    @property
    def simulated_user(self) -> Any:
        """QA's `options.user`: a dict for a model behind an API, a function or its name, or None."""
        return self.options.get("user") if self.id == QA_ENV else None

    def instructions_for(self, own: str) -> str:
        """What the prompt says, given the environment's `own` instructions."""
        chosen = own if self.instructions is None else self.instructions
        return "\n".join(filter(None, [chosen, self.extra_instructions]))


class StreamSettings(Settings):
    groups: PositiveInt = 8
    """How many tasks are played in each step."""
    group_size: PositiveInt = 16
    """How many times each task is played. The episodes of one task are a group."""
    tags: tuple[str, ...] | None = Field(default=None, min_length=1)
    """Which entries of `envs` are played. By default, all of them are."""
    n_groups: tuple[PositiveInt, ...] | None = None
    """How many of the groups each tag gets, as a list. By default they get equal shares."""
    first_seed: NonNegativeInt = 10_000
    """The environment seed of the first task. The seeds of later tasks count up from it."""

    @model_validator(mode="after")
    def _groups_add_up(self) -> Self:
        if self.tags and len(set(self.tags)) < len(self.tags):
            raise ValueError("tags names an environment twice.")
        if self.groups * self.group_size > MAX_EPISODES:
            raise ValueError(
                f"groups={self.groups} times group_size={self.group_size} is over the limit of "
                f"{MAX_EPISODES:,} episodes at once."
            )
        if self.n_groups is not None and sum(self.n_groups) != self.groups:
            raise ValueError(f"n_groups adds up to {sum(self.n_groups)}, but groups={self.groups}.")
        return self


class TurnSettings(Settings):
    max_turns: PositiveInt = 5
    """How many replies the model may write in one episode. `null` stands for one for each of the
    episode's actions."""
    max_actions: PositiveInt = 5
    """How many actions or tool calls are taken from one reply. The rest are dropped unpenalised."""
    min_turns: NonNegativeInt = 0
    """With tools, this many first replies are read as calls, and cannot be the final answer."""
    force_last_answer: bool = False
    """With tools, the last turn has no stop strings, and its reply is read as the final answer."""
    call_tool_first: bool = False
    """With tools, the first prompt includes the result of an empty call to the first tool."""
    format_penalty: float = Field(default=-0.1, le=0)
    """The penalty for each turn that has an unknown action, or no action."""
    length_penalty: float = Field(default=-0.1, le=0)
    """The penalty for each reply that was cut off. It applies in place of `format_penalty`."""
    idle_penalty: float | None = Field(default=None, le=0)
    """A further penalty for each reply that plays no action. By default it is the environment's
    `move_cost` for each action that the reply could have held, so that it never pays not to try."""
    unfinished_penalty: float = Field(default=0.0, le=0)
    """The penalty for an episode that ends because it reached a limit. It is added once."""

    @model_validator(mode="after")
    def _room_to_answer(self) -> Self:
        if self.min_turns >= self.max_turns:
            raise ValueError("min_turns must be below max_turns, or no reply could be the answer.")
        return self


class ContextSettings(Settings):
    dialect: Literal["auto", "answer", "bare", "tool_call", "code"] = "auto"
    """The format in which actions are written. `auto` is `tool_call` with tools, else `answer`."""
    think: bool = True
    """Have each reply start with reasoning between `<think>` tags."""
    restrict_actions: bool = False
    """Let the model write only listed actions. This needs `dialect=bare` and `think=false`."""
    action_separator: str = Field(default="||", pattern=r"^\S+$")
    """The text that separates the actions of one reply."""
    system_message: str | None = None
    """The prompt's system message. By default there is none, unless the chat template adds one."""
    show_status: bool = True
    """Without tools, show the turn's number, the last reward, the actions left and the reply format
    in each turn."""
    show_tools: bool = True
    """With tools, describe the tools in the prompt."""
    observations: Literal["auto", "message", "spliced"] = "auto"
    """With tools, whether a tool's result is a new `message`, or is `spliced` into the reply, which
    then continues. `auto` splices if the dialect is `code`."""
    stop_strings: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Extra strings that end a reply. With `dialect=code`, each of them marks a tool call."""
    end_ids: tuple[NonNegativeInt, ...] = ()
    """The ids of extra tokens that end a reply."""
    turn_end: str | None = None
    """The text that is added to close an unclosed reply, in place of the template's end token."""
    turn_separator: str | None = Field(default=None, pattern=r"\{obs\}")
    """The text between a closed reply and the next one, in place of the chat template's own.
    `{obs}` stands for the observation."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's own chat template."""
    prompt_ending: Literal["header", "closed", "open"] = "header"
    """Whether a prompt ends with a new assistant `header`, with its last message `closed`, or with
    that message left `open`."""
    history_window: PositiveInt | None = None
    """How many observations a prompt keeps, counting the current one. By default it keeps all."""
    history: Literal["auto", "append", "rerender"] = "auto"
    """Whether each prompt is made by appending to the ids so far, or is rendered again from text.
    `auto` chooses by how the chat template treats earlier turns."""
    max_tokens: PositiveInt = 3600
    """The most tokens that a prompt and its reply may have together."""
    max_reply_tokens: PositiveInt = 400
    """The most tokens that one reply may have."""
    max_first_tokens: PositiveInt | None = None
    """The most tokens in the first prompt. A longer one loses its start, with a warning."""
    max_episode_tokens: PositiveInt | None = None
    """The most tokens in all of an episode's replies, plus its observations after the first."""
    max_observation_tokens: int | None = Field(default=None, ge=8)
    """The most tokens in an observation or tool result. A longer one is cut, and the cut marked."""
    observation_keep: Literal["start", "end", "both"] = "end"
    """Which part of an observation is kept when it has to be cut."""
    overflow: Literal["drop", "mask", "summarise", "end", "roll", "roll_after_prompt"] = "drop"
    """What happens when a prompt comes near `max_tokens`. `drop` drops the oldest turns, `mask` blanks
    old observations, and `summarise` has the model write a summary, which is trained. `end` ends the
    episode. `roll` drops the oldest tokens, and `roll_after_prompt` those that follow the first prompt."""
    max_summary_tokens: Annotated[PositiveInt | None, _WITH_SUMMARIES] = None
    """The most tokens that a summary may have. By default it is an eighth of `max_tokens`."""
    summary_request: Annotated[str, _WITH_SUMMARIES] = Field(
        default=_SUMMARY_REQUEST, pattern=r"\S"
    )
    """The message that asks the model for a summary."""
    train_on: Literal["replies", "observations", "all"] = "replies"
    """Which tokens get a loss. `replies` is the sampled tokens, `observations` adds the
    observations after the first, and `all` is everything after the system message."""

    @property
    def cuts_history(self) -> bool:
        return self.overflow in ("drop", "mask", "summarise")

    @property
    def rolls(self) -> bool:
        return self.overflow in ("roll", "roll_after_prompt")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.restrict_actions and (self.think or self.dialect != "bare"):
            raise ValueError(
                "restrict_actions=true leaves no room for tags or reasoning. Set it to false, "
                "or set dialect=bare and think=false."
            )
        if self.rolls and self.max_reply_tokens >= self.max_tokens:
            raise ValueError("A rolling context needs max_reply_tokens below max_tokens.")
        if self.observations == "spliced" and self.turn_separator:
            raise ValueError("turn_separator starts a new turn, so observations cannot be spliced.")
        return self


class RewardSettings(Settings):
    placement: Literal["last_token", "per_turn"] = "last_token"
    """Whether an episode's whole score goes on its last token, or each turn's reward goes on that
    turn's last token."""
    normalization: Annotated[
        Literal["identity", "mean", "mean_std", "asym_clip"], _NOT_BY_GROUP
    ] = "identity"
    """How the scores of episodes are normalised."""
    grouping: Annotated[Literal["state", "inductive", "batch"], _NOT_BY_GROUP] = "state"
    """Which scores are normalised together: those of one group (`state`), of one tag (`inductive`),
    or of the whole `batch`."""

    @model_validator(mode="after")
    def _normalizes_scores(self) -> Self:
        if self.placement == "per_turn" and self.normalization != "identity":
            raise ValueError(
                "normalization applies to whole episodes. Set it to identity, or set "
                "placement=last_token."
            )
        return self


class ApiModel(Settings):
    """The settings that every model behind an API has."""

    url: Url
    """An OpenAI-compatible endpoint, such as `http://localhost:8000/v1`."""
    model: str
    """The name of the model there."""
    key_variable: str | None = OPENAI_KEY
    """The environment variable that holds the endpoint's key, or null for no key. `OPENAI_API_KEY` is
    sent only to OpenAI, or to `OPENAI_BASE_URL`."""
    request: dict[str, Any] = Field(default_factory=dict)
    """Fields to set in each request, such as `reasoning_effort`. A field that is null is left out."""
    seconds: PositiveFloat = 120.0
    """How many seconds a request may take."""
    retries: NonNegativeInt = 5
    """How many times a failed request is sent again."""

    @field_validator("key_variable")
    @classmethod
    def _is_a_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise ValueError("give the name of an environment variable, and not the key itself.")
        return name

    @field_validator("request")
    @classmethod
    def _leaves_the_chat_alone(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "messages" in fields or fields.get("stream"):
            raise ValueError("ragenv writes the messages itself, and reads no stream.")
        return fields


class JudgeSettings(ApiModel):
    rubric: str = Field(pattern=r"\S")
    """What makes an episode good, in your own words."""
    mode: Literal["episode", "group"] = "episode"
    """Whether training has each `episode` scored by itself, or each `group` ranked in one request.
    Validation and evaluation always score each episode by itself."""
    weight: float = 1.0
    """The judge's score, from 0 to 1, is multiplied by this and added to the episode's reward."""
    success_at: float | None = Field(default=None, gt=0, le=1)
    """An episode is a success if the judge gives it this much. By default the environment decides."""
    max_characters: int = Field(default=20_000, ge=100)
    """The most characters of an episode that the judge is shown. Each message of a longer one loses
    its middle."""
    max_images: NonNegativeInt | None = None
    """The most images of an episode that the judge is shown, from its start and its end. By default
    it is shown all. Set 0 for a judge that reads only text."""
    concurrency: PositiveInt = 8
    """How many requests are sent at once."""
