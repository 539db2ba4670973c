"""The resolver: from what the user gave to validated settings, for training and for playing alike.

Later wins: built-in defaults, profile, task, recipe, what a trained model brings, and the user's own.
The steps are `add_defaults`, then `add_model_format` if ragenv trained the model, then `validate`.
"""

import contextlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ragenv.config import flags
from ragenv.config.loader import PRESETS, Layer, flatten, merge, names_in, nest, section
from ragenv.config.play import PlaySettings
from ragenv.config.presets import (
    ADD_ONS,
    GYM_TASK_OPTIONS,
    Layers,
    read_config,
    read_profile,
    read_recipe,
    read_task,
    standard_tags,
)
from ragenv.config.settings import QA_ENV, EnvSettings
from ragenv.config.storable import StorableSettings
from ragenv.config.trained import format_for
from ragenv.errors import UsageError

logger = logging.getLogger(__name__)

TINY, MICRO, TINY_VISION = "tiny", "micro", "tiny-vision"
RANDOM_MODELS = (TINY, MICRO, TINY_VISION)
"""The built-in models, which start from random weights."""

Resolved = TypeVar("Resolved", bound=StorableSettings)
Conflict = tuple[Callable[[dict[str, Any]], object], dict[str, Any]]
"""A test of the dotted settings, and the changes that remove the conflict which it finds."""

_USUAL_RECIPES = {
    "pretrained": "long_starpo_s",
    "small": "small_ppo",
    "random": "small_ppo+from_scratch",
}
_CONVERSATION_TURNS, _CONVERSATION_ACTIONS = 30, 60
_KIND_OF_MODEL = {"gpu": "pretrained", "laptop": "small", "tiny": "random"}
VISION_MODELS = {
    "pretrained": "Qwen/Qwen3-VL-2B-Instruct",
    "small": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "random": TINY_VISION,
}


def _restricts_too_much(settings: dict[str, Any]) -> bool:
    needs_room = settings["context.think"] is True or settings["context.dialect"] != "bare"
    return settings["context.restrict_actions"] is True and needs_room


_PLAY_CONFLICTS: list[Conflict] = [
    (_restricts_too_much, {"context.restrict_actions": False}),
    (_restricts_too_much, {"context.dialect": "bare", "context.think": False}),
    (lambda s: s["turn.min_turns"] >= s["turn.max_turns"], {"turn.min_turns": 0}),
]


def add_defaults(layers: Layers, profile: str, model: str | None = None) -> Layers:
    """Put the profile, the task and the recipe below the user's settings.

    `layers.defaults` holds the tasks that the user's file includes. With `model=None`, the model is
    the recipe's, or else the profile's. For a task with images, it is one of that size that sees.
    """
    machine, user = read_profile(profile), dict(layers.user)
    if "format_version" in user and "envs" in user:  # Stored settings are whole.
        return layers
    task = _task(layers)
    kind = "random" if model in RANDOM_MODELS else _KIND_OF_MODEL[profile]
    name = usual = _recipe_for(kind, task.get("recipe"))
    if isinstance(user.get("recipe"), dict):
        name = _recipe_for(kind, user.pop("recipe"))
    name = str(user.get("recipe") or name)
    if name.partition("+")[0] in ADD_ONS:
        raise UsageError(f"{name} only adds to another recipe. Name both: --recipe {usual}+{name}.")
    recipe = read_recipe(name)
    defaults = merge([machine, task, recipe.defaults, {"profile": profile, "recipe": name}])
    user = merge([recipe.user, user])
    if _shows_images(merge([defaults, user])):
        kind = "random" if section(defaults, "model").get("name") in RANDOM_MODELS else kind
        defaults = merge([defaults, {"model": {"name": VISION_MODELS[kind]}}])
    if model is None:
        model = section(merge([defaults, user]), "model").get("name")
    return _with_room_to_talk(Layers(_for_model(defaults, model), _for_model(user, model)))


