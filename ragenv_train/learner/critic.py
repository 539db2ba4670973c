"""The value function."""

from collections.abc import Sequence

from torch import Tensor, nn

from ragenv_train.models.backbone import Backbone
from ragenv_train.models.layout import Branch


class Critic(nn.Module):
    """A value head, on a backbone of its own or on the policy's hidden states."""

    def __init__(self, backbone: Backbone | None, head: int | nn.Linear) -> None:
        """`head` is a trained one, or the width of a new one."""
        super().__init__()
        self.backbone = backbone
        # Normalising lets one learning rate suit every model's scale.
        self._normalizes = isinstance(head, int)
        self.head = nn.utils.skip_init(nn.Linear, head, 1) if isinstance(head, int) else head
        if self._normalizes:
            nn.init.zeros_(self.head.weight)
            nn.init.zeros_(self.head.bias)

    def forward(self, given: Sequence[Branch] | Tensor) -> Tensor:
        """One value per node, from the branches of a pass or from the policy's states [nodes, H]."""
        hidden = (self.backbone(given) if self.backbone else given).float()  # type: ignore[union-attr]
        if self._normalizes:
            hidden = nn.functional.layer_norm(hidden, hidden.shape[-1:])
        values: Tensor = self.head(hidden)
        return values[:, 0].clone()  # FSDP cannot hook a view.
