"""The settings under which a model is evaluated: those that it was trained with, where they apply."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ragenv.config.loader import Layer, escape
from ragenv.config.presets import PlaySettings, env_layer, play_settings, profile_chain
from ragenv.errors import UsageError
from ragenv.evaluation.evaluate import Contestant, local_models
from ragenv.runs import PROMPT_FORMAT_FILE

_CAN_RUN_CODE = {"tools", "reward_function", "tool_server", "sandbox", "games"}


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
    own: Layer = escape({key: stored[key] for key in ("envs", "turn", "context")})
    if env in (None, stored["env"]):
        if not _in_run(str(player.model)) and (risky := next(_risky(own["envs"]), None)):
            if config is None:
                raise UsageError(
                    f"{player.model} was trained with {risky}, which can run code here. If you trust "
                    f"it, pass its {PROMPT_FORMAT_FILE} as --config."
                )
            own["envs"] = {}
        return play_settings(None, overrides, config=config, profile=stored["profile"], stored=own)
    envs = env_layer(str(env), profile_chain(stored["profile"]))["envs"]
    return play_settings(
        env, overrides, config=config, profile=stored["profile"], stored=_carried(own, envs)
    )


def _in_run(model: str) -> bool:
    """A run folder is the user's own. A model by itself may be anybody's."""
    path = Path(model).expanduser().absolute()
    return path.is_dir() and any((each / "checkpoints").is_dir() for each in (path, path.parent))


def _risky(envs: Layer) -> Iterator[str]:
    for tag, env in envs.items():
        if not re.fullmatch(r"ragenv/\w+-v\d+", env["id"]):
            yield f"envs.{tag}.id={env['id']}"
        for key in sorted(env["options"].keys() & _CAN_RUN_CODE):
            yield f"envs.{tag}.options.{key}"


def _carried(own: Layer, envs: Layer) -> Layer:
    """To another setting of the same environment go the prompt format and the style of observation."""
    [trained, *others] = own["envs"].values()
    if others or any(env["id"] != trained["id"] for env in envs.values()):
        return {}
    style = {key: value for key, value in trained["options"].items() if key == "observation"}
    return {**own, "envs": {tag: {"options": style} for tag in envs}}
