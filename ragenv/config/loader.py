"""Reads YAML settings: `defaults:` lists, `profiles:` sections, `${}` and `key=value` overrides.

Layers go in and out as plain dictionaries, so OmegaConf's objects stay inside this module.
"""

import copy
import functools
import itertools
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ragenv.config import limits
from ragenv.errors import UsageError, first_line, suggest
from ragenv.files.migrations import upgrade
from ragenv.files.text import read_text

Layer = dict[str, Any]

PRESETS = Path(str(resources.files("envs_configs")))

_SUFFIXES = (".yaml", ".yml")
# Hydra's name for the file itself, and verl's defaults, for which ragenv's defaults stand in.
_NEVER_INCLUDED = ("_self_", "ppo_trainer")
# PyYAML lets Python's own errors through where a tag or a number does not fit its value.
_UNREADABLE = (
    yaml.YAMLError, OmegaConfBaseException, RecursionError, ValueError, LookupError, AttributeError,
)  # fmt: skip


class Reference(str):
    """A setting's text whose `${oc.env:NAME}` has not been replaced by the variable's value."""

    __slots__ = ()


def is_yaml(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def names_in(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.iterdir() if path.suffix in _SUFFIXES)


def read_layer(path: Path) -> Layer:
    """A file's settings, on top of those of the files in its `defaults:` list."""
    return merge(layer for _, layer in read_files(path))


def read_files(
    path: Path, profiles: Sequence[str | None] = (), folders: Sequence[Path] = (PRESETS,)
) -> list[tuple[Path, Layer]]:
    """The files that `path` includes and then `path` itself, each with its sections for `profiles`.

    An included file is looked for beside the one that names it, and then in `folders`.
    """
    files_read = itertools.count(1)

    def read(file: Path, parents: Sequence[Path]) -> Iterator[tuple[Path, Layer]]:
        chain = (*parents, file)
        if file.resolve() in map(Path.resolve, parents):
            cycle = " -> ".join(link.name for link in chain)
            raise UsageError(f"The defaults: lists form a cycle: {cycle}.")
        if next(files_read) > limits.MAX_FILES:
            raise UsageError(f"{path}: its defaults: lists take in over {limits.MAX_FILES} files.")
        body = copy.deepcopy(_parse(read_text(file, limits.MAX_BYTES), file))
        if "format_version" in body:  # ragenv wrote it, perhaps in an earlier release.
            body = upgrade(body, file)
        defaults = body.pop("defaults", None) or []
        if not isinstance(defaults, list) or not all(isinstance(name, str) for name in defaults):
            raise UsageError(f"{file}: defaults must be a list of file or preset names.")
        sections = _profile_sections(body.pop("profiles", None) or {}, file)
        for name in defaults:
            if name not in _NEVER_INCLUDED:
                yield from read(_find(name, file, folders), chain)
        yield file, merge([body, *(section(sections, profile) for profile in profiles)])

    return list(read(path, parents=()))


def parse_overrides(overrides: Iterable[str]) -> Layer:
    """`["a.b=1"]` -> `{"a": {"b": 1}}`. Values are YAML."""
    layers = []
    for override in overrides:
        override = override.lstrip("+")  # Hydra's mark for a new key.
        key, equals, value = override.partition("=")
        if not equals or not all(key.split(".")):
            raise UsageError(f"'{override}' is not of the form key=value.")
        try:
            limits.check_text(value)
            layers.append(_as_layer(OmegaConf.from_dotlist([override])))
        except _UNREADABLE as error:
            message = f"Cannot read the value of '{override[:200]}': {_cause(error)}"
            raise UsageError(message) from None
    return merge(layers)


def merge(layers: Iterable[Mapping[str, Any]]) -> Layer:
    """Later layers win. Mappings merge key by key; anything else, a list too, is replaced."""
    merged: Layer = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, dict) and isinstance(merged.get(key), dict):
                value = merge([merged[key], value])
            merged[key] = value
    return merged


