"""Reads YAML settings: `defaults:` lists, `profiles:` sections, `${}` and `key=value` overrides.

Layers go in and out as plain dictionaries, so OmegaConf's objects stay inside this module.
"""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ragenv.errors import UsageError, suggest
from ragenv.textfiles import read_text

Layer = dict[str, Any]

PRESETS = Path(str(resources.files("envs_configs")))

_SUFFIXES = (".yaml", ".yml")


def names_in(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.iterdir() if path.suffix in _SUFFIXES)


def read_layer(
    path: Path,
    profiles: Sequence[str] = (),
    within: Sequence[Path] = (),
    skipped: Container[str] = (),
) -> Layer:
    """A file on top of its `defaults:`, with its sections for `profiles` on top of both."""
    if path.resolve() in map(Path.resolve, within):
        chain = " -> ".join(file.name for file in (*within, path))
        raise UsageError(f"The defaults: lists form a cycle: {chain}.")
    body = _parse(read_text(path), str(path))
    defaults = body.pop("defaults", None) or []
    if not isinstance(defaults, list) or not all(isinstance(name, str) for name in defaults):
        raise UsageError(f"{path}: defaults must be a list of file or preset names.")
    sections = _profile_sections(body.pop("profiles", None) or {}, path)
    below = [
        read_layer(_find(name, path), profiles, (*within, path), skipped)
        for name in defaults
        if name != "_self_" and name not in skipped
    ]
    return merge([*below, body, *(sections.get(profile) or {} for profile in profiles)])


def parse_overrides(overrides: Iterable[str]) -> Layer:
    """`["a.b=1"]` -> `{"a": {"b": 1}}`. Values are YAML."""
    layers = []
    for override in overrides:
        override = override.lstrip("+")  # Hydra's mark for a new key.
        key, equals, _ = override.partition("=")
        if not equals or not all(key.split(".")):
            raise UsageError(f"'{override}' is not of the form key=value.")
        try:
            layers.append(cast(Layer, OmegaConf.to_container(OmegaConf.from_dotlist([override]))))
        except (yaml.YAMLError, OmegaConfBaseException) as error:
            raise UsageError(f"Cannot read the value of '{override}': {_cause(error)}") from None
    return merge(layers)


def merge(layers: Iterable[Mapping[str, Any]]) -> Layer:
    """Later layers win. Mappings merge key by key; anything else, a list too, is replaced."""
    merged: Layer = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merge([merged[key], value]) if both else value
    return merged


def flatten(layer: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a": {"b": 1}}` -> `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in layer.items():
        inner = flatten(value) if isinstance(value, dict) else {}
        flat |= {f"{key}.{name}": item for name, item in inner.items()} or {str(key): value}
    return flat


def nest(flat: Mapping[str, Any]) -> Layer:
    """`{"a.b": 1}` -> `{"a": {"b": 1}}`."""

    def nested(key: str, value: Any) -> Layer:
        first, dot, rest = key.partition(".")
        return {first: nested(rest, value) if dot else value}

    return merge(nested(key, value) for key, value in flat.items())


def interpolate(layer: Layer, defaults: Layer) -> Layer:
    """Resolve each `${dotted.key}`, which may also name a setting that only `defaults` holds."""
    try:
        resolved = OmegaConf.to_container(OmegaConf.create(merge([defaults, layer])), resolve=True)
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {_cause(error)}") from None
    return cast(Layer, resolved)


def dump(layer: Layer) -> str:
    """YAML that `read_layer` and `interpolate` turn back into `layer`."""
    return OmegaConf.to_yaml(_escape(layer))


def _escape(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _parse(text: str, source: str) -> Layer:
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{source} must hold 'key: value' lines at its top level.")
        return cast(Layer, OmegaConf.to_container(OmegaConf.create(text if root else "{}")))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise UsageError(f"{source}{line}: {_cause(error)}") from None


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


def _find(name: str, including: Path) -> Path:
    """A file beside the one that names it, or else a preset."""
    for folder in (including.expanduser().parent, PRESETS):
        for suffix in (*_SUFFIXES, ""):
            path = folder / f"{name}{suffix}"
            if path.is_file() and not path.samefile(including.expanduser()):
                return path
    raise UsageError(f"{including}: defaults names '{name}', but no file or preset has that name.")


def _cause(error: Exception) -> str:
    return str(getattr(error, "problem", None) or error).splitlines()[0]
