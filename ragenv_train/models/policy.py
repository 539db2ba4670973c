"""A language model as a distribution over next tokens.

The sampler and the learner both get theirs from `Policy.distribution`, so they cannot differ over
temperature or over a restricted vocabulary.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from ragenv.chat.message import Ids
from ragenv.errors import UsageError
from ragenv.rollout import Sampling
from ragenv_train.models.backbone import Backbone, layers_of
from ragenv_train.models.layout import Branch, lay_out
from ragenv_train.models.precision import matrices
from ragenv_train.models.vision import Vision

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TREE_LAYERS = {"full_attention", "sliding_attention"}
_PROBE_ROWS = [[11, 12, 13, 14, 15, 16], [11, 12, 13, 17, 18, 19]]
_PROBE_TOLERANCE = 1e-2

BARRED_LOGIT = -1e9
"""Its probability is 0. Unlike minus infinity, it gives no NaN in an entropy."""


class Distribution(NamedTuple):
    logprobs: Tensor  # [states, columns], fp32; -inf where a token is not allowed
    ids: NDArray[np.int64] | None  # each column's token, ascending; None for the whole vocabulary
    untruncated: Tensor | None  # the logits before top-k and top-p; None if neither applies


class Policy(nn.Module):
    def __init__(
        self,
        model: PreTrainedModel,
        dtype: torch.dtype,
        packed: bool = True,
        vision: Vision | None = None,
    ) -> None:
        """`packed` asks for prefix trees. They are used only if a probe gives the stock logits.

        A model on the meta device has no weights to probe, so `packed` is then taken on trust.
        A vision-language model needs `vision`.
        """
        super().__init__()
        self.model = model.eval()
        self.fused_output = False
        """Whether the learner may use `learner/fused_output.py`."""
        self._config = model.config.get_text_config()
        self.reserved_ids = vision.processor.reserved_ids if vision else ()
        """The placeholders of images and videos. They are never sampled."""
        base_model = cast(PreTrainedModel, model.get_decoder() if vision else model.base_model)
        if model.device.type == "meta":
            self.backbone = Backbone(base_model, dtype, packed, vision)
            return
        with torch.no_grad():
            stock = model(input_ids=torch.tensor(_PROBE_ROWS, device=model.device), use_cache=False)
        expected = bar(stock.logits[:, -1].float(), self.reserved_ids).log_softmax(-1)
        self.backbone = Backbone(base_model, torch.float32, packed=False, vision=vision)
        if not self._reproduces(expected):
            raise UsageError(f"{type(model).__name__} makes its logits in an unsupported way.")
        if packed and not self._try_packing(expected):
            logger.warning(
                "%s cannot run on prefix trees, so the learner computes each row whole, and the "
                "torch sampler computes each turn's whole prompt.",
                type(model).__name__,
            )
        self.backbone.dtype = dtype

    @property
    def output_layer(self) -> nn.Linear:
        layer: nn.Linear = self.model.get_output_embeddings()
        return layer

    @property
    def logit_factor(self) -> float:
        """Cohere and Granite models multiply their logits by this."""
        factor: float = getattr(self._config, "logit_scale", None) or 1.0
        return factor / (getattr(self._config, "logits_scaling", None) or 1.0)

    @property
    def has_linear_logits(self) -> bool:
        """Whether the logits are just `logit_factor` times the product with the output matrix."""
        return self.output_layer.bias is None and not (self._logit_cap or self.reserved_ids)

    @property
    def _logit_cap(self) -> float | None:
        """Gemma models squeeze their logits into the range from -cap to cap."""
        return getattr(self._config, "final_logit_softcapping", None)

    def forward(
        self,
        branches: Sequence[Branch],
        head: Callable[[Tensor], T],
        wanted: NDArray[np.int64] | None = None,
    ) -> T:
        """`head` of the hidden states, of which it may read only those `wanted`, if that is given.

        Under FSDP, the output layer is whole only inside this call.
        """
        return head(self.backbone(branches, wanted=wanted))

    def distribution(
        self,
        hidden: Tensor,
        sampling: Sampling,
        allowed: Sequence[Ids] | None = None,
    ) -> Distribution:
        """The next token after each of `hidden` [states, H], among its `allowed` ids if given.

        Greedy sampling gets the distribution at temperature 1.
        """
        logits, ids = self._logits(hidden, allowed)
        logits = self._scale(logits, sampling.temperature or 1.0)
        if allowed is not None and ids is not None:
            # `allowed` [(7, 9), (3,)] has `ids` [3, 7, 9], and keeps (0, 1), (0, 2) and (1, 0).
            barred = np.ones(logits.shape, dtype=bool)
            states = np.repeat(np.arange(len(allowed)), [len(options) for options in allowed])
            barred[states, np.searchsorted(ids, np.concatenate(allowed))] = False
            logits = logits.masked_fill(torch.from_numpy(barred).to(hidden.device), -np.inf)
        if sampling.truncates and sampling.temperature:
            kept = logits.masked_fill(_truncated(logits.detach(), sampling), -np.inf)
            return Distribution(kept.log_softmax(-1), ids, logits)
        return Distribution(logits.log_softmax(-1), ids, None)

    def _logits(
        self, hidden: Tensor, allowed: Sequence[Ids] | None
    ) -> tuple[Tensor, NDArray[np.int64] | None]:
        layer = self.output_layer
        if allowed is None:
            with self.backbone.autocast():
                return bar(layer(hidden), self.reserved_ids), None
        ids = np.unique(np.concatenate(allowed))
        columns = torch.from_numpy(ids).to(hidden.device)
        # The weights are rounded as the sampler's copy of them is; the sums are exact.
        logits = hidden.float() @ layer.weight[columns].to(self.backbone.dtype).float().T
        return logits if layer.bias is None else logits + layer.bias[columns], ids

    def freeze(self, embeddings: bool, layers: int) -> None:
        """Stop training the embeddings and the first `layers` layers."""
        count = self._config.num_hidden_layers
        if layers >= count:
            raise UsageError(f"actor.frozen_layers={layers}, but the model has {count} layers.")
        frozen = layers_of(self)[:layers]
        if embeddings:
            frozen += [self.model.get_input_embeddings(), self.output_layer]
        for module in frozen:
            module.requires_grad_(False)

    def sampling_copy(self) -> "Policy":
        """A copy with its matrices stored in the compute type, so as not to cast them per token."""
        embeddings = self.model.get_input_embeddings().weight
        originals = [getattr(owner, name) for owner, name in matrices(self)]
        # deepcopy skips what is in its memo, so no matrix is copied in fp32 only to be replaced.
        memo = {id(matrix): matrix for matrix in originals if matrix is not embeddings}
        clone = copy.deepcopy(self, memo)
        for owner, name in matrices(clone):
            matrix = getattr(owner, name).detach().to(self.backbone.dtype, copy=True)
            setattr(owner, name, nn.Parameter(matrix))
        return clone.requires_grad_(False)

    def _scale(self, logits: Tensor, temperature: float) -> Tensor:
        """Apply the model's factor and cap, and then the temperature."""
        logits, factor = logits.float(), self.logit_factor
        if cap := self._logit_cap:
            logits = (logits * (factor / cap)).tanh()
            factor = cap
        return logits if factor == temperature else logits * (factor / temperature)

    def _try_packing(self, expected: Tensor) -> bool:
        model = self.backbone.model
        layer_types = set(getattr(self._config, "layer_types", None) or ())
        # A decoder that supports flash attention needs no mask beyond causality and a window.
        if not (layer_types <= _TREE_LAYERS and model.get_decoder()._supports_flash_attn):
            return False
        unpacked = self.backbone
        attention = model.config._attn_implementation
        try:
            self.backbone = Backbone(model, torch.float32, packed=True, vision=unpacked.vision)
            if self._reproduces(expected) and self._reproduces(expected, as_sampler=True):
                return True
        except (AttributeError, TypeError, ValueError, RuntimeError):
            logger.debug("The packing probe failed.", exc_info=True)
        model.set_attn_implementation(attention)
        self.backbone = unpacked
        return False

    @torch.no_grad()
    def _reproduces(self, expected: Tensor, as_sampler: bool = False) -> bool:
        first, second = np.array(_PROBE_ROWS)  # They share three tokens, and end at nodes 5 and 8.
        trunk = Branch(first, np.array([0, 1, 2, 3, 4, 5]), start=0)
        fork = Branch(second, np.array([0, 1, 2, 6, 7, 8]), start=3)
        layout = lay_out([trunk, fork], self.backbone.device) if as_sampler else None
        hidden = self.backbone([trunk, fork], layout)
        logprobs = self.distribution(hidden[[5, 8]], Sampling()).logprobs
        return bool((logprobs - expected).abs().max() < _PROBE_TOLERANCE)


def bar(logits: Tensor, ids: Ids) -> Tensor:
    """Give these tokens the probability 0, in place."""
    for id in ids:
        logits[..., id].fill_(BARRED_LOGIT)
    return logits


def _truncated(logits: Tensor, sampling: Sampling) -> Tensor:
    """A mask of what top-k and then top-p drop. Of [0.5, 0.3, 0.2], top-p 0.6 drops the last."""
    count = min(sampling.top_k or logits.shape[1], logits.shape[1])
    ranked = logits.topk(count).values
    if sampling.top_p >= 1:
        return logits < ranked[:, -1:]
    probabilities = ranked.softmax(-1)
    mass_before = probabilities.cumsum(-1) - probabilities
    kept = (mass_before < sampling.top_p).sum(-1, keepdim=True)
    return logits < ranked.gather(1, kept - 1)
