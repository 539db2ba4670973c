"""From a command line to settings.

Later wins: profile, preset, what a trained model brings, `--config`, flags, overrides.
"""

import logging
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path

from ragenv.config import limits
from ragenv.config.giving_way import IN_PLAYING, Conflict, give_way
from ragenv.config.loader import PRESETS, Layer, flatten, interpolate, merge, names_in, read_layer
from ragenv.config.presets import PROFILES, completed, env_layer, profile_chain
from ragenv.config.validation import UNKNOWN, Mistakes
from ragenv.errors import UsageError
from ragenv.files.text import read_text
from ragenv_train.config import inherited
from ragenv_train.config.algorithm import FIXED_SHARE_FILTERS, GROUP_ESTIMATORS
from ragenv_train.config.default_folder import default_folder
from ragenv_train.config.foreign.translation import UserSettings
from ragenv_train.config.idle import idle_settings
from ragenv_train.config.inherited import Inherited
from ragenv_train.config.models import RANDOM_MODELS, TINY
from ragenv_train.config.settings import RunSettings

logger = logging.getLogger(__name__)

_STALE_IMPORTANCE_CAP = 2.0
_CONFLICTS: list[Conflict] = [
    *IN_PLAYING,
    (lambda s: s["reward.placement"] == "per_turn", {"reward.normalization": "identity"}),
    (lambda s: s["train.group_size"] == 1, {"filter.rank": "std", "filter.ratio": 1}),
    (lambda s: s["train.group_size"] == 1, {"aspo.enabled": False}),
    (
        lambda s: (
            s["filter.rank"] in FIXED_SHARE_FILTERS and s["filter.ratio"] < 1 / s["train.groups"]
        ),
        {"filter.ratio": 1},
    ),
]


def resolve(
    config: Path | None, given: Layer, has_gpu: Callable[[], bool], *, offline: bool = True
) -> RunSettings:
    """The settings of a run. `given` holds the flags and overrides.

    Unless `offline`, the hub is asked whether ragenv trained a model that lies there.
    """
    file = _read_config(config) if config else {}
    is_saved_run = "format_version" in file
    for key in ("env", "profile"):
        if is_saved_run and key in file and key in given and given[key] != file[key]:
            raise UsageError(
                f"{config} holds a run's whole settings, so --{key} cannot change them."
            )
    # The profile selects sections of the file, so it is chosen from what stands outside them.
    outside = UserSettings(file, given)
    env = None if is_saved_run and "envs" in file else outside.env

    def build(
        kept: Inherited | None, earlier: Layer | None = None
    ) -> tuple[RunSettings, list[str]]:
        profile = _choose_profile(outside, has_gpu, kept)
        of_file = _read_config(config, profile_chain(profile), earlier) if config else {}
        user = UserSettings(of_file, given)
        below = _as_it_began(_profile_and_preset(profile, env), earlier)
        settings, notes = _merge_layers(profile, below, kept, user, given)
        notes += idle_settings(settings, flatten(given if is_saved_run else user.ours))
        return _with_implied(settings), notes

    of_model = None if is_saved_run else _inherited_from_model(outside, offline)
    settings, notes = build(of_model)
    folder = Path(str(settings.out)).expanduser()
    earlier = None if is_saved_run else inherited.from_first_format(folder)
    kept = inherited.from_run(folder, of_model) if of_model else None
    if earlier or kept:
        settings, notes = build(kept, earlier)
    if kept:
        if changes := kept.changes(settings):
            notes.append(f"The model was trained in another reply format: {', '.join(changes)}.")
        elif kept is of_model:
            logger.info("The model keeps the reply format that it was trained in.")
    for key, reference in settings.typed_secrets().items():
        notes.append(f"{key} seems to hold a secret, so it is stored as {reference}.")
    for note in notes:
        logger.warning("%s", note)
    return settings


def _profile_and_preset(profile: str, env: str | None) -> Layer:
    chain = profile_chain(profile)
    layer = read_layer(PROFILES / f"{profile}.yaml")
    return merge([layer, env_layer(env, chain)]) if env else layer


