"""From a command line to settings. Later wins: profile, preset, `--config`, flags, overrides."""

import re
from collections.abc import Callable
from pathlib import Path

from ragenv.config.loader import PRESETS, Layer, interpolate, merge, names_in, read_layer
from ragenv.config.presets import PROFILES, completed, env_layer, profile_chain
from ragenv.errors import UsageError
from ragenv_train.config.settings import TINY, RunSettings


def resolve(config: Path | None, given: Layer, has_gpu: Callable[[], bool]) -> RunSettings:
    """`given` holds the flags and overrides."""
    file = read_layer(config) if config else {}
    user = merge([file, given])
    env = user.get("env")
    if env is None and not completed(user)["envs"]:
        raise UsageError(
            f"Name an environment with --env. Presets: {', '.join(names_in(PRESETS))}."
        )
    for key in ("env", "profile"):
        if "format_version" in file and user.get(key) != file.get(key, user.get(key)):
            raise UsageError(
                f"{config} holds a run's whole settings, so --{key} cannot change them."
            )

    def layers(profiles: list[str]) -> Layer:
        preset = {} if env is None else env_layer(str(env), profiles)
        return merge([preset, read_layer(config, profiles) if config else {}, given])

    defaults = RunSettings.model_construct().model_dump(mode="json")
    profile = _choose_profile(layers([]), has_gpu)
    above = layers(profile_chain(profile))
    merged = completed(merge([read_layer(PROFILES / f"{profile}.yaml"), above]))
    settings = RunSettings.parse(interpolate({**merged, "profile": profile}, defaults))
    return settings.model_copy(update={"out": settings.out or _default_out(settings)})


def _choose_profile(layer: Layer, has_gpu: Callable[[], bool]) -> str:
    if (profile := layer.get("profile")) is not None:
        return str(profile)
    model = layer["model"] if isinstance(layer.get("model"), dict) else {}
    if model.get("name") == TINY:
        return TINY
    return "gpu" if model.get("device") != "cpu" and has_gpu() else "laptop"


def _default_out(settings: RunSettings) -> str:
    env = (settings.env or "+".join(settings.train.tags or settings.envs)).rpartition(":")[2]
    parts = (env, Path(settings.model.name).name, settings.seed)
    return "runs/" + "-".join(re.sub(r"[^\w.+-]", "_", str(part)) for part in parts)