def prefers_random_weights(layers: Layers) -> bool:
    """Whether the task trains random weights where there is no GPU, and the user names no recipe.

    One with images does, as a CPU takes seconds for each image in a pretrained model.
    """
    merged = merge([_task(layers), layers.user])
    if isinstance(merged.get("recipe"), str):
        return False
    return section(merged, "recipe").get("without_gpu") == "random" or _shows_images(merged)


def origin_of(prompt_format: Layer) -> str:
    """The model that a trained one counts as: `tiny`, if its training began from random weights."""
    return TINY if prompt_format["profile"] == TINY else str(prompt_format["base"]["name"])


def add_model_format(layers: Layers, trained: Layer, *, with_replies: bool) -> Layers:
    """Put the format that a model was `trained` in above the defaults, as far as it fits the task."""
    now = completed(merge([PlaySettings.built_in(), *layers]))
    try:
        kept = format_for(trained, now, with_replies)
    except (TypeError, AttributeError):  # A value of the wrong type, which validation reports.
        return layers
    return Layers(merge([layers.defaults, kept]), layers.user)


def validate(
    kind: type[Resolved], merged: Layer, user: Layer, conflicts: Sequence[Conflict] = ()
) -> tuple[Resolved, list[str]]:
    """The `merged` settings, and a note for each default that gave way to the `user`'s settings.

    A conflict that only a change to the user's own settings would remove is a mistake.
    """
    merged, chosen, notes = completed(merged), flatten(user), []
    if not merged["envs"]:
        raise UsageError(f"Name an environment with --env. Known: {', '.join(names_in(PRESETS))}.")
    built_in = kind.built_in()
    for is_found, changes in (*_PLAY_CONFLICTS, *conflicts):
        now = flatten(merge([built_in, merged]))
        # A test may meet a value that is absent or not valid, which is no conflict.
        with contextlib.suppress(KeyError, TypeError, ArithmeticError):
            needed = {key: value for key, value in changes.items() if now[key] != value}
            if is_found(now) and not needed.keys() & chosen.keys():
                merged = merge([merged, nest(needed)])
                notes += [
                    f"{key} is {value} instead of the default {now[key]}, to suit your settings."
                    for key, value in needed.items()
                ]
    return kind.from_layer(merged), notes


def play_settings(
    env: str | None,
    given: Layer | None = None,
    *,
    config: flags.Config = None,
    recipe: flags.Recipe = None,
    profile: flags.Profile = None,
) -> PlaySettings:
    """The settings for playing `env` with no particular model."""
    return validate_play(play_layers(env, given, config, profile, recipe))


def play_layers(
    env: str | None,
    given: Layer | None,
    config: flags.Config,
    profile: flags.Profile,
    recipe: flags.Recipe,
    model: str = "",
) -> Layers:
    """`add_defaults` for the commands that only play. `given` may hold no setting for training."""
    given, profile = given or {}, profile or "gpu"
    PlaySettings.refuse_unknown(given.keys() - {"options"})
    file = read_config(Path(config) if config else None, profile)
    named = {key: str(name) for key, name in (("env", env), ("recipe", recipe)) if name}
    check_stored_names(file.user, named)
    options = {k: v for k, v in section(given, "options").items() if k in GYM_TASK_OPTIONS}
    chosen = merge([file.user, named, {"options": options} if options else {}])
    defaults, user = add_defaults(Layers(file.defaults, chosen), profile, model)
    user = merge([_as_in_validation(user), given])
    return _with_room_to_talk(Layers(_as_in_validation(defaults), user))


def validate_play(layers: Layers) -> PlaySettings:
    """`validate` for the environments that validation plays. Settings for training are left out."""
    merged = completed(merge(layers))
    played = _tags(merged, "val") or _tags(merged, "train")
    if played and isinstance(merged["envs"], dict):
        merged["envs"] = {tag: env for tag, env in merged["envs"].items() if tag in played}
    kept = {key: merged[key] for key in PlaySettings.model_fields if key in merged}
    settings, notes = validate(PlaySettings, kept, layers.user)
    for note in notes:
        logger.warning("%s", note)
    return settings


