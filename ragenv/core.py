"""The contract between ragenv and an environment: all that ragenv ever asks of one."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import gymnasium

from ragenv.spaces import TextSpace

Observation = str | Mapping[str, Any]
"""Text, or a dict of `text` and `image`. That is an RGB array of bytes, or a list of them."""

StepResult = tuple[Observation, float, bool, bool, dict[str, Any]]
"""The observation, the reward, `terminated`, `truncated` and `info`."""


class TextEnv(gymnasium.Env[Observation, str]):
    """An environment whose actions are text, and whose observations are text with or without images.

    `reset(seed=s)` must give the same task in every process, and should name it by content in
    `info["task_id"]`. `step` takes one bare action and never raises on a bad one. Its `info` may
    hold `success`, `valid` (the action was understood), `effective` (it changed something) and
    `metrics` (numbers to log). With tools, an observation is a tool's result, unless `info["role"]`
    is `"user"`.
    """

    instructions: str = ""
    """The goal and the rules, for the prompt."""

    goal: str = ""
    """The goal, if only the first observation states it. It is repeated when that one is dropped."""

    actions: Sequence[str] | None = None
    """The actions open to the agent now, or None if they are free text."""

    tools: Sequence[Mapping[str, Any]] | None = None
    """The OpenAI function schemas of this episode's tools. A call is a JSON action."""

    messages: Sequence[Mapping[str, Any]] | None = None
    """A chat that opens this episode, in place of the instructions and the first observation. A
    content may be a list of `{"type": "text", "text": ...}` and `{"type": "image", "image": ...}`."""

    needs_vision: bool = False
    """True if the tasks cannot be played without seeing images. Training then refuses a model that
    reads only text at once, and not at the first image."""

    reference_answer: str = ""
    """A right answer to this episode's task, for a judge and for the report. The model never sees it."""

    move_cost: float = 0.0
    """What an ordinary action takes off the reward. A reply that plays no action is charged this for
    each one that it could have held, so that doing nothing is never the cheapest."""

    blocking: bool = False
    """True if `reset` and `step` wait for a process or a server, and so should run in a thread."""

    deterministic: bool = True
    """True if the same actions always have the same result, so that `solve` cannot lose."""

    has_splits: bool = True
    """False if there are too few tasks to hold any out."""

    is_slow: bool = False
    """True if making or solving a task takes long. The baselines then learn from few tasks and make
    no beam search, and a warm start's chats are compared with fewer test tasks. `blocking` implies it."""

    task_count: int | None = None
    """How many tasks the split has, or None if they are generated without end."""

    picture: str = ""
    """The state as a grid for the report to draw: Sokoban's notation, with `o` a hole."""

    only_answers: bool = False
    """With tools, True if every action is the final answer, even one that looks like a call."""

    self_play_seats: int = 1
    """In training, this many episodes share each game. `reset` is then given the options `seat`,
    and `shared`, a dict in which the environments of all the seats keep their game."""

    is_waiting: bool = False
    """In self-play, True while it is another seat's turn."""

    def __init__(self) -> None:
        self.observation_space = TextSpace()
        self.action_space = TextSpace()

    def prepare(self, seeds: Sequence[int]) -> None:
        """Called with the seeds of the coming resets, to do their slow work all at once."""

    def note_reply(self, text: str) -> None:
        """Called with each whole reply, before `step` gets the actions in it."""

    def penalty_at_limit(self) -> float:
        """What the episode loses, as 0 or less, when a limit ends it. Called before `end_episode`."""
        return 0.0

    def end_episode(self) -> None:
        """Called when an episode ends, to free what it holds. After an error, `close` is called instead."""

    def solve(self) -> list[str] | None:
        """The oracle: actions that win from the current state, or None if none are known."""
        return None

    def catch_up(self) -> StepResult:
        """In self-play, the result of the other seats' moves, in the form that `step` returns."""
        raise NotImplementedError

    def forfeit(self) -> None:
        """In self-play, end the game because the seat whose turn it is has left."""
        raise NotImplementedError


def declared(env: gymnasium.Env[Any, Any]) -> TextEnv:
    """What `env` declares, under any wrappers. What it leaves out has `TextEnv`'s default."""
    inner = env.unwrapped
    return inner if isinstance(inner, TextEnv) else cast(TextEnv, _WithDefaults(inner))


class _WithDefaults:
    """Reads a member from a plain Gymnasium environment, or else from `TextEnv`."""

    _defaults = TextEnv()

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        own = getattr(self._env, name, None)
        return getattr(self._defaults, name) if own is None else own
