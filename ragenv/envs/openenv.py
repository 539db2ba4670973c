"""`ragenv/OpenEnv-v0`: an environment that a running OpenEnv server holds."""

import contextlib
import json
import random
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from ragenv.chat.calls import CallError, is_call, read_call
from ragenv.core import Observation, StepResult
from ragenv.envs.base import TaskEnv
from ragenv.envs.openenv_client import InvalidAction, OpenEnvClient, ServerSettings
from ragenv.errors import Outage, UsageError, suggest
from ragenv.images import Image, with_image_names
from ragenv.spaces import image_space
from ragenv.splits import SPLITS, TEST_SEEDS, Split, split_of, split_version, task_id
from ragenv.tasks.tables import as_text
from ragenv.user.metrics import numbers_in

_NOT_SHOWN = ("metadata", "done", "reward")
_ENCODED_IMAGE = re.compile(r"(data:image/\w+;base64,|iVBORw0KGgo|/9j/)[\w+/]{40}")  # PNG or JPEG.
_TRIAL_SEEDS = 8
_MOST_RESETS = 300  # In search of a task of the split. One task in ten is in a held-out split.
_REMEDY = (
    "If its reset needs further arguments, give them as options.reset. If it has no tasks to hold "
    "out, set options.held_out=false: results are then on the tasks that are trained on."
)

_Seeding = Literal["ignores seeds", "has one task", "ignores splits", "has splits"]

_seeding_by_options: dict[str, _Seeding] = {}


class OpenEnvOptions(ServerSettings):
    action_field: str | None = None
    """The field of the server's action that takes the model's text. By default it is the only
    required field, if that holds text. Without one, the model writes the whole action as JSON."""
    observation_field: str | None = None
    """The field of the observation that the model is shown. By default it is shown all of them."""
    image_field: str | None = None
    """The field of the observation that holds an image, or a list of them. An image is a file in base64,
    a `data:` URL, or rows of RGB pixels."""
    reset: dict[str, Any] = Field(default_factory=dict)
    """Further arguments for the server's `reset`, besides `seed` and `split`."""
    held_out: bool = True
    """Whether validation and test tasks are kept out of training. For that, the seed must decide the
    server's first observation. If false, all splits may play the same tasks."""


class _Start(NamedTuple):
    """The task that the server has just begun."""

    id: str
    observation: Observation


