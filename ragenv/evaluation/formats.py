"""The settings under which a model is evaluated: those that it was trained with, where they apply."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ragenv.config.loader import Layer, escape, merge
from ragenv.config.presets import PlaySettings, env_layer, play_settings, profile_chain
from ragenv.errors import UsageError
from ragenv.evaluation.evaluate import Contestant, local_models
from ragenv.runs import PROMPT_FORMAT_FILE

logger = logging.getLogger(__name__)

_FORMAT_OF_ENV = ("instructions", "extra_instructions", "turn", "context")
_CAN_RUN_CODE = {"tools", "reward_function", "tool_server", "sandbox", "games"}


def settings_for(
    player: Contestant,
    env: str | None,
    overrides: Sequence[str] = (),
    config: Path | None = None,
    profile: str | None = None,
) -> PlaySettings:
    """A model that ragenv has not trained gets the profile that training it here would use."""
    if profile or (stored := _stored(player)) is None:
        profile = profile or (
            local_models().default_profile(player.model) if _is_local(player) else "gpu"
        )
        return play_settings(env, overrides, config=config, profile=profile)
    own = _own(stored)
    if env is None or _registered(env) == _registered(stored["env"] or ""):
        for each in own["envs"].values():
            if env and ":" in env and _registered(each["id"]) == _registered(env):
                each["id"] = env  # Its file may have moved, or be seen from another folder.
        if not _in_run(str(player.model)) and (risky := next(_risky(own["envs"], env), None)):
            if config is None:
                raise UsageError(
                    f"{player.model} was trained with {risky}, which can run code here. If you trust "
                    f"it, pass its {PROMPT_FORMAT_FILE} as --config."
                )
            own["envs"] = {}
        return play_settings(None, overrides, config=config, profile=stored["profile"], stored=own)
    envs = env_layer(str(env), profile_chain(stored["profile"]))["envs"]
    carried = _carried(player, own, envs)
    return play_settings(env, overrides, config=config, profile=stored["profile"], stored=carried)


def settings_beside(
    first: PlaySettings, rival: Contestant, overrides: Sequence[str], config: Path | None
) -> PlaySettings:
    """The tasks of `first`, in the rival's own format if ragenv trained it on that environment."""
    if (stored := _stored(rival)) is None:
        return first
    given = escape(first.model_dump(mode="json"))
    if not (carried := _carried(rival, _own(stored), given["envs"])):
        return first
    [trained] = _own(stored)["envs"].values()
    for env in given["envs"].values():
        env["options"].pop("observation", None)
        env.update({key: trained[key] for key in _FORMAT_OF_ENV})
    own = merge([given, carried])
    return play_settings(None, overrides, config=config, profile=stored["profile"], stored=own)


def _is_local(player: Contestant) -> bool:
    return player.model is not None and not player.api_base


def _stored(player: Contestant) -> Layer | None:
    return local_models().prompt_format(player.model) if _is_local(player) else None


def _own(stored: Layer) -> Layer:
    own: Layer = escape({key: stored[key] for key in ("envs", "turn", "context")})
    return own


def _registered(env: str) -> str:
    """An id without the file or module that registers it."""
    return env.rpartition(":")[2]


def _in_run(model: str) -> bool:
    """A run folder is the user's own. A model by itself may be anybody's."""
    path = Path(model).expanduser().absolute()
    return path.is_dir() and any((each / "checkpoints").is_dir() for each in (path, path.parent))


def _risky(envs: Layer, typed: str | None) -> Iterator[str]:
    for tag, env in envs.items():
        if env["id"] != typed and not re.fullmatch(r"ragenv/\w+-v\d+", env["id"]):
            yield f"envs.{tag}.id={env['id']}"
        for key in sorted(env["options"].keys() & _CAN_RUN_CODE):
            yield f"envs.{tag}.options.{key}"


def _carried(player: Contestant, own: Layer, envs: Layer) -> Layer:
    """To another setting of the same environment go the prompt format and the style of observation."""
    [trained, *others] = own["envs"].values()
    if others or any(_registered(env["id"]) != _registered(trained["id"]) for env in envs.values()):
        logger.info(
            "%s was trained on other environments, so its prompt format is not used.", player.name
        )
        return {}
    style = {key: value for key, value in trained["options"].items() if key == "observation"}
    return {**own, "envs": {tag: {"options": style} for tag in envs}}
