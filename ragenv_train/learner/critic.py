"""The value function."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ragenv_train.models.backbone import Backbone
from ragenv_train.models.layout import Branch

# The size of the table of progress. Larger counts share its last row or column.
_TURNS, _WASTED_TURNS = 32, 4
# Adam moves each weight by about the learning rate. The head sums hundreds of weights, and a cell of
# the table is only one, so without this factor the table would learn hundreds of times more slowly.
_TABLE_SCALE = 100.0


class Critic(nn.Module):
    """A value head, on a backbone of its own or on the policy's hidden states.

    The head is linear. With a `hidden` width, the output of a small network is added to it. With
    `sees_progress`, so is a learnt number for how many turns the episode has had and has wasted.
    """

    def __init__(
        self,
        backbone: Backbone | None,
        head: int | nn.Linear,
        hidden: int = 0,
        seed: int = 0,
        sees_progress: bool = False,
    ) -> None:
        """`head` is a trained one, or the width of a new one."""
        super().__init__()
        self.backbone = backbone
        # Normalising lets one learning rate suit every model's scale.
        self._normalizes = isinstance(head, int)
        self.head = _zero_head(head) if isinstance(head, int) else head
        self.mlp = None
        if hidden:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                first = nn.Linear(self.head.in_features, hidden)
            self.mlp = nn.Sequential(first, nn.GELU(), _zero_head(hidden))
        self.by_progress = None
        if sees_progress:
            self.by_progress = nn.Parameter(torch.zeros(_TURNS * _WASTED_TURNS))

    def forward(
        self, given: Sequence[Branch] | Tensor, nodes: Tensor, progress: Tensor | None = None
    ) -> Tensor:
        """The values at `nodes`, from the branches of a pass or from the policy's states.

        `progress` has a row of `Batch.progress_N2` for each node.
        """
        states = self.backbone(given, wanted=np.unique(nodes.cpu())) if self.backbone else given
        assert isinstance(states, Tensor)
        states = states.index_select(0, nodes).float()
        if self._normalizes:
            states = nn.functional.layer_norm(states, states.shape[-1:])
        values: Tensor = self.head(states)
        if self.mlp:
            values = values + self.mlp(states)
        if self.by_progress is not None:
            assert progress is not None
            turns = progress[:, 0].clamp(max=_TURNS - 1)
            wasted = progress[:, 1].clamp(max=_WASTED_TURNS - 1)
            offsets = self.by_progress.index_select(0, turns * _WASTED_TURNS + wasted)
            values = values + _TABLE_SCALE * offsets[:, None]
        return values[:, 0].clone()  # FSDP cannot hook a view.


def _zero_head(width: int) -> nn.Linear:
    head: nn.Linear = nn.utils.skip_init(nn.Linear, width, 1)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return head
