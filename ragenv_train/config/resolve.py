"""From a command line to settings. Later wins: profile, preset, `--config`, flags, overrides."""

import re
from collections.abc import Callable
from pathlib import Path

from ragenv.config.loader import (
    PRESETS,
    Layer,
    interpolate,
    merge,
    names_in,
    preset_path,
    read_layer,
)
from ragenv.errors import UsageError, suggest
from ragenv_train.config.settings import TINY, RunSettings

_PROFILES = PRESETS / "profiles"
_GYMNASIUM_ID = re.compile(r"(?:.*[:/])?(.+)-v\d+")


def resolve(config: Path | None, given: Layer, has_gpu: Callable[[], bool]) -> RunSettings:
    """`given` holds the flags and overrides."""
    user = merge([read_layer(config) if config else {}, given])
    env = user.get("env")
    if env is None and "envs" not in user:
        raise UsageError(
            f"Name an environment with --env. Presets: {', '.join(names_in(PRESETS))}."
        )

    def layers(profiles: list[str]) -> Layer:
        preset = {} if env is None else _env_layer(str(env), profiles)
        return merge([preset, read_layer(config, profiles) if config else {}, given])

    defaults = RunSettings.model_construct().model_dump(mode="json")
    profile = _choose_profile(layers([]), has_gpu)
    profiles = ["laptop", TINY] if profile == TINY else [profile]
    merged = merge([read_layer(_PROFILES / f"{profile}.yaml"), layers(profiles)])
    settings = RunSettings.parse(interpolate({**merged, "profile": profile}, defaults))
    return settings.model_copy(update={"out": settings.out or _default_out(settings)})


def _env_layer(env: str, profiles: list[str]) -> Layer:
    if gymnasium_id := _GYMNASIUM_ID.fullmatch(env):
        return {"envs": {gymnasium_id[1]: {"id": env}}}
    return read_layer(preset_path(env), profiles)


def _choose_profile(layer: Layer, has_gpu: Callable[[], bool]) -> str:
    if (profile := layer.get("profile")) is not None:
        if profile not in (known := names_in(_PROFILES)):
            raise UsageError(f"Unknown profile '{profile}'. {suggest(str(profile), known)}")
        return str(profile)
    model = layer["model"] if isinstance(layer.get("model"), dict) else {}
    if model.get("name") == TINY:
        return TINY
    return "gpu" if model.get("device") != "cpu" and has_gpu() else "laptop"


def _default_out(settings: RunSettings) -> str:
    parts = (settings.env or "+".join(settings.envs), Path(settings.model.name).name, settings.seed)
    return "runs/" + "-".join(re.sub(r"[^\w.+-]", "_", str(part)) for part in parts)
