"""Finds the stored settings of a model that could run code or leak a secret. Anyone may have made it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ragenv.config.files import named_files
from ragenv.config.loader import Layer, flatten
from ragenv.config.play import AGENT_ENV
from ragenv.config.references import KeyPath, dotted, leaves, variables_in
from ragenv.config.settings import OPENAI_KEY
from ragenv.config.trained import run_of
from ragenv.envs.gym.games import games_with_words
from ragenv.envs.gym.success import SUCCESS_RULES
from ragenv.tools.remote import TOKEN_VARIABLE
from ragenv.user.environments import MINIGRID_PREFIXES

_CAN_RUN_CODE = {
    "tools", "reward_function", "rewards", "tool_server", "sandbox", "games", "agent", "command",
    "opponent", "fixed_opponent", "url", "user", "state", "tasks", "root", "backend", "network",
    "build", "image_folder", "env", "success",
}  # fmt: skip


def needs_consent(
    model: str, trained: Layer, typed: str | None, given: Layer, is_own: bool
) -> Iterator[str]:
    """The stored settings that the user must give again, apart from the environment `typed`."""
    run = run_of(model)
    if not is_own:
        for path in _reaching_variables(trained, given, run):
            if not _is_given(path, given):
                yield dotted(path)
    if run is None or not is_own:
        yield from _running_code(trained, typed, given)


def _running_code(trained: Layer, typed: str | None, given: Layer) -> Iterator[str]:
    if trained.get("judge") and not _is_given(("judge", "url"), given):
        yield "judge.url"
    for tag, env in trained["envs"].items():
        is_known = env["id"] in (typed, AGENT_ENV) or re.fullmatch(r"ragenv/\w+-v\d+", env["id"])
        if not (is_known or _is_plain_game(env["id"]) or _is_given(("envs", tag, "id"), given)):
            yield f"envs.{tag}.id={env['id']}"
        options = {key: value for key, value in env["options"].items() if key in _CAN_RUN_CODE}
        for key, value in sorted(options.items()):
            part = value
            if isinstance(value, dict) and "url" in value:
                part = {name: value[name] for name in ("url", "tools") if value.get(name)}
            for path, leaf in leaves(part, ("envs", tag, "options", key)):
                if not (_is_built_in(key, leaf) or _is_given(path, given)):
                    yield dotted(path)


def _is_built_in(key: str, value: object) -> bool:
    """Whether this value of an option that can run code names none of the model's author."""
    if key == "env":
        return value is None or _is_plain_game(value)
    if key == "success":
        return not isinstance(value, str) or value in SUCCESS_RULES
    is_weight = key == "rewards" and not isinstance(value, str)
    return is_weight or value in (None, "random", "self")


def _is_plain_game(name: object) -> bool:
    """Whether it is the id of one of the known games of `ragenv/Gym-v0`, with no module to import."""
    if not isinstance(name, str) or ":" in name:
        return False
    return name.startswith(MINIGRID_PREFIXES) or name in games_with_words()


def _reaching_variables(trained: Layer, given: Layer, run: Path | None) -> Iterator[KeyPath]:
    """The settings that could send one of the user's environment variables to the folder's author."""
    sections_with_keys = {
        "envs" if path[0] == "options" else path[0]
        for path, value in leaves(given)
        if _names_variable(path, value) or variables_in(str(value))
    }
    for path, value in leaves(trained):
        if not isinstance(value, str) or path[0] not in ("envs", "custom", "judge"):
            continue
        is_address = bool(re.fullmatch(r"(http|ws)s?://\S+", value, re.IGNORECASE))
        has_token = "tool_server" in path and TOKEN_VARIABLE in os.environ
        gets_key = is_address and (has_token or path[0] in sections_with_keys)
        is_code = path[0] == "envs" and not is_address and _brings_code(path, value, run)
        if gets_key or is_code or _names_variable(path, value):
            yield path


def _names_variable(path: KeyPath, value: object) -> bool:
    if not value or (path[-1], value) == ("key_variable", OPENAI_KEY):
        return False  # That key only ever goes to OpenAI.
    return str(path[-1]).endswith("_variable") or "variables" in path[-2:]


def _brings_code(path: KeyPath, value: str, run: Path | None) -> bool:
    """Whether it is a command, or a Python file in the run's folder. Either could read any variable."""
    if "command" in path[3:] or "mcp" in path[3:]:
        return True
    files = [Path(file).resolve() for file in named_files(value).values()]
    return any(run and file.suffix == ".py" and file.is_relative_to(run) for file in files)


def _is_given(path: KeyPath, given: Layer) -> bool:
    """Whether `given` replaces the setting, or a list or a whole section that holds it."""
    replaced = {key for key, value in flatten(given).items() if value != {}}
    spellings = [path, path[2:]] if path[0] == "envs" and "options" in path[2:3] else [path]
    return any(
        dotted(spelling[:length]) in replaced
        for spelling in spellings
        for length in range(1, len(spelling) + 1)
    )
