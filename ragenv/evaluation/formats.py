"""The settings under which a model is evaluated: those that it was trained with, where they apply."""

from collections.abc import Sequence
from pathlib import Path

from ragenv.config.loader import Layer
from ragenv.config.presets import PlaySettings, env_layer, play_settings, profile_chain
from ragenv.evaluation.evaluate import Contestant, local_models


def settings_for(
    player: Contestant,
    env: str | None,
    overrides: Sequence[str] = (),
    config: Path | None = None,
    profile: str | None = None,
) -> PlaySettings:
    """A model that ragenv has not trained gets the profile that training it here would use."""
    is_local = player.model is not None and not player.api_base
    stored = local_models().prompt_format(player.model) if is_local and not profile else None
    if stored is None:
        profile = profile or (local_models().default_profile(player.model) if is_local else "gpu")
        return play_settings(env, overrides, config=config, profile=profile)
    own = {key: stored[key] for key in ("envs", "turn", "context")}
    if env in (None, stored["env"]):
        return play_settings(None, overrides, config=config, profile=stored["profile"], stored=own)
    envs = env_layer(str(env), profile_chain(stored["profile"]))["envs"]
    return play_settings(
        env, overrides, config=config, profile=stored["profile"], stored=_carried(own, envs)
    )


def _carried(own: Layer, envs: Layer) -> Layer:
    """To another setting of the same environment go the prompt format and the style of observation."""
    [trained, *others] = own["envs"].values()
    if others or any(env["id"] != trained["id"] for env in envs.values()):
        return {}
    style = {key: value for key, value in trained["options"].items() if key == "observation"}
    return {**own, "envs": {tag: {"options": style} for tag in envs}}
