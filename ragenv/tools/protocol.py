"""What a tool is."""

import inspect
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeVar, get_args

import PIL.Image
from pydantic import ConfigDict, PydanticUserError, ValidationError, create_model

from ragenv.chat.calls import CallError
from ragenv.chat.image_tokens import UNSEEN_IMAGE
from ragenv.errors import UsageError, first_line
from ragenv.images import BadImageSize, Image, is_image
from ragenv.runtime.threads import run_async
from ragenv.tasks.image_files import starts_as_image
from ragenv.user.code import Custom, custom_argument

T = TypeVar("T")

_STATE_ADVICE = "The type of a parameter for the episode's state is ragenv.tools.EpisodeState."
_MOST_PRINTED_NUMBERS = 1000  # Of a larger array, NumPy and PyTorch print only the corners.
_IS_STATE = object()
EpisodeState = Annotated[T, _IS_STATE]
"""Marks the parameter of a function tool that gets the episode's state. The model does not see it.

It is written as `db: EpisodeState`, or with the state's type, as `db: EpisodeState[dict]`.
"""


@dataclass(frozen=True, slots=True)
class ToolResult:
    text: str
    reward: float = 0.0
    """Added to the reward of the step."""
    failed: bool = False
    """The call was understood, but did not work."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Numbers to report. The episode's metric `TOOL/NAME` is their mean over its calls."""
    images: Sequence[Any] = ()
    """RGB arrays, Pillow's images or the bytes of image files, which are shown after the text."""

    def __post_init__(self) -> None:
        given = self.images if isinstance(self.images, list | tuple) else [self.images]
        object.__setattr__(self, "images", tuple(map(_as_image, given)))


class Tool:
    """One object serves many episodes at once, so what it keeps for one is what `create` returns.

    An exception from `execute` is shown to the model. Raise `ragenv.Outage` for a failure that is
    not the model's doing, and the episode is left unscored.
    """

    schema: Mapping[str, Any]
    """`{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}`"""

    blocking: bool = True
    """A call may wait or take long, so episodes should make theirs in threads."""

    sees_answer: bool = False
    """`create` is given the task's answer as `ground_truth`."""

    sees_state: bool = False
    """`create` is given the state that all the episode's tools share, as `state`."""

    returns_images: bool = False
    """It is of no use without its images, so training refuses a model that reads only text."""

    refuses_unlisted_arguments: bool = True
    """If the schema lists `properties` and is silent on others, a call with any other is refused."""

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])

    def create(self, **kwargs: Any) -> Any:
        """Start an episode. The keywords of all three methods come from the dataset's row."""
        return kwargs["state"] if self.sees_state else None

    def execute(self, state: Any, arguments: dict[str, Any], **kwargs: Any) -> ToolResult | str:
        raise NotImplementedError

    def release(self, state: Any, **kwargs: Any) -> None:
        """End an episode."""


def function_tool(function: Callable[..., Any]) -> Tool:
    """A tool whose schema comes from the function's types and docstring."""
    return _FunctionTool(function)


def as_result(value: Any, as_text: Callable[[Any], str] = str) -> ToolResult:
    """What a tool returned. It may be an image, or a list or a dict that has images in it."""
    if isinstance(value, ToolResult):
        return value
    images: list[Any] = []

    def numbered(part: Any) -> Any:
        if _is_meant_as_image(part):
            images.append(part)
            return f"[image {len(images)}]"
        if isinstance(part, dict):
            return {key: numbered(item) for key, item in part.items()}
        return list(map(numbered, part)) if isinstance(part, list | tuple) else part

    rest = numbered(value)
    if not images:
        return ToolResult(value if isinstance(value, str) else as_text(value))
    if isinstance(value, dict) and value.keys() == {"text", "image"}:  # As an observation is.
        return ToolResult(str(rest["text"]), images=images)
    parts = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(part, str) or _is_meant_as_image(part) for part in parts):
        return ToolResult("\n".join(part for part in parts if isinstance(part, str)), images=images)
    return ToolResult(_as_json(rest), images=images)