def check_stored_names(file: Layer, given: Layer) -> None:
    """A stored file is whole, so another task, recipe or profile would have no effect on it."""
    is_stored = file.keys() >= {"format_version", "envs"}
    for key in ("env", "recipe", "profile"):
        if is_stored and key in given and given[key] != file.get(key):
            raise UsageError(
                f"--config holds a run's whole settings, so --{key} cannot change them."
            )


def completed(layer: Layer) -> Layer:
    """Add the standard tags that are named but not defined, and spell out the shorthands."""
    layer, envs = dict(layer), layer.get("envs") or {}
    if not isinstance(envs, dict):
        return layer
    named = [*_tags(layer, "train"), *_tags(layer, "val")]
    if wanted := [tag for tag in (*envs, *named) if "id" not in section(envs, tag)]:
        standard = standard_tags()
        envs = merge([{tag: standard[tag] for tag in wanted if tag in standard}, envs])
    if "options" in layer and envs:
        played = list(dict.fromkeys(named or envs))
        if len(played) != 1:
            raise UsageError("options.KEY needs exactly one environment; use envs.TAG.options.KEY.")
        envs = merge([envs, {played[0]: {"options": layer.pop("options")}}])
    if section(layer, "turn").get("max_turns", 1) is None:
        usual = EnvSettings.model_fields["max_actions"].default
        budgets = [section(envs, tag).get("max_actions", usual) for tag in envs]
        most = max((each for each in budgets if isinstance(each, int)), default=usual)
        layer["turn"] = layer["turn"] | {"max_turns": most}
    return layer | {"envs": envs}


def _task(layers: Layers) -> Layer:
    env = layers.user.get("env")
    named = read_task(str(env), section(layers.user, "options")) if env else {}
    task = merge([named, layers.defaults])
    # A task may name other recipes for the case that `options.tasks` replaces its generated tasks.
    own = section(section(task, "recipe"), "with_own_tasks")
    entries = [layers.user, *section(layers.user, "envs").values()]
    if own and any(isinstance(e, dict) and section(e, "options").get("tasks") for e in entries):
        return merge([task, {"recipe": own}])
    return task


def _shows_images(layer: Layer) -> bool:
    entries = [layer, *(section(section(layer, "envs"), tag) for tag in section(layer, "envs"))]
    return any(section(entry, "options").get("observation") == "image" for entry in entries)


def _with_room_to_talk(layers: Layers) -> Layers:
    """A conversation with a simulated user has higher default limits than a question."""
    merged = merge(layers)
    envs = section(merged, "envs")
    limits = {
        tag: {"max_actions": _CONVERSATION_ACTIONS}
        for tag in envs
        if section(envs, tag).get("id") == QA_ENV
        and any(section(each, "options").get("user") for each in (merged, envs[tag]))
    }
    if not limits:
        return layers
    # The limit on turns holds for every environment, so it rises only if all are conversations.
    turn = {"turn": {"max_turns": _CONVERSATION_TURNS}} if len(limits) == len(envs) else {}
    return Layers(merge([layers.defaults, {"envs": limits}, turn]), layers.user)


def _recipe_for(kind: str, named: str | Layer | None) -> str:
    """A task names one recipe, or one for each kind of model, or none."""
    return named if isinstance(named, str) else str((_USUAL_RECIPES | (named or {}))[kind])


def _tags(layer: Layer, stream: str) -> list[str]:
    tags = section(layer, stream).get("tags")
    return [str(tag) for tag in tags] if isinstance(tags, list) else []


def _for_model(layer: Layer, model: object) -> Layer:
    """Apply the section `if_random_weights`, or drop it."""
    rest = {key: value for key, value in layer.items() if key != "if_random_weights"}
    return merge([rest, section(layer, "if_random_weights")]) if model in RANDOM_MODELS else rest


def _as_in_validation(layer: Layer) -> Layer:
    """Training may keep its episodes short. Any other play gets as many turns as validation."""
    max_turns = section(layer, "val").get("max_turns")
    return merge([layer, {"turn": {"max_turns": max_turns}}]) if max_turns else layer
