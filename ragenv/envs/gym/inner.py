"""The environment inside `ragenv/Gym-v0`: how it is made, and how its observations are shown."""

import copy
import inspect
import io
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces

from ragenv.core import Observation
from ragenv.envs.gym import views
from ragenv.envs.gym.games import rules_for
from ragenv.envs.gym.rules import may_change_the_observation
from ragenv.errors import UsageError, first_line, suggest
from ragenv.user.environments import Maker, find_env, maker_of

Style = Literal["text", "description", "image"]

_USUAL_OPTIONS = ("actions", "observation", "success")
_MOST_ACTIONS = 10_000
_MOST_VALUES = 1000

_WRAPPING = """\
{name} has the actions {space}, and ragenv needs Discrete ones. {remedy} Put this in \
wrapped.py, and play ragenv/Gym-v0 with options.env=wrapped.py:make:

import itertools, gymnasium as gym, numpy as np

def make(**arguments):
    env = {making}
    space = env.action_space
    choices = {choices}
    return gym.wrappers.TransformAction(env, lambda n: choices[n], gym.spaces.Discrete(len(choices)))"""
_ARRAYS = "[np.array(each, space.dtype).reshape(space.shape) for each in itertools.product(*{})]"
_VALUES_OF_EACH_PART = {
    spaces.Box: "np.linspace(space.low.ravel(), space.high.ravel(), 3).T",
    spaces.MultiDiscrete: "map(range, space.start.ravel(), (space.start + space.nvec).ravel())",
    spaces.MultiBinary: "[(0, 1)] * int(np.prod(space.shape))",
}


def as_maker(given: object) -> Maker:
    """`given` is a name, a class, a function, or an environment that is copied for each use."""
    if isinstance(given, Maker):
        return given
    if isinstance(given, str):
        return find_env(given)
    if not isinstance(given, gymnasium.Env):
        return maker_of(getattr(given, "__name__", "env"), given)
    return maker_of(type(given.unwrapped).__name__, lambda: copy.deepcopy(given))


class UnknownArgument(UsageError):
    """An option is neither one of ragenv's nor one that the environment takes."""

    name = ""


def made(maker: Maker, arguments: Mapping[str, Any]) -> gymnasium.Env[Any, Any]:
    try:
        return maker.make(**arguments)
    except TypeError as error:
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if unknown is None or unknown[1] not in arguments:
            raise
        known = [*inspect.signature(maker.constructor).parameters, *_USUAL_OPTIONS]
        hint = suggest(unknown[1], known, list_all=False)
        refusal = UnknownArgument(
            f"Unknown setting '{unknown[1]}' for {maker.name}. {hint}".strip()
        )
        refusal.name = unknown[1]
        raise refusal from None