def section(layer: Mapping[Any, Any], name: object) -> Layer:
    """The mapping under `name`. Before validation, it may be missing or of another type."""
    value = layer.get(name)
    return value if isinstance(value, dict) else {}


def flatten(layer: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a": {"b": 1}}` -> `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in layer.items():
        if isinstance(value, dict) and value:
            flat |= {f"{key}.{name}": item for name, item in flatten(value).items()}
        else:
            flat[str(key)] = value
    return flat


def nest(flat: Mapping[str, Any]) -> Layer:
    """`{"a.b": 1}` -> `{"a": {"b": 1}}`."""

    def nested(key: str, value: Any) -> Layer:
        first, dot, rest = key.partition(".")
        return {first: nested(rest, value) if dot else value}

    return merge(nested(str(key), value) for key, value in flat.items())


def interpolate(layer: Layer, defaults: Layer) -> Layer:
    """Resolve each `${dotted.key}`, which may also name a setting that only `defaults` holds."""
    whole = merge([defaults, layer])
    limits.check_references(flatten(whole))
    try:
        resolved = OmegaConf.to_container(OmegaConf.create(whole), resolve=True)
    except OmegaConfBaseException as error:
        if unset := re.search(r"Environment variable '(.+?)' not found", str(error)):
            raise UsageError(
                f"{error.full_key} needs the environment variable {unset[1]}, which is not set. "
                "Set it, or give that setting another value."
            ) from None
        raise UsageError(f"{error.full_key}: {_cause(error)}") from None
    return cast(Layer, resolved)


def dump(layer: Layer) -> str:
    """YAML that `read_layer` and `interpolate` turn back into `layer`."""
    return OmegaConf.to_yaml(escape(layer))


def escape(value: Any) -> Any:
    """Put a backslash before each `${`, so that `interpolate` leaves it as text.

    A `Reference` becomes plain text that `interpolate` resolves.
    """
    if isinstance(value, Reference):
        return str(value)
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


@functools.lru_cache
def _parse(text: str, source: Path) -> Layer:
    if pasted := re.search(r"(?m)^ *(?:-|[\w.]+:)?\xa0", text):
        number = text.count("\n", 0, pasted.start()) + 1
        raise UsageError(
            f"{source}, line {number} has a no-break space where YAML needs a plain one."
        )
    try:
        if source.suffix.lower() == ".toml":
            return tomllib.loads(text)
        limits.check_text(text)
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise ValueError("it must hold 'key: value' lines at its top level")
        return _as_layer(OmegaConf.create(text))
    except _UNREADABLE as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise UsageError(f"{source}{line}: {_cause(error)}") from None


def _as_layer(config: object) -> Layer:
    layer = OmegaConf.to_container(config)
    limits.check_depth(layer)
    return cast(Layer, layer)


def _profile_sections(sections: object, path: Path) -> dict[str, Layer | None]:
    known = names_in(PRESETS / "profiles")
    if not isinstance(sections, dict) or not all(
        isinstance(section, dict | None) for section in sections.values()
    ):
        raise UsageError(f"{path}: profiles must map each profile's name to its settings.")
    for name in sections:
        if name not in known:
            raise UsageError(f"{path}: unknown profile '{name}'. {suggest(str(name), known)}")
    return sections


def _find(name: str, including: Path, folders: Sequence[Path]) -> Path:
    for folder in (including.expanduser().parent, *folders):
        for suffix in (*_SUFFIXES, ""):
            path = folder / f"{name}{suffix}"
            if path.is_file() and not path.samefile(including.expanduser()):
                return path
    raise UsageError(f"{including}: defaults names '{name}', but no file or preset has that name.")


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return limits.TOO_DEEP
    cause = str(getattr(error, "problem", None) or first_line(error))
    return cause.partition(" See https://")[0]  # The rest is advice for OmegaConf's callers.
