"""From a command line to settings. Later wins: profile, preset, `--config`, flags, overrides."""

import logging
import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path

from ragenv.config import limits
from ragenv.config.loader import PRESETS, Layer, flatten, interpolate, merge, names_in, read_layer
from ragenv.config.presets import PROFILES, completed, env_layer, profile_chain
from ragenv.errors import UsageError
from ragenv.textfiles import read_text
from ragenv.validation import UNKNOWN, Mistakes
from ragenv_train.config.algorithm import GROUP_ESTIMATORS
from ragenv_train.config.foreign.translation import UserSettings
from ragenv_train.config.idle import idle_settings
from ragenv_train.config.models import RANDOM_MODELS, TINY
from ragenv_train.config.settings import RunSettings

logger = logging.getLogger(__name__)

_STALE_IMPORTANCE_CAP = 2.0


def resolve(config: Path | None, given: Layer, has_gpu: Callable[[], bool]) -> RunSettings:
    """The settings of a run. `given` holds the flags and overrides."""
    file = _read_config(config) if config else {}
    is_saved_run = "format_version" in file
    for key in ("env", "profile"):
        if is_saved_run and key in file and key in given and given[key] != file[key]:
            raise UsageError(
                f"{config} holds a run's whole settings, so --{key} cannot change them."
            )
    # The profile selects sections of the file, so it is chosen from what stands outside them.
    outside = UserSettings(file, given)
    profile = _choose_profile(outside, has_gpu)
    chain = profile_chain(profile)
    below = read_layer(PROFILES / f"{profile}.yaml")
    if outside.env and not (is_saved_run and "envs" in file):
        below = merge([below, env_layer(outside.env, chain)])
    defaults = RunSettings.model_construct().model_dump(mode="json")
    user = UserSettings(_read_config(config, chain) if config else {}, given)
    layer, notes, mistakes = user.translate(merge([defaults, below]))
    if mistakes:
        raise Mistakes(mistakes + _unknown_keys(layer))
    merged = completed(merge([below, layer]))
    if outside.env is None and not merged["envs"]:
        presets = ", ".join(names_in(PRESETS))
        raise UsageError(f"Name an environment with --env. Presets: {presets}.")
    if any("steps" in each and "epochs" not in each for each in (given, layer)):
        merged["epochs"] = None  # A preset's epochs would replace the user's steps.
    settings = RunSettings.parse(interpolate({**merged, "profile": profile}, defaults))
    notes += idle_settings(settings, flatten(given if is_saved_run else user.ours))
    for note in notes:
        logger.warning("%s", note)
    return _with_implied(settings)


def _unknown_keys(layer: Layer) -> list[str]:
    try:
        RunSettings.parse({key: value for key, value in layer.items() if key != "options"})
    except Mistakes as error:
        return [line for line in error.lines if line.startswith(UNKNOWN)]
    return []


def _read_config(path: Path, profiles: Sequence[str] = ()) -> Layer:
    if path.suffix.lower() != ".toml":
        # RAGEN's files include verl's defaults by a link, and ragenv's defaults stand in for them.
        return read_layer(path, profiles, skipped={"ppo_trainer"})
    try:
        return tomllib.loads(read_text(path, limits.MAX_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None


def _with_implied(settings: RunSettings) -> RunSettings:
    changes: Layer = {"out": settings.out or _default_out(settings)}
    if settings.advantage.estimator in GROUP_ESTIMATORS:  # They normalise raw scores themselves.
        changes["reward"] = settings.reward.updated({"normalization": "identity"})
    if settings.imitation.alone:  # No critic is then loaded.
        changes["advantage"] = settings.advantage.updated({"estimator": "none"})
    if settings.sampler.staleness and settings.loss.importance_cap is None:
        changes["loss"] = settings.loss.updated({"importance_cap": _STALE_IMPORTANCE_CAP})
    return settings.model_copy(update=changes)


def _choose_profile(user: UserSettings, has_gpu: Callable[[], bool]) -> str:
    layer = merge([env_layer(user.env, []) if user.env else {}, user.ours_and_model_name()])
    if (profile := layer.get("profile")) is not None:
        return str(profile)
    model = layer["model"] if isinstance(layer.get("model"), dict) else {}
    if model.get("name") in RANDOM_MODELS:
        return TINY
    device = model.get("device")
    return "gpu" if device == "cuda" or (device != "cpu" and has_gpu()) else "laptop"


def _default_out(settings: RunSettings) -> str:
    env = (settings.env or "+".join(settings.train.tags or settings.envs)).rpartition(":")[2]
    parts = (env, Path(settings.model.name).name, settings.seed)
    return "runs/" + "-".join(re.sub(r"[^\w.+-]", "_", str(part)) for part in parts)
