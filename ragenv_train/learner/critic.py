"""The value function."""

import copy

from torch import Tensor, nn

from ragenv_train.models.policy import Policy


class Critic(nn.Module):
    """A value head, on a copy of the policy's backbone or on the policy's own hidden states."""

    def __init__(self, policy: Policy, own_backbone: bool) -> None:
        super().__init__()
        self.backbone = copy.deepcopy(policy.backbone) if own_backbone else None
        width = policy.output_layer.in_features
        self.head = nn.utils.skip_init(nn.Linear, width, 1, device=policy.backbone.device)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def forward(self, hidden: Tensor) -> Tensor:
        """[states, H] -> [states]. Normalising lets one learning rate suit every model's scale."""
        values: Tensor = self.head(nn.functional.layer_norm(hidden.float(), hidden.shape[-1:]))
        return values[:, 0]
