"""Writes a policy as a model, and proves that plain transformers gets the same model back."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from ragenv.config.files import with_paths
from ragenv.config.references import references_in
from ragenv.config.trained import is_own, note_as_own
from ragenv.console.progress import progress
from ragenv.errors import RunError, UsageError
from ragenv.evaluation.seen import Seen
from ragenv.files.runs import PROMPT_FORMAT_FILE
from ragenv.files.text import read_text, write_text
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.networks import Networks, adapt, load_policy
from ragenv_train.learner.ranks import Ranks
from ragenv_train.learner.state import load_weights
from ragenv_train.models.loading import load_model, load_tokenizer
from ragenv_train.models.probe import largest_gap, probe_in_fp32, probe_plain_model
from ragenv_train.models.weights import plain_weights, unsharded
from ragenv_train.run_folder.checkpoints import Checkpoint
from ragenv_train.run_folder.model_files import write_model

_TOLERANCE = 5e-3


@progress("Exporting the model")
def export_checkpoint(checkpoint: Checkpoint, out: Path) -> None:
    """Write a checkpoint's policy to the new folder `out`. It needs none of the user's code."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} is in use. Choose a new folder with --out.")
    settings, ranks = checkpoint.settings(), Ranks(torch.device("cpu"))
    networks = Networks(load_policy(settings.model.updated({"dtype": "float32"}), settings.seed))
    if settings.lora.rank:
        networks.adapter = adapt(networks.policy, settings)
    networks.policy.freeze(settings.actor.freeze_embeddings, settings.actor.frozen_layers)
    load_weights(networks, ranks, checkpoint.path, checkpoint.state.base_fingerprint)
    tokenizer = load_tokenizer(settings.model.name, settings.model.subfolder)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(suffix=".partial", dir=out.parent) as scratch:
        draft = Path(scratch, "model")
        write_policy(networks, ranks, draft)
        state, seen = checkpoint.state, Seen.read(checkpoint.path)
        describe_model(draft, settings, tokenizer, state.step, state.inputs.paths, seen)
        draft.rename(out)


def pass_on_ownership(checkpoint: Checkpoint, exported: Path) -> None:
    """A model from one of the user's own runs is the user's own."""
    stored = prompt_format_of(checkpoint.settings(), checkpoint.state.step, {})
    if is_own(str(checkpoint.path), stored):
        note_as_own(exported, stored)


def write_policy(networks: Networks, ranks: Ranks, folder: Path) -> None:
    """Write the merged weights to `folder`, and any adapter by itself to `folder/adapter`."""
    policy, adapter = networks.policy, networks.adapter
    expected = probe_in_fp32(policy)
    # Every rank must take part in gathering the weights. Only the first keeps and writes them.
    adapter_weights = {
        name: unsharded(weight).cpu()
        for name, weight in (adapter.state_dict().items() if adapter else ())
        if ".lora_" in name
    }
    weights = plain_weights(policy.model)
    if ranks.rank:
        for _ in weights:
            pass
        return
    write_model(folder, policy.model, weights)
    if adapter:
        adapter.save_pretrained(
            folder / "adapter", state_dict=adapter_weights, save_embedding_layers=False
        )
    processor = policy.backbone.vision.processor if policy.backbone.vision else None
    if processor:
        processor.save(folder)
    gap = largest_gap(
        probe_plain_model(load_model(str(folder), deferred=True), processor), expected
    )
    if not gap < _TOLERANCE:
        raise RunError(f"The model in {folder} differs from the trained one by {gap:.2g} nats.")


def describe_model(
    folder: Path,
    settings: RunSettings,
    tokenizer: Any,
    step: int,
    paths: dict[str, str],
    seen: Seen | None,
) -> None:
    """Add what a user of the weights needs: the tokenizer, the prompts' format and what was seen."""
    stored = prompt_format_of(settings, step, paths)
    if template := settings.context.chat_template:
        tokenizer.chat_template = read_text(Path(with_paths(template, paths)))
        stored["context"]["chat_template"] = None
    tokenizer.save_pretrained(folder)
    write_text(folder / PROMPT_FORMAT_FILE, json.dumps(stored, indent=2) + "\n")
    if seen:
        seen.write(folder)


def prompt_format_of(settings: RunSettings, step: int, paths: dict[str, str]) -> dict[str, Any]:
    """What `ragenv eval` must know to play a model as it was trained, from whichever folder."""
    stored, model = for_evaluation(settings, settings.stored()), settings.model
    return stored | {
        "references": list(map(list, references_in(stored))),
        "format_version": settings.format_version,
        "step": step,
        "paths": {name: path for name, path in paths.items() if name != path},
        "env": settings.env,
        "profile": settings.profile,
        "base": {"name": model.name, "subfolder": model.subfolder, "seed": settings.seed},
    }


def for_evaluation(settings: RunSettings, whole: dict[str, Any]) -> dict[str, Any]:
    """The part of `whole`, which is `settings` as data, with which a model plays as in validation."""
    part = {key: whole[key] for key in ("envs", "turn", "context", "custom")}
    part["envs"] = {tag: whole["envs"][tag] for tag in settings.val_stream.tags or settings.envs}
    if max_turns := settings.val.max_turns:
        part["turn"]["max_turns"] = max_turns
        for env in part["envs"].values():
            env["turn"].pop("max_turns", None)
    if settings.judge:
        part["judge"] = whole["judge"]
    return part
