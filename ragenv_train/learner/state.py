"""A learner's tensors as safetensors files, one per rank. Any number of ranks can read them back.

A rank writes its own rows of each tensor, and its file's metadata says where they start.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from ragenv.errors import UsageError
from ragenv_train.learner.learner import Learner
from ragenv_train.models.weights import unsharded

_MOMENTS = ("exp_avg", "exp_avg_sq")
_SAMPLED_VALUES = 4096


def save_state(learner: Learner, folder: Path) -> int | None:
    """Returns the fingerprint of the base weights, if adapters are all that was saved of them."""
    tensors, starts = {}, {}
    for name, tensor in _tensors(learner):
        local, starts[name] = _rows(tensor, learner)
        tensors[name] = local.detach().cpu().contiguous()
    try:
        path = folder / f"rank-{learner.ranks.rank}.safetensors"
        save_file(tensors, path, metadata={"starts": json.dumps(starts)})
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from error
    return _base_fingerprint(learner)


@torch.no_grad()
def load_state(learner: Learner, folder: Path, base_fingerprint: int | None) -> None:
    if _base_fingerprint(learner) != base_fingerprint:
        raise UsageError(f"The adapters in {folder} were trained on other base weights than these.")
    with ExitStack() as stack:
        files: list[Any] = [
            stack.enter_context(safe_open(path, "pt")) for path in sorted(folder.glob("rank-*"))
        ]
        starts = [json.loads(file.metadata()["starts"]) for file in files]
        for owner, optimizer in learner.optimizers.items():
            for name, weight in optimizer.weights.items():
                if f"optimizer.{owner}.{name}.step" in starts[0]:
                    state = {moment: torch.zeros_like(weight) for moment in _MOMENTS}
                    optimizer.adamw.state[weight] = {
                        "step": torch.zeros((), device=weight.device),
                        **state,
                    }
        for name, tensor in _tensors(learner):
            if name not in starts[0]:
                raise UsageError(f"{folder} has no tensor {name}: it is of another model.")
            if tensor.ndim == 0:
                tensor.copy_(files[0].get_tensor(name))
                continue
            local, first = _rows(tensor, learner)
            for file, start in zip(files, (each[name] for each in starts), strict=True):
                stored = file.get_slice(name)
                low, high = (
                    max(first, start),
                    min(first + len(local), start + stored.get_shape()[0]),
                )
                if low < high:
                    local[low - first : high - first] = stored[low - start : high - start]


def _tensors(learner: Learner) -> Iterator[tuple[str, Tensor]]:
    for owner, module in learner.networks.named().items():
        for name, weight in module.named_parameters():
            if weight.requires_grad or not learner.networks.adapter:
                yield f"{owner}.{name}", weight
    for owner, optimizer in learner.optimizers.items():
        for name, weight in optimizer.weights.items():
            for key, value in optimizer.adamw.state.get(weight, {}).items():
                yield f"optimizer.{owner}.{name}.{key}", value


def _rows(tensor: Tensor, learner: Learner) -> tuple[Tensor, int]:
    """This rank's rows, and the first one's index. FSDP shards as `torch.chunk` does."""
    if not isinstance(tensor, DTensor):
        return tensor, 0
    return tensor.to_local(), learner.ranks.rank * -(-len(tensor) // learner.ranks.size)


def _base_fingerprint(learner: Learner) -> int | None:
    if not learner.networks.adapter:
        return None
    checksum = 0
    for weight in learner.networks.policy.parameters():
        if not weight.requires_grad:
            values = unsharded(weight.detach()).flatten()
            picked = values[:: max(1, len(values) // _SAMPLED_VALUES)].cpu().numpy()
            checksum = zlib.crc32(np.ascontiguousarray(picked).tobytes(), checksum)
    return checksum