class Inner:
    """A new environment with discrete actions. `show` turns its observations into ragenv's."""

    def __init__(
        self, maker: Maker, arguments: Mapping[str, Any], style: Style, limit: int | None
    ) -> None:
        self._maker, self._arguments, self._limit = maker, arguments, limit
        self._offered: dict[str, Any] = {"max_episode_steps": limit} if limit else {}
        """Arguments of ragenv's own, which are left out if the environment does not take them."""
        self._open()
        self.legend = ""
        """What the instructions should say about the observations."""
        self._view = self._image_view() if style == "image" else self._text_view(style)

    @property
    def time_limit(self) -> int | None:
        has_one = self.env.has_wrapper_attr("_max_episode_steps")
        return self.env.get_wrapper_attr("_max_episode_steps") if has_one else None

    def show(self, observation: Any) -> Observation:
        return self._view(observation)

    def reset(self, seed: int) -> tuple[Any, dict[str, Any]]:
        if self.rules.remembers:
            self._open()
        return self.env.reset(seed=seed)

    def _made(self) -> gymnasium.Env[Any, Any]:
        try:
            return made(self._maker, {**self._arguments, **self._offered})
        except UnknownArgument as error:
            if self._offered.pop(error.name, None) is None:
                raise
        return self._made()

    def _open(self) -> None:
        self.env = self._made()
        if self._limit and self.time_limit != self._limit:
            self.env = gymnasium.wrappers.TimeLimit(self.env, self._limit)
        if self.env.unwrapped.render_mode == "human":  # Each episode would open a window.
            self.env.unwrapped.render_mode = None
        if refusal := _why_not_discrete(self._maker.name, self.env.action_space):
            self.env.close()
            raise UsageError(refusal)
        self.rules = rules_for(self.env)

    def _renders(self, mode: str) -> bool:
        """Switch to that kind of rendering, if there is one that no wrapper makes out of date."""
        modes = self.env.metadata.get("render_modes") or ()
        if mode not in modes or may_change_the_observation(self.env):
            return False
        if self._maker.takes("render_mode") or self._maker.takes_any_keyword:
            self.env.close()
            self._offered["render_mode"] = mode
            self._open()
        self.env.unwrapped.render_mode = mode
        return True

    def _text_view(self, style: Style) -> Callable[[Any], Observation]:
        if style == "text" and self.rules.has_words and not may_change_the_observation(self.env):
            self.legend = self.rules.legend
            return lambda observation: self.rules.text(observation)
        return self._rendered_text if style == "text" and self._renders("ansi") else self._described

    def _rendered_text(self, _: object) -> str:
        text: object = self.env.render()
        if isinstance(text, io.StringIO):
            text = text.getvalue()
        if not isinstance(text, str):
            raise UsageError(
                f"{self._maker.name}: render() must return text in the mode ansi, not "
                f"{type(text).__name__}. Or set observation=description."
            )
        return views.without_colours(text)

    def _described(self, observation: Any) -> str:
        if (count := views.count_values(observation)) > _MOST_VALUES:
            raise UsageError(
                f"An observation of {self._maker.name} has {count:,} numbers, and text takes up to "
                f"{_MOST_VALUES:,}. If it has pixels or can be drawn, set observation=image. Or play "
                "a function that makes it inside gymnasium.wrappers.TransformObservation(env, "
                "shorten, None), where shorten returns fewer numbers, or a text."
            )
        return views.describe(observation)

    def _image_view(self) -> Callable[[Any], Observation]:
        space = self.env.observation_space
        if views.is_picture(space):
            return _from_pixels
        parts = space.spaces if isinstance(space, spaces.Dict) else {}
        if keys := [key for key, part in parts.items() if views.is_picture(part)]:
            return lambda observation: self._from_dict(observation, keys[0])
        if self._renders("rgb_array"):
            self.legend = self.rules.picture_legend
            return self._rendered_picture
        if views.is_picture(space, smallest=1):
            return _from_pixels
        raise UsageError(
            f"{self._maker.name} has no picture. That needs an observation of pixels, or else the "
            "render mode rgb_array and no wrapper that may change the observation."
        )

    def _from_dict(self, observation: Mapping[str, Any], key: str) -> Observation:
        rest = {name: value for name, value in observation.items() if name != key}
        return {"text": self._described(rest), "image": views.as_rgb(observation[key])}

    def _rendered_picture(self, observation: Any) -> Observation:
        try:
            text, pixels = self.rules.picture(observation)
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"{self._maker.name} cannot be drawn: {first_line(error)}") from error
        if not isinstance(pixels, np.ndarray):
            found = type(pixels).__name__
            raise UsageError(f"{self._maker.name}: render() must return an array, not {found}.")
        return {"text": text, "image": pixels}


def _from_pixels(observation: Any) -> Observation:
    return {"text": "", "image": views.as_rgb(observation)}


def _combinations(space: Any) -> float:
    """How many actions `_VALUES_OF_EACH_PART` would give."""
    if isinstance(space, spaces.Box):
        return 3 ** math.prod(space.shape) if space.is_bounded() else math.inf
    is_binary = isinstance(space, spaces.MultiBinary)
    return 2 ** math.prod(space.shape) if is_binary else math.prod(map(int, space.nvec.flat))


def _why_not_discrete(name: str, space: spaces.Space[Any]) -> str | None:
    if isinstance(space, spaces.Discrete):
        too_many = f"{name} has {space.n:,} actions, and a prompt lists up to {_MOST_ACTIONS:,}."
        return too_many if space.n > _MOST_ACTIONS else None
    if isinstance(space, spaces.Text):
        return f"{name} takes text as its actions, so play it as it is, without ragenv/Gym-v0."
    values = _VALUES_OF_EACH_PART.get(type(space))
    if values is None or _combinations(space) > _MOST_ACTIONS:
        remedy, choices = "List the actions to choose from.", "[space.sample()]  # Your list."
    else:
        remedy, choices = "Number the combinations of some values.", _ARRAYS.format(values)
    source, _, registered = name.rpartition(":")
    is_id = registered in gymnasium.registry and not source.endswith(".py")
    making = f"gym.make({name!r}, **arguments)" if is_id else "...  # Make it here."
    return _WRAPPING.format(making=making, name=name, space=space, remedy=remedy, choices=choices)
