"""A language model as a distribution over next tokens.

The sampler and the learner both get theirs from `Policy.distribution`, so they cannot differ over
temperature or over a restricted vocabulary.
"""

import copy
import logging
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from ragenv.errors import UsageError
from ragenv.rollout.episode import Ids
from ragenv_train.models.attention import Branch
from ragenv_train.models.backbone import Backbone

logger = logging.getLogger(__name__)

_TREE_LAYERS = {"full_attention", "sliding_attention"}
_PROBE_TOLERANCE = 1e-2


class Distribution(NamedTuple):
    logprobs: Tensor  # [states, columns], fp32; -inf where a token is not allowed
    ids: NDArray[np.int64] | None  # each column's token, ascending; None for the whole vocabulary


class Policy(nn.Module):
    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, packed: bool = True) -> None:
        """Packs if asked to and if, on a probe, the model then computes what it did before."""
        super().__init__()
        self.model = model.eval()
        self._config = model.config.get_text_config()
        self.backbone = Backbone(
            cast(PreTrainedModel, model.base_model), torch.float32, packed=False
        )
        with torch.no_grad():
            stock = model(input_ids=torch.tensor(_PROBE_ROWS, device=model.device), use_cache=False)
        expected = stock.logits[:, -1].float().log_softmax(-1)
        if not self._reproduces(expected):
            raise UsageError(f"{type(model).__name__} makes its logits in an unsupported way.")
        if packed and not self._try_packing(expected):
            logger.warning("%s cannot run on prefix trees, so it is slower.", type(model).__name__)
        self.backbone.dtype = dtype

    @property
    def output_layer(self) -> nn.Linear:
        layer: nn.Linear = self.model.get_output_embeddings()
        return layer

    def distribution(
        self, hidden: Tensor, temperature: float, allowed: Sequence[Ids] | None = None
    ) -> Distribution:
        """The next token after each of `hidden` [states, H], among its `allowed` ids if given."""
        layer = self.output_layer
        if allowed is None:
            with self.backbone.autocast():
                logits = layer(hidden)
            return Distribution(self._scale(logits, temperature).log_softmax(-1), None)
        ids = np.unique(np.concatenate(allowed))
        barred = np.ones((len(allowed), len(ids)), dtype=bool)
        states = np.repeat(np.arange(len(allowed)), [len(options) for options in allowed])
        barred[states, np.searchsorted(ids, np.concatenate(allowed))] = False
        columns = torch.from_numpy(ids).to(hidden.device)
        # The weights are rounded as the sampler's copy of them is; the sums are exact.
        logits = hidden.float() @ layer.weight[columns].to(self.backbone.dtype).float().T
        if layer.bias is not None:
            logits = logits + layer.bias[columns]
        logits = self._scale(logits, temperature)
        logits = logits.masked_fill(torch.from_numpy(barred).to(hidden.device), -np.inf)
        return Distribution(logits.log_softmax(-1), ids)

    def freeze(self, embeddings: bool, layers: int) -> None:
        """Stop training the embeddings and the first `layers` layers."""
        count = self._config.num_hidden_layers
        if layers >= count:
            raise UsageError(f"actor.frozen_layers={layers}, but the model has {count} layers.")
        frozen: list[nn.Module] = []
        if embeddings:
            frozen += [self.model.get_input_embeddings(), self.output_layer]
        for module in self.backbone.modules():
            if isinstance(module, nn.ModuleList) and len(module) == count:
                frozen += list(module)[:layers]
        for module in frozen:
            module.requires_grad_(False)

    def sampling_copy(self) -> "Policy":
        """This policy with its matrices stored in the compute type, so as not to cast per token."""
        if self.backbone.dtype == torch.float32:
            return self
        clone = copy.deepcopy(self, {id(weight): weight for weight in self.parameters()})
        for module in clone.modules():
            if isinstance(module, nn.Linear):
                module.weight = nn.Parameter(module.weight.detach().to(self.backbone.dtype), False)
        return clone

    def _scale(self, logits: Tensor, temperature: float) -> Tensor:
        """Apply what Cohere, Granite and Gemma models do to their logits, then the temperature."""
        factor = getattr(self._config, "logit_scale", None) or 1.0
        factor /= getattr(self._config, "logits_scaling", None) or 1.0
        logits = logits.float()
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits, factor = (logits * (factor / cap)).tanh(), cap
        return logits if factor == temperature else logits * (factor / temperature)

    def _try_packing(self, expected: Tensor) -> bool:
        model = self.backbone.model
        layer_types = set(getattr(self._config, "layer_types", None) or ())
        # A model that supports flash attention needs no mask beyond causality and a window.
        if not (layer_types <= _TREE_LAYERS and model._supports_flash_attn):
            return False
        plain, attention = self.backbone, model.config._attn_implementation
        try:
            self.backbone = Backbone(model, torch.float32, packed=True)
            if self._reproduces(expected):
                return True
        except (TypeError, ValueError, RuntimeError):
            logger.debug("The packing probe failed.", exc_info=True)
        model.set_attn_implementation(attention)
        self.backbone = plain
        return False

    @torch.no_grad()
    def _reproduces(self, expected: Tensor) -> bool:
        first, second = np.array(_PROBE_ROWS)
        hidden = self.backbone(
            [Branch(first, np.arange(6), 0), Branch(second, np.array([0, 1, 2, 6, 7, 8]), 3)]
        )
        logprobs = self.distribution(hidden[[5, 8]], temperature=1.0).logprobs
        return bool((logprobs - expected).abs().max() < _PROBE_TOLERANCE)


_PROBE_ROWS = [[11, 12, 13, 14, 15, 16], [11, 12, 13, 17, 18, 19]]
