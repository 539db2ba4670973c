"""Whether a run may go on from a checkpoint under the settings that it has now."""

import logging

from ragenv.config.loader import flatten, interpolate, read_layer
from ragenv.errors import UsageError
from ragenv_train.algorithms.estimators import uses_critic
from ragenv_train.config.settings import RunSettings
from ragenv_train.runs.checkpoints import Checkpoint

logger = logging.getLogger(__name__)

# With any of these changed, the checkpoint's tensors or its place in the run mean something else.
_FIXED = (
    "env", "seed", "model.name", "model.subfolder", "lora.", "actor.freeze_embeddings",
    "actor.frozen_layers", "critic.backbone", "critic.model", "critic.subfolder", "warm_start.",
)  # fmt: skip


def stored_settings(checkpoint: Checkpoint) -> RunSettings:
    return RunSettings.parse(interpolate(read_layer(checkpoint.path / "config.yaml"), {}))


def check_changes(before: RunSettings, now: RunSettings) -> None:
    old, new = (flatten(each.model_dump(mode="json", exclude={"out"})) for each in (before, now))
    changed = {
        key: f"{key}: {old.get(key)} -> {new.get(key)}"
        for key in old | new
        if old.get(key) != new.get(key)
    }
    refused = [
        text
        for key, text in changed.items()
        if _is_fixed(key) or (key.endswith(".id") and key in old.keys() & new)
    ]
    if uses_critic(now.advantage.estimator) and "advantage.estimator" in changed:
        refused += [changed["advantage.estimator"]] * (not uses_critic(before.advantage.estimator))
    if now.kl.needs_reference and not (before.kl.needs_reference or now.lora.rank):
        refused.append("kl: the run has kept no reference model")
    if refused:
        raise UsageError(
            f"The run in {now.out} cannot go on with these changes. Undo them, or start a new run "
            "with --out.\n  " + "\n  ".join(refused)
        )
    if changed:
        logger.warning("Settings that have changed:\n  %s", "\n  ".join(changed.values()))


def _is_fixed(key: str) -> bool:
    return key in _FIXED or f"{key.partition('.')[0]}." in _FIXED
