"""Writes the final policy, and proves that plain transformers gets the same model back."""

import copy
from collections import deque
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from ragenv.errors import RunError
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.probe import PROBE_IDS, PROBE_LENGTHS, PROBE_SAMPLING, probe
from ragenv_train.models.loading import load_model
from ragenv_train.models.weights import plain_weights, unsharded

_TOLERANCE = 5e-3


def export(learner: Learner, folder: Path) -> None:
    """The merged model goes in `folder`, and an adapter by itself in its `adapter/`."""
    policy, adapter = learner.networks.policy, learner.networks.adapter
    dtype, policy.backbone.dtype = policy.backbone.dtype, torch.float32
    try:
        expected = probe(learner)
    finally:
        policy.backbone.dtype = dtype
    parts = adapter.state_dict().items() if adapter else ()
    adapter_weights = {name: unsharded(weight).cpu() for name, weight in parts if ".lora_" in name}
    if learner.ranks.rank:
        deque(plain_weights(policy.model), maxlen=0)  # Gathering needs every rank.
        return
    model = policy.model
    _write_model(folder, model)
    if adapter:
        adapter.save_pretrained(
            folder / "adapter", state_dict=adapter_weights, save_embedding_layers=False
        )
    ids = torch.tensor(PROBE_IDS)
    with torch.no_grad():
        logits = load_model(str(folder))(input_ids=ids[None], use_cache=False).logits[0]
    found = (
        (logits[[n - 1 for n in PROBE_LENGTHS]] / PROBE_SAMPLING.temperature)
        .log_softmax(-1)
        .numpy()
    )
    if not (gap := abs(found - expected).max()) < _TOLERANCE:
        raise RunError(f"The model in {folder} differs from the trained one by {gap:.2g} nats.")


def _write_model(folder: Path, model: PreTrainedModel) -> None:
    with torch.device("meta"):
        plain = AutoModelForCausalLM.from_config(
            copy.deepcopy(model.config), attn_implementation="eager"
        )
    plain.load_state_dict(
        {name: weight.cpu() for name, weight in plain_weights(model)}, assign=True
    )
    plain.tie_weights()
    plain.generation_config = model.generation_config
    plain.save_pretrained(folder)
