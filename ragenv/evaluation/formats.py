"""The settings under which a model is evaluated: those that it was trained with, where they apply."""

import logging
from pathlib import Path

from ragenv.config.loader import Layer, escape, merge, read_layer
from ragenv.config.presets import PlaySettings, env_layer, play_settings, profile_chain
from ragenv.config.trained import is_own, run_of, trained_with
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
) -> PlaySettings:
    """The settings under which `player` is evaluated on `env`, by default its training environment.

    A model that ragenv has not trained gets the profile that training it here would use.
    """
    stored = None if profile else _stored(player)
    if stored is None:
        if _is_local(player) and not (profile or env or config or given):
            raise UsageError(
                f"{player.model} is not a run, a checkpoint or a model that ragenv trained. Check "
                "the path, or name an environment with --env."
            )
        if not profile:
            profile = local_models().default_profile(player.model) if _is_local(player) else "gpu"
        return play_settings(env, given, config=config, profile=profile)
    model, profile = str(player.model), stored["profile"]
    trained = trained_with(stored, model)
    if env is not None and _registered(env) != _registered(stored["env"] or ""):
        carried = _carried(player, trained, env_layer(env, profile_chain(profile))["envs"])
        return play_settings(env, given, config=config, profile=profile, stored=carried)
    for each in trained["envs"].values():
        if env and ":" in env and _registered(each["id"]) == _registered(env):
            each["id"] = env  # Its file may have moved, or be seen from another folder.
    of_user = merge([read_layer(config, profile_chain(profile)) if config else {}, given or {}])
    own = is_own(model, stored)
    if config and "envs" in of_user and any(needs_consent(model, trained, env, {}, own)):
        trained["envs"] = {}  # The file's environments take their place.
    if risky := next(needs_consent(model, trained, env, of_user, own), None):
        folder = run_of(model)
        file = folder / "config.yaml" if folder else f"its {PROMPT_FORMAT_FILE}"
        raise UsageError(
            f"{model} was trained with {risky}, which can run code here, or use a key. If you trust "
            f"it, pass {file} as --config. Or give that setting yourself, with --env file.py:MyEnv "
            "or KEY=VALUE."
        )
    return play_settings(None, given, config=config, profile=profile, stored=trained)


def settings_beside(
    first: PlaySettings, rival: PlayerSettings, given: Layer, config: Path | None
) -> PlaySettings:
    """The tasks of `first`, in the rival's own format if ragenv trained it on that environment."""
    if (stored := _stored(rival)) is None:
        return first
    tasks = escape(first.as_given())
    trained = trained_with(stored, str(rival.model))
    if not (carried := _carried(rival, trained, tasks["envs"])):
        return first
    [trained_env] = trained["envs"].values()
    for env in tasks["envs"].values():
        env["options"].pop("observation", None)
        env.update({key: trained_env[key] for key in _FORMAT_OF_ENV})
    for tag, env in tasks["envs"].items():  # Both must play the same tasks.
        carried["envs"][tag] = carried["envs"][tag] | {"split_version": env["split_version"]}
    both = merge([tasks, carried]) | {"custom": tasks["custom"]}
    return play_settings(None, given, config=config, profile=stored["profile"], stored=both)


def _is_local(player: PlayerSettings) -> bool:
    return player.model is not None and not player.api_base


def _stored(player: PlayerSettings) -> Layer | None:
    return local_models().prompt_format(player.model) if _is_local(player) else None


def _registered(env: str) -> str:
    """An id without the file or module that registers it."""
    return env.rpartition(":")[2]


def _carried(player: PlayerSettings, own: Layer, envs: Layer) -> Layer:
    """What a model keeps on a variant of its environment: its prompt format and observation style."""
    [trained, *others] = own["envs"].values()
    if others or any(_registered(env["id"]) != _registered(trained["id"]) for env in envs.values()):
        logger.info(
            "%s was trained on other environments, so its prompt format is not used.", player.name
        )
        return {}
    style = {key: value for key, value in trained["options"].items() if key == "observation"}
    prompt_format = {key: value for key, value in own.items() if key != "judge"}
    of_env = {"options": style, "split_version": trained["split_version"]}
    return {**prompt_format, "envs": dict.fromkeys(envs, of_env)}
