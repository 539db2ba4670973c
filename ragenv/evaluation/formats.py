"""The settings under which a model is evaluated: those that it was trained with, where they apply."""

import logging
from pathlib import Path

from ragenv.config.loader import Layer, escape, merge
from ragenv.config.play import PlaySettings
from ragenv.config.presets import Layers
from ragenv.config.resolve import add_model_format, origin_of, play_layers, validate_play
from ragenv.config.trained import (
    format_changes,
    is_own,
    registered_name,
    run_of,
    same_env,
    trained_with,
)
from ragenv.errors import UsageError
from ragenv.evaluation.evaluate import PlayerSettings, local_models
from ragenv.evaluation.trust import needs_consent
from ragenv.files.runs import PROMPT_FORMAT_FILE

logger = logging.getLogger(__name__)

_FORMAT_OF_ENV = ("instructions", "extra_instructions", "turn", "context")


def settings_for(
    player: PlayerSettings,
    env: str | None,
    given: Layer | None = None,
    config: Path | None = None,
    profile: str | None = None,
    recipe: str | None = None,
) -> PlaySettings:
    """The settings under which `player` is evaluated on `env`, by default its training environment.

    A model plays in the format that it was trained in, unless a `recipe` or a `profile` is named. One
    that ragenv has not trained gets the format that training it here would use.
    """
    model, stored = player.name, _stored(player)
    if stored is None:
        if _is_local(player) and not (profile or env or config or given):
            raise UsageError(
                f"{model} is not a run, a checkpoint or a model that ragenv trained. Check the path, "
                "or name a task with --env."
            )
        if _is_local(player) and not profile:
            profile = local_models().default_profile(model)
        return validate_play(play_layers(env, given, config, profile, recipe, model))
    trained, keeps_format = trained_with(stored, model), not (profile or recipe)
    if keeps_format and (
        env is None or registered_name(env) == registered_name(stored["env"] or "")
    ):
        layers = play_layers(None, given, config, stored["profile"], None)
        task = _trusted(model, stored, env, layers, has_config=config is not None)
        return validate_play(Layers(merge([layers.defaults, task]), layers.user))
    profile = profile or stored["profile"]
    plays_own_task = env is None and config is None  # It does so in the format that was asked for.
    task_name = stored["env"] if plays_own_task else env
    layers = play_layers(task_name, given, config, profile, recipe, origin_of(stored))
    if plays_own_task:
        task = _trusted(model, stored, None, layers, has_config=False)
        own = {key: value for key, value in task.items() if key not in ("turn", "context")}
        layers = Layers(layers.defaults | own, layers.user)
    layers = add_model_format(layers, trained, with_replies=keeps_format)
    if any(same_env(trained, tag, each) for tag, each in layers.defaults.get("envs", {}).items()):
        layers.defaults["custom"] = trained.get("custom", {})
    settings = validate_play(layers)
    for note in format_changes(trained, settings.context):
        logger.warning("%s", note)
    return settings


def settings_beside(
    first: PlaySettings, rival: PlayerSettings, given: Layer, config: Path | None
) -> PlaySettings:
    """The tasks of `first`, in the rival's own format if ragenv trained it on that environment."""
    if (stored := _stored(rival)) is None:
        return first
    tasks, trained = escape(first.as_given()), trained_with(stored, rival.name)
    for tag, env in tasks["envs"].items():
        if (own := same_env(trained, tag, env)) is None:
            return first
        env["options"].pop("observation", None)
        env["options"] |= {
            key: value for key, value in own["options"].items() if key == "observation"
        }
        env |= {key: own[key] for key in _FORMAT_OF_ENV}
    tasks |= {"turn": trained["turn"], "context": trained["context"]}
    return validate_play(
        Layers(tasks, play_layers(None, given, config, stored["profile"], None).user)
    )


def _trusted(model: str, stored: Layer, env: str | None, layers: Layers, has_config: bool) -> Layer:
    """The model's own task, if it needs no consent or the user gives again what does."""
    trained, own = trained_with(stored, model), is_own(model, stored)
    for each in trained["envs"].values():
        if env and ":" in env and registered_name(each["id"]) == registered_name(env):
            each["id"] = env  # Its file may have moved, or be seen from another folder.
    if has_config and "envs" in merge(layers) and any(needs_consent(model, trained, env, {}, own)):
        trained["envs"] = {}  # The file's environments take their place.
    if risky := next(needs_consent(model, trained, env, layers.user, own), None):
        folder = run_of(model)
        file = folder / "config.yaml" if folder else f"its {PROMPT_FORMAT_FILE}"
        raise UsageError(
            f"{model} was trained with {risky}, which can run code here, or use a key. If you trust "
            f"it, pass {file} as --config. Or give that setting yourself, with --env file.py:MyEnv "
            "or KEY=VALUE."
        )
    return trained


def _is_local(player: PlayerSettings) -> bool:
    return player.model is not None and not player.api_base


def _stored(player: PlayerSettings) -> Layer | None:
    return local_models().prompt_format(player.model) if _is_local(player) else None
