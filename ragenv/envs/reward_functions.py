"""The user's own reward functions, and the scores that they and the user's agents return."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ragenv.chat.message import Call, Message, shown_with
from ragenv.chat.openai import as_openai
from ragenv.config.validation import Settings
from ragenv.errors import UsageError
from ragenv.images import Image
from ragenv.tasks.problems import Problem
from ragenv.tools.protocol import awaited
from ragenv.user.code import custom_argument
from ragenv.user.imports import as_object
from ragenv.user.metrics import numbers_in

BUILT_IN = "builtin"

_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")


class WeightedReward(Settings):
    function: str | Callable[..., Any]
    """A reward function, its name as `file.py:name`, or `builtin` for the environment's own grading."""
    weight: float = 1.0
    """What its score is multiplied by."""


class Score(NamedTuple):
    value: float
    success: bool
    parts: dict[str, float]
    """The other numbers that were returned with it."""


def read_score(result: Any) -> Score | None:
    """The score in a number, or in a dict with `score`. None if `result` is neither."""
    fields = dict(result) if isinstance(result, Mapping) else {"score": result}
    try:
        value = float(fields.pop("score"))
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    parts = numbers_in(fields)
    verdict = parts.get("acc", parts.get("success"))
    return Score(value, value > 0 if verdict is None else verdict >= 1, parts)


def weighted_sum(scores: Mapping[str, Score], weights: Mapping[str, float]) -> Score:
    """Add up the scores of several reward functions. The first decides whether it is a success.

    `parts` gets each score under its name, and that score's own parts under `name/part`. A lone
    `reward_function` has the empty name, and its parts keep their names.
    """
    parts = {}
    for name, score in scores.items():
        if name:
            parts[name] = score.value
            parts |= {f"{name}/{part}": value for part, value in score.parts.items()}
        else:
            parts |= score.parts
    total = math.fsum(weights[name] * score.value for name, score in scores.items())
    return Score(total, next(iter(scores.values())).success, parts)


class RewardFunction:
    """A function with verl's four arguments. It may also ask for `messages`, `state` and `custom`."""

    def __init__(self, given: str | Callable[..., Any]) -> None:
        self._name = getattr(given, "__name__", given)
        self._function: Callable[..., Any] = as_object(given)
        try:
            signature = inspect.signature(self._function)
            self._custom = custom_argument(self._function)
            self._takes_messages = "messages" in signature.parameters
            self._takes_state = "state" in signature.parameters
            signature.bind(**dict.fromkeys(_KEYWORDS), **self._optional_arguments(list, None))
        except TypeError as error:
            raise UsageError(f"{self._name} must take {', '.join(_KEYWORDS)}: {error}.") from None

    def __call__(self, task: Problem, reply: str, transcript: "Transcript", state: Any) -> Score:
        result = awaited(
            self._function(
                data_source=task.data_source,
                solution_str=reply,
                ground_truth=task.answer if task.ground_truth is None else task.ground_truth,
                extra_info=task.copy_of_row() | {"num_turns": transcript.reply_count},
                **self._optional_arguments(transcript.messages, state),
            )
        )
        if (score := read_score(result)) is None:
            raise UsageError(
                f"{self._name} must return a number or a dict with 'score', not {result!r}."
            )
        return score

    def _optional_arguments(self, messages: Callable[[], list[Any]], state: Any) -> dict[str, Any]:
        arguments: dict[str, Any] = dict(self._custom)
        if self._takes_messages:
            arguments["messages"] = messages()
        if self._takes_state:
            arguments["state"] = state
        return arguments


class Transcript:
    """An episode as messages in OpenAI's form, for a reward function that asks for `messages`."""

    def __init__(self, task: Problem) -> None:
        opening = task.messages or [{"role": "user", "content": task.question}]
        self._messages = task.with_images(opening)
        self._opening_length = len(opening)
        self._reply: int | None = None
        """The index of the reply that is being played. A direct caller of `step` gives no replies."""

    @property
    def has_reply(self) -> bool:
        return len(self._messages) > self._opening_length

    @property
    def reply_count(self) -> int:
        return sum(each.role == "assistant" for each in self._messages[self._opening_length :])

    def add_reply(self, text: str) -> None:
        self._reply = len(self._messages)
        self._messages.append(Message.of("assistant", text))

    def add_call(self, action: str, result: str, images: Sequence[Image] = ()) -> None:
        if self._reply is None:
            self._messages.append(Message.of("assistant", action, [action]))
        else:
            reply = self._messages[self._reply]
            self._messages[self._reply] = reply._replace(parts=(*reply.parts, Call(action)))
        self._messages.append(Message("tool", shown_with(result, tuple(images))))

    def add_answer(self, text: str) -> None:
        """Add a reply that is no call, unless `add_reply` has just done so."""
        if self._reply != len(self._messages) - 1:
            self._messages.append(Message.of("assistant", text))

    def add_user(self, text: str) -> None:
        self._messages.append(Message.of("user", text))

    def messages(self) -> list[dict[str, Any]]:
        return as_openai(self._messages)
