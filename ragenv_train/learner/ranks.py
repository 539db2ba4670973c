"""How the learner's processes share their work. With one process, there is nothing to share."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ragenv_train.algorithms.advantages import Floats
from ragenv_train.learner.packing import MicroBatch
from ragenv_train.models.backbone import layers_of
from ragenv_train.models.deferred import read_in

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    def place(self, module: nn.Module) -> None:
        """Move `module` to the device, or with several ranks only this one's shard of it.

        Deferred weights are read a layer at a time, and each layer is sharded before the next.
        """
        if self.size == 1:
            read_in(module.parameters())
            module.to(self.device)
            return
        mesh = init_device_mesh(self.device.type, (self.size,))
        for layer in layers_of(module):
            read_in(layer.parameters())
            fully_shard(layer, mesh=mesh)
        read_in(module.parameters())
        fully_shard(module, mesh=mesh, reshard_after_forward=True)

    def share(self, micros: list[MicroBatch]) -> list[MicroBatch]:
        """This rank's passes, balanced by tokens. Fillers give every rank the same number."""
        if self.size == 1:
            return micros
        shares: list[list[MicroBatch]] = [[] for _ in range(self.size)]
        rounds = math.ceil(len(micros) / self.size)
        for micro in sorted(micros, key=lambda micro: -micro.size):
            open_shares = (share for share in shares if len(share) < rounds)
            min(open_shares, key=lambda share: sum(each.size for each in share)).append(micro)
        own = shares[self.rank]
        return own + [micros[0].filler()] * (rounds - len(own))

    def sum(self, values: Floats) -> Floats:
        if self.size == 1:
            return values
        total = torch.from_numpy(np.array(values)).to(self.device)
        dist.all_reduce(total)
        return total.cpu().numpy()

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values