def _as_it_began(preset: Layer, earlier: Layer | None) -> Layer:
    """`earlier` is what the run that is being resumed keeps in place of the preset's values."""
    if not earlier:
        return preset
    if envs := preset.get("envs"):
        kept = {tag: own and own | earlier["envs"].get(tag, {}) for tag, own in envs.items()}
        preset = preset | {"envs": kept}
    return merge([preset, {"turn": earlier["turn"]}])


def _merge_layers(
    profile: str, below: Layer, kept: Inherited | None, user: UserSettings, given: Layer
) -> tuple[RunSettings, list[str]]:
    """The settings, and notes for the user on how they came about."""
    defaults = RunSettings.model_construct().model_dump(mode="json")
    layer, notes, mistakes = user.translate(merge([defaults, below]))
    if mistakes:
        raise Mistakes(mistakes + _unknown_keys(layer))
    merged = completed(merge([below, layer]))
    if user.env is None and not merged["envs"]:
        presets = ", ".join(names_in(PRESETS))
        raise UsageError(f"Name an environment with --env. Presets: {presets}.")
    if kept and isinstance(merged["envs"], dict):
        of_model = kept.layer(merge([defaults, below]), merged["envs"])
        merged = completed(merge([below, of_model, layer]))
    if any("steps" in each and "epochs" not in each for each in (given, layer)):
        merged["epochs"] = None  # A preset's epochs would replace the user's steps.
    merged, changes = give_way(merged, layer, defaults, _CONFLICTS)
    return RunSettings.from_layer({**merged, "profile": profile}, defaults), notes + changes


def _inherited_from_model(user: UserSettings, offline: bool) -> Inherited | None:
    model = user.ours_and_model_name().get("model")
    if not isinstance(model, dict) or not isinstance(model.get("name"), str):
        return None
    model = interpolate({"model": model}, user.ours)["model"] if "${" in model["name"] else model
    return inherited.from_model(model["name"], str(model.get("subfolder") or ""), offline=offline)


def _unknown_keys(layer: Layer) -> list[str]:
    try:
        RunSettings.parse({key: value for key, value in layer.items() if key != "options"})
    except Mistakes as error:
        return [line for line in error.lines if line.startswith(UNKNOWN)]
    return []


def _read_config(path: Path, profiles: Sequence[str] = (), earlier: Layer | None = None) -> Layer:
    if path.suffix.lower() != ".toml":
        # RAGEN's files include verl's defaults by a link, and ragenv's defaults stand in for them.
        return read_layer(
            path, profiles, {"ppo_trainer"}, lambda preset: _as_it_began(preset, earlier)
        )
    try:
        return tomllib.loads(read_text(path, limits.MAX_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None


def _with_implied(settings: RunSettings) -> RunSettings:
    changes: Layer = {"out": settings.out or str(default_folder(settings))}
    if settings.advantage.estimator in GROUP_ESTIMATORS:  # They normalise raw scores themselves.
        changes["reward"] = settings.reward.updated({"normalization": "identity"})
    if settings.imitation.alone:  # No critic is then loaded.
        changes["advantage"] = settings.advantage.updated({"estimator": "none"})
    if settings.sampler.staleness and settings.loss.importance_cap is None:
        changes["loss"] = settings.loss.updated({"importance_cap": _STALE_IMPORTANCE_CAP})
    return settings.model_copy(update=changes)


def _choose_profile(user: UserSettings, has_gpu: Callable[[], bool], kept: Inherited | None) -> str:
    layer = merge([env_layer(user.env, []) if user.env else {}, user.ours_and_model_name()])
    if (profile := layer.get("profile")) is not None:
        return str(profile)
    if kept:
        return kept.profile
    model = layer["model"] if isinstance(layer.get("model"), dict) else {}
    if model.get("name") in RANDOM_MODELS:
        return TINY
    device = model.get("device")
    return "gpu" if device == "cuda" or (device != "cpu" and has_gpu()) else "laptop"
