"""The settings under which a model is evaluated: those that it was trained with, where they apply."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from ragenv.config.files import with_paths
from ragenv.config.loader import Layer, escape, flatten, merge
from ragenv.config.own_tasks import AGENT_ENV
from ragenv.config.presets import PlaySettings, env_layer, play_settings, profile_chain
from ragenv.errors import UsageError
from ragenv.evaluation.evaluate import Contestant, local_models
from ragenv.runs import PROMPT_FORMAT_FILE

logger = logging.getLogger(__name__)

_FORMAT_OF_ENV = ("instructions", "extra_instructions", "turn", "context")
_CAN_RUN_CODE = {
    "tools", "reward_function", "rewards", "tool_server", "sandbox", "games", "agent", "command",
    "opponent", "fixed_opponent", "url",
}  # fmt: skip


def settings_for(
    player: Contestant,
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
    trained = _trained_with(stored)
    if env is not None and _registered(env) != _registered(stored["env"] or ""):
        envs = env_layer(env, profile_chain(stored["profile"]))["envs"]
        carried = _carried(player, trained, envs)
        return play_settings(env, given, config=config, profile=stored["profile"], stored=carried)
    for each in trained["envs"].values():
        if env and ":" in env and _registered(each["id"]) == _registered(env):
            each["id"] = env  # Its file may have moved, or be seen from another folder.
    risky = next(_risky(trained, env, given or {}), None)
    if risky and not _in_run(str(player.model)):
        if config is None:
            raise UsageError(
                f"{player.model} was trained with {risky}, which can run code here, or use a key. "
                f"If you trust it, pass its {PROMPT_FORMAT_FILE} as --config. Or name that code "
                "yourself, with --env file.py:MyEnv or options.KEY=file.py:name."
            )
        trained["envs"] = {}
    return play_settings(None, given, config=config, profile=stored["profile"], stored=trained)


def settings_beside(
    first: PlaySettings, rival: Contestant, given: Layer, config: Path | None
) -> PlaySettings:
    """The tasks of `first`, in the rival's own format if ragenv trained it on that environment."""
    if (stored := _stored(rival)) is None:
        return first
    tasks = escape(first.model_dump(mode="json"))
    trained = _trained_with(stored)
    if not (carried := _carried(rival, trained, tasks["envs"])):
        return first
    [trained_env] = trained["envs"].values()
    for env in tasks["envs"].values():
        env["options"].pop("observation", None)
        env.update({key: trained_env[key] for key in _FORMAT_OF_ENV})
    both = merge([tasks, carried]) | {"custom": tasks["custom"]}
    return play_settings(None, given, config=config, profile=stored["profile"], stored=both)


def _is_local(player: Contestant) -> bool:
    return player.model is not None and not player.api_base


def _stored(player: Contestant) -> Layer | None:
    return local_models().prompt_format(player.model) if _is_local(player) else None


def _trained_with(stored: Layer) -> Layer:
    """The part of a model's stored format that is settings for playing."""
    kept = {key: stored[key] for key in PlaySettings.model_fields if key in stored}
    settings: Layer = escape(with_paths(kept, stored.get("paths", {})))
    return settings


def _registered(env: str) -> str:
    """An id without the file or module that registers it."""
    return env.rpartition(":")[2]


def _in_run(model: str) -> bool:
    """Whether the model is in a run folder, which is the user's own. Others may be anybody's."""
    path = Path(model).expanduser().absolute()
    if path.parent.name == "checkpoints" and (path.parent.parent / "config.yaml").is_file():
        return True
    return path.is_dir() and any((each / "checkpoints").is_dir() for each in (path, path.parent))


def _risky(trained: Layer, typed: str | None, given: Layer) -> Iterator[str]:
    """The settings that can run code, except the environment `typed` and those that are `given` anew."""
    replaced = {key for key, value in flatten(given).items() if value != {}}
    if trained.get("judge") and "judge.url" not in replaced:
        yield "judge.url"
    for tag, env in trained["envs"].items():
        if env["id"] not in (typed, AGENT_ENV) and not re.fullmatch(r"ragenv/\w+-v\d+", env["id"]):
            yield f"envs.{tag}.id={env['id']}"
        for key in sorted(env["options"].keys() & _CAN_RUN_CODE):
            names = [key]
            if key == "rewards":
                names = [f"rewards.{name}.function" for name in env["options"][key]]
            is_harmless = env["options"][key] in (None, "random", "self")
            for name in () if is_harmless else names:
                if not {f"options.{name}", f"envs.{tag}.options.{name}"} & replaced:
                    yield f"envs.{tag}.options.{name}"


def _carried(player: Contestant, own: Layer, envs: Layer) -> Layer:
    """What a model keeps on a variant of its environment: its prompt format and observation style."""
    [trained, *others] = own["envs"].values()
    if others or any(_registered(env["id"]) != _registered(trained["id"]) for env in envs.values()):
        logger.info(
            "%s was trained on other environments, so its prompt format is not used.", player.name
        )
        return {}
    style = {key: value for key, value in trained["options"].items() if key == "observation"}
    prompt_format = {key: value for key, value in own.items() if key != "judge"}
    return {**prompt_format, "envs": {tag: {"options": style} for tag in envs}}