class OpenEnvEnv(TaskEnv[_Start]):
    """Each episode holds one of the server's sessions. `options` are the fields of `OpenEnvOptions`."""

    blocking = True
    count: int | None = None

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        self.tasks = self  # Only the server can pick a task, and that begins the episode.
        self._split = split or "train"
        self._options = settings = OpenEnvOptions.parse(options)
        self._client = OpenEnvClient(settings)
        action, observation = self._client.schemas["action"], self._client.schemas["observation"]
        self._is_ragenv = observation.get("title") == "RagenvObservation"
        self._has_tools = {"tool_name", "arguments"} <= action.get("properties", {}).keys()
        self._action_field = _text_field(action, settings.action_field)
        if self._action_field is None and not self._has_tools:
            form = json.dumps(_without_metadata(action))
            self.instructions = f"An action is a JSON object with this schema: {form}"
        self._shown_field = settings.observation_field or ("text" if self._is_ragenv else None)
        fields = observation.get("properties", {})
        self._image_field = settings.image_field
        for name in (self._shown_field, self._image_field):
            if name and name not in fields:
                hint = suggest(name, fields)
                raise UsageError(f"The server's observation has no field {name}. {hint}")
        if self._is_ragenv and "images" in fields:
            self._image_field = "images"
        self.has_splits, self._splits_by_content = self._is_ragenv, False
        if split and settings.held_out and not self._is_ragenv and split_version() > 1:
            self._keep_splits_apart()

    def pick(self, seed: int | None, index: object, rng: np.random.Generator) -> _Start:
        sent = int(rng.integers(TEST_SEEDS.start)) if seed is None else seed
        if self._split == "test" and not self.has_splits:  # Or it would get validation's seeds.
            sent += TEST_SEEDS.start
        further_seeds = random.Random(sent)
        for _ in range(_MOST_RESETS):
            task = self._start(sent, self._split)
            if not self._splits_by_content or split_of(task_id(task.id)) == self._split:
                return task
            sent = further_seeds.randrange(TEST_SEEDS.start)
        raise UsageError(f"The server has too few tasks for a {self._split} split. {_REMEDY}")

    def begin(self, task: _Start) -> Observation:
        if self._has_tools:
            self.tools = self._list_tools()
        self._total = 0.0
        return task.observation

    def play(self, action: str) -> StepResult:
        if self._has_tools and not is_call(action):  # A reply with no call ends the episode.
            return "The episode is over.", 0.0, True, False, {"success": self._total > 0}
        try:
            result = self._client.step(self._as_fields(action))
        except (InvalidAction, CallError) as error:
            return f"error: {error}", 0.0, False, False, {"success": False, "valid": False}
        metadata = result.observation.get("metadata") or {}
        reward = float(result.reward or 0)
        if self._is_ragenv:  # Whoever plays this environment charges its own format penalty.
            reward -= metadata.get("format_penalty", 0.0)
        self._total += reward
        done = bool(result.done)
        won = done and bool(metadata.get("success", self._total > 0))
        truncated = done and bool(metadata.get("truncated"))
        info = {key: metadata[key] for key in ("valid", "effective") if key in metadata}
        if self._has_tools and result.observation.get("error"):
            info["effective"] = False
        info |= {"success": won, "metrics": numbers_in(metadata.get("metrics") or {})}
        observation = self._as_observation(*self._read(result.observation))
        return observation, reward, done and not truncated, truncated, info

    def end_episode(self) -> None:
        """Give the session back, so that another episode can have it."""
        self._client.end_session()

    def close(self) -> None:
        self.end_episode()

    def _keep_splits_apart(self) -> None:
        """Unless the server has splits of its own, the hash of a task decides its split."""
        key = self._options.model_dump_json()
        if key not in _seeding_by_options:
            _seeding_by_options[key] = self._try_seeds()
        seeding = _seeding_by_options[key]
        self.has_splits = seeding in ("ignores splits", "has splits")
        self._splits_by_content = seeding == "ignores splits"
        if not self.has_splits and self._split != "train":
            found = {
                "ignores seeds": "gives different first observations for the same seed",
                "has one task": "gives the same first observation for every seed",
            }[seeding]
            raise UsageError(
                f"The server at {self._options.url} {found}, so it has no {self._split} tasks. {_REMEDY}"
            )

    def _try_seeds(self) -> _Seeding:
        def tasks(split: Split) -> list[str]:
            names = []
            for seed in range(_TRIAL_SEEDS):
                try:
                    names.append(self._start(seed, split).id)
                except Outage as error:
                    raise UsageError(f"{error} {_REMEDY}") from None
                finally:
                    self._client.end_session()  # As after an episode.
            return names

        by_split = {split: tasks(split) for split in SPLITS}
        if tasks("train") != by_split["train"]:
            return "ignores seeds"
        if len(set(by_split["train"])) == 1:
            return "has one task"
        sets = [set(names) for names in by_split.values()]
        are_apart = len(set.union(*sets)) == sum(map(len, sets))
        return "has splits" if are_apart else "ignores splits"

    def _start(self, seed: int, split: Split) -> _Start:
        result = self._client.reset({"seed": seed, "split": split} | self._options.reset)
        text, images = self._read(result.observation)
        if not self._is_ragenv and _ENCODED_IMAGE.search(text):
            raise UsageError(
                "The server's observation holds an image, which would be shown as text. Name its "
                "field in options.image_field, or show another field with options.observation_field."
            )
        metadata = result.observation.get("metadata") or {}
        id = metadata.get("task_id") or task_id(ascii(with_image_names(text, images)))
        return _Start(str(id), self._as_observation(text, images))

    def _list_tools(self) -> list[dict[str, Any]]:
        listed = self._client.step({"type": "list_tools"}).observation["tools"]
        functions = [
            {"name": t["name"], "description": t["description"], "parameters": t["input_schema"]}
            for t in listed
        ]
        return [{"type": "function", "function": function} for function in functions]

    def _as_fields(self, action: str) -> dict[str, Any]:
        action = action.encode(errors="replace").decode()
        if self._has_tools:
            name, arguments = read_call(action)
            return {"type": "call_tool", "tool_name": name, "arguments": arguments}
        if self._action_field:
            return {self._action_field: action}
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(action), dict):
                return fields
        raise InvalidAction("the action must be a JSON object")

    def _as_observation(self, text: str, images: list[Image]) -> Observation:
        if not images:
            return text
        self.observation_space = image_space()  # No schema says whether there will be images.
        pixels = [image.pixels for image in images]
        return {"text": text, "image": pixels if len(pixels) > 1 else pixels[0]}

    def _read(self, observation: Mapping[str, Any]) -> tuple[str, list[Image]]:
        """The text and the images that the model is shown."""
        if self._is_ragenv:
            self.instructions = observation["instructions"]
            self.actions, self.tools = observation["actions"], observation["tools"]
        images = _read_images(observation.get(self._image_field)) if self._image_field else []
        if self._shown_field:
            return as_text(observation.get(self._shown_field)), images
        if self._has_tools and observation.get("tool_name"):
            text, returned = _tool_result(observation)
            return text, images + returned
        return self._all_fields(observation), images

    def _all_fields(self, observation: Mapping[str, Any]) -> str:
        left_out = (*_NOT_SHOWN, self._image_field)
        shown = {k: v for k, v in observation.items() if k not in left_out and v not in (None, "")}
        if self._has_tools and not shown:  # Such a server has no other place for the task.
            shown = dict(observation.get("metadata") or {})
        if len(shown) == 1:
            return as_text(*shown.values())
        return "\n".join(f"{name}: {as_text(value)}" for name, value in shown.items())


