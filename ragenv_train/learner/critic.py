"""The value function."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ragenv_train.models.backbone import Backbone
from ragenv_train.models.layout import Branch


class Critic(nn.Module):
    """A value head, on a backbone of its own or on the policy's hidden states.

    The head is linear. With a `hidden` width, the output of a small network is added to it.
    """

    def __init__(
        self, backbone: Backbone | None, head: int | nn.Linear, hidden: int = 0, seed: int = 0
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

    def forward(self, given: Sequence[Branch] | Tensor, nodes: Tensor) -> Tensor:
        """The values at `nodes`, from the branches of a pass or from the policy's states."""
        states = self.backbone(given) if self.backbone else given
        assert isinstance(states, Tensor)
        states = states.index_select(0, nodes).float()
        if self._normalizes:
            states = nn.functional.layer_norm(states, states.shape[-1:])
        values: Tensor = self.head(states)
        if self.mlp:
            values = values + self.mlp(states)
        return values[:, 0].clone()  # FSDP cannot hook a view.


def _zero_head(width: int) -> nn.Linear:
    head: nn.Linear = nn.utils.skip_init(nn.Linear, width, 1)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return head
