"""From a command line to settings. Later wins: profile, preset, `--config`, flags, overrides."""

import logging
import re
from collections.abc import Callable
from pathlib import Path

from ragenv.config.loader import PRESETS, Layer, flatten, interpolate, merge, names_in, read_layer
from ragenv.config.presets import PROFILES, completed, env_layer, profile_chain
from ragenv.errors import UsageError
from ragenv_train.config.algorithm import GROUP_ESTIMATORS
from ragenv_train.config.foreign import Translation, read_config
from ragenv_train.config.idle import idle_settings
from ragenv_train.config.models import TINY
from ragenv_train.config.settings import RunSettings

logger = logging.getLogger(__name__)

_STALE_IMPORTANCE_CAP = 2.0


def resolve(config: Path | None, given: Layer, has_gpu: Callable[[], bool]) -> RunSettings:
    """`given` holds the flags and overrides."""
    file = read_config(config) if config else {}
    whole = "format_version" in file
    for key in ("env", "profile"):
        if whole and given.get(key, file.get(key)) != file.get(key, given.get(key)):
            raise UsageError(
                f"{config} holds a run's whole settings, so --{key} cannot change them."
            )
    first = Translation(file, given)
    if first.env is None and not completed(first.layer)["envs"]:
        raise UsageError(
            f"Name an environment with --env. Presets: {', '.join(names_in(PRESETS))}."
        )
    profile = _choose_profile(
        merge([env_layer(first.env, []) if first.env else {}, first.layer]), has_gpu
    )
    chain = profile_chain(profile)
    preset = env_layer(first.env, chain) if first.env and not (whole and "envs" in file) else {}
    defaults = RunSettings.model_construct().model_dump(mode="json")
    below = merge([read_layer(PROFILES / f"{profile}.yaml"), preset])
    user = Translation(
        read_config(config, chain) if config else {}, given, merge([defaults, below])
    )
    merged = completed(merge([below, user.layer]))
    if any("steps" in layer and "epochs" not in layer for layer in (given, user.layer)):
        merged["epochs"] = None
    settings = RunSettings.parse(interpolate({**merged, "profile": profile}, defaults))
    for note in (*user.notes, *idle_settings(settings, flatten(given if whole else user.own))):
        logger.warning("%s", note)
    return _implied(settings)


def _implied(settings: RunSettings) -> RunSettings:
    changes: Layer = {"out": settings.out or _default_out(settings)}
    if settings.advantage.estimator in GROUP_ESTIMATORS:  # They normalise raw scores themselves.
        changes["reward"] = settings.reward.updated({"normalization": "identity"})
    if settings.sampler.staleness and settings.loss.importance_cap is None:
        changes["loss"] = settings.loss.updated({"importance_cap": _STALE_IMPORTANCE_CAP})
    return settings.model_copy(update=changes)


def _choose_profile(layer: Layer, has_gpu: Callable[[], bool]) -> str:
    if (profile := layer.get("profile")) is not None:
        return str(profile)
    model = layer["model"] if isinstance(layer.get("model"), dict) else {}
    if model.get("name") == TINY:
        return TINY
    device = model.get("device")
    return "gpu" if device == "cuda" or (device != "cpu" and has_gpu()) else "laptop"


def _default_out(settings: RunSettings) -> str:
    env = (settings.env or "+".join(settings.train.tags or settings.envs)).rpartition(":")[2]
    parts = (env, Path(settings.model.name).name, settings.seed)
    return "runs/" + "-".join(re.sub(r"[^\w.+-]", "_", str(part)) for part in parts)