def _tool_result(observation: Mapping[str, Any]) -> tuple[str, list[Image]]:
    if error := observation.get("error"):
        return f"error: {error['message']}", []
    result = observation.get("result")
    if not (isinstance(result, dict) and isinstance(result.get("content"), list)):
        return as_text(result), []
    parts = result["content"]  # As MCP gives them.
    texts = [as_text(part.get("text", part)) for part in parts if part.get("type") != "image"]
    images = _read_images([part.get("data") for part in parts if part.get("type") == "image"])
    return "\n".join(texts), images


def _read_images(value: Any) -> list[Image]:
    """The images in a field, which holds none, one or a list of them."""
    if not value:
        return []
    try:
        if isinstance(value, str):
            return [Image.from_base64(value)]
        if isinstance(value[0], str) or np.ndim(value[0]) == 3:
            return [image for each in value for image in _read_images(each)]
        if np.asarray(value).dtype.kind != "i":
            raise ValueError("Its pixels are not whole numbers from 0 to 255.")
        return [Image.of(np.array(value, np.uint8))]
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise Outage(f"The OpenEnv server sent an image that cannot be read. {error}") from None


def _text_field(schema: Mapping[str, Any], given: str | None) -> str | None:
    fields = _without_metadata(schema)["properties"]
    if given and given not in fields:
        raise UsageError(f"The server's action has no field {given}. {suggest(given, fields)}")
    needed = schema.get("required") or list(fields)
    is_plain = len(needed) == 1 and fields[needed[0]].get("type") == "string"
    return given or (needed[0] if is_plain else None)


def _without_metadata(schema: Mapping[str, Any]) -> dict[str, Any]:
    fields = {
        name: each for name, each in schema.get("properties", {}).items() if name != "metadata"
    }
    return {key: schema[key] for key in ("required", "$defs") if key in schema} | {
        "properties": fields
    }