def _is_meant_as_image(value: Any) -> bool:
    """True also of what `Image.of` will refuse, such as floats, since as text it would say nothing."""
    if isinstance(value, bytes):
        return starts_as_image(value)
    if is_image(value) or hasattr(type(value), "savefig"):  # The second is Matplotlib's figure.
        return True
    shape = getattr(value, "shape", None)
    if not (isinstance(shape, tuple) and len(shape) == 3):
        return False
    return bool({shape[0], shape[2]} & {1, 3, 4}) and math.prod(shape) > _MOST_PRINTED_NUMBERS


def _as_image(value: Any) -> Image:
    try:
        return Image.decode(value) if isinstance(value, bytes) else Image.of(value)
    except BadImageSize:
        raise
    except UsageError as error:
        if isinstance(value, bytes):  # The model may have chosen the file, so it is told.
            raise OSError(str(error)) from None
        raise UsageError(
            f"A tool returned an image in a form that cannot be shown. {error}"
        ) from None


def with_sent_images(result: ToolResult, files: Sequence[str]) -> ToolResult:
    """`result` with the images that a server sent in base64. One that cannot be read leaves a note."""
    lines, images = [result.text], []
    for file in files:
        try:
            images.append(Image.from_base64(file))
        except UsageError as error:
            lines.append(f"[image, which cannot be shown: {error}]")
    return replace(result, text="\n".join(filter(None, lines)), images=images)


def without_images(result: ToolResult) -> ToolResult:
    """`result` for a reader of text alone. A note stands for each image."""
    lines = [result.text, *[UNSEEN_IMAGE] * len(result.images)]
    return replace(result, text="\n".join(filter(None, lines)), images=())


def awaited(result: Any) -> Any:
    """The result of a call that may have been to a coroutine function."""
    return run_async(result) if inspect.iscoroutine(result) else result


class _FunctionTool(Tool):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._takes_custom = False
        self._state_keys: list[str] = []
        name = function.__name__
        description, _, rest = (inspect.getdoc(function) or "").partition("\nArgs:")
        described = dict(re.findall(r"^\s+(\w+)(?: \(.*\))?: (.+)$", rest, re.MULTILINE))
        fields: dict[str, Any] = {}
        signature = inspect.signature(function, eval_str=True)
        self.returns_images = _names_an_image(signature.return_annotation)
        for key, parameter in signature.parameters.items():
            if key == "custom" and parameter.annotation in (parameter.empty, Custom):
                self._takes_custom = True  # These are the user's settings, and not the model's.
                continue
            if parameter.annotation is parameter.empty or "*" in str(parameter).partition(":")[0]:
                raise UsageError(
                    f"The tool {name} needs a plain, typed parameter for '{key}'. {_STATE_ADVICE}"
                )
            if _IS_STATE in getattr(parameter.annotation, "__metadata__", ()):
                self._state_keys.append(key)
                self.sees_state = True
                continue
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[key] = (parameter.annotation, default)
        config = ConfigDict(coerce_numbers_to_str=True, protected_namespaces=())
        try:
            self._model = create_model(name, __config__=config, **fields)
            parameters = self._model.model_json_schema()
        except PydanticUserError as error:
            raise UsageError(
                f"The tool {name} has a type that JSON lacks: {first_line(error)} {_STATE_ADVICE}"
            ) from None
        del parameters["title"]
        for key, entry in parameters["properties"].items():
            entry.pop("title", None)
            if key in described:
                entry["description"] = described[key]
        about = {"name": name, "description": description.strip(), "parameters": parameters}
        self.schema = {"type": "function", "function": about}

    def execute(self, state: Any, arguments: dict[str, Any], **kwargs: Any) -> ToolResult | str:
        try:
            checked = self._model.model_validate(arguments)
        except ValidationError as error:
            mistake = error.errors()[0]
            raise CallError(f"{'.'.join(map(str, mistake['loc']))}: {mistake['msg']}") from None
        custom = custom_argument(self._function) if self._takes_custom else {}
        shared = dict.fromkeys(self._state_keys, state)
        result = awaited(self._function(**dict(checked), **custom, **shared))
        whole = as_result(result, _as_json)
        return whole if whole.images or whole is result else whole.text


def _as_json(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)


def _names_an_image(annotation: Any) -> bool:
    """Whether a type is Pillow's image, or holds it, as `tuple[str, Image]` does."""
    return annotation is PIL.Image.Image or any(map(_names_an_image, get_args(annotation)))
