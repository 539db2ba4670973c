"""Finds the checkpoint that a run goes on from, and checks that its settings still allow that."""

import logging

from ragenv.config.loader import flatten
from ragenv.errors import UsageError
from ragenv_train.algorithms.estimators import uses_critic
from ragenv_train.config.settings import RunSettings
from ragenv_train.run_folder import hub
from ragenv_train.run_folder.checkpoints import Checkpoint, Checkpoints
from ragenv_train.run_folder.folder import RunFolder
from ragenv_train.run_folder.inputs import Inputs

logger = logging.getLogger(__name__)

# With any of these changed, the checkpoint's tensors or its place in the run mean something else.
_FIXED = (
    "env", "recipe", "seed", "model.name", "model.subfolder", "lora.", "actor.freeze_embeddings",
    "actor.frozen_layers", "critic.backbone", "critic.hidden", "critic.model", "critic.subfolder",
    "critic.sees_progress", "model.train_vision",
    "warm_start.",
)  # fmt: skip
_NO_EFFECT_ON_RESULTS = (
    "checkpoints.", "wandb.", "saved_groups", "cluster.max_restarts", "update.micro_batch_tokens",
    "update.recompute_activations", "update.offload", "sampler.cache_tokens",
)  # fmt: skip


def download_checkpoint(folder: RunFolder, repo: str | None) -> bool:
    """Fetch the checkpoint in the Hugging Face `repo`, if there is one and `folder` has none."""
    checkpoints = Checkpoints(folder.path)
    if not repo or (folder.path / "model").exists() or checkpoints.latest():
        return False
    return hub.download(repo, checkpoints.folder)


def find_checkpoint(folder: RunFolder) -> Checkpoint | None:
    checkpoint = Checkpoints(folder.path).latest()
    if checkpoint is None and (folder.path / "model").exists():
        raise UsageError(
            f"{folder.path} holds a model, and no checkpoint to go on from. Use --out."
        )
    return checkpoint


def check_changes(checkpoint: Checkpoint, now: RunSettings, inputs: Inputs) -> None:
    """Refuse changed settings that the checkpoint cannot serve, and warn of the others."""
    before = checkpoint.settings()
    old, new = flatten(before.stored()), flatten(now.stored())
    # A setting may have gone from a value to a reference that gives the same value.
    old_values, new_values = flatten(before.as_given()), flatten(now.model_dump(mode="json"))
    changed = {
        key: f"{key}: {old.get(key)} -> {new.get(key)}"
        for key in old | new
        if key != "out" and old.get(key) != new.get(key)
        if old_values.get(key) != new_values.get(key) or key not in old_values.keys() & new_values
    }
    refused = [
        text
        for key, text in changed.items()
        if _is_fixed(key) or (key.endswith(".id") and key in old.keys() & new)
    ]
    if uses_critic(now.advantage.estimator) and not checkpoint.has_critic():
        refused.append(f"advantage.estimator={now.advantage.estimator}: the run has no critic")
    if now.kl.needs_reference and not (before.kl.needs_reference or now.lora.rank):
        refused.append("kl: the run has kept no reference model")
    if refused:
        raise UsageError(
            f"The run in {now.out} cannot go on with these changes. Undo them, or start a new run "
            "with --out.\n  " + "\n  ".join(refused)
        )
    for name in inputs.changed_files(checkpoint.state.inputs):
        changed[name] = f"the content of {name}"
    for key in inputs.changed_variables(checkpoint.state.inputs):
        changed.setdefault(key, f"{key}: the value of its environment variable")
    matter = [text for key, text in changed.items() if not key.startswith(_NO_EFFECT_ON_RESULTS)]
    if matter and checkpoint.state.step >= now.steps:
        raise UsageError(
            f"The run in {now.out} has finished {checkpoint.state.step} steps, so nothing would be "
            "trained with these changes. Start a new run with --out, or extend this one with a "
            "larger --steps.\n  " + "\n  ".join(matter)
        )
    if changed:
        logger.warning("Settings that have changed:\n  %s", "\n  ".join(changed.values()))


def _is_fixed(key: str) -> bool:
    return key in _FIXED or f"{key.partition('.')[0]}." in _FIXED
