"""Puts weights back into the form that the model's checkpoint has, which is the one vLLM reads.

transformers renames, fuses and splits some tensors as it loads them. For example, Mixtral's
`block_sparse_moe.experts.N.w1` and `w3`, of all experts, become one `mlp.experts.gate_up_proj`.
"""

from collections.abc import Iterator

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from ragenv_train.models.weights import Weights, by_layer


class CheckpointFormat:
    def __init__(self, source: str, dtype: torch.dtype) -> None:
        """`source` is the name or the folder from which vLLM loads its model."""
        transformers.utils.logging.disable_progress_bar()
        self._model = AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype, device_map="meta", use_kernels=False
        )
        """It holds no weights, but it remembers how its checkpoint's tensors were converted."""
        self._dtypes = {name: weight.dtype for name, weight in self._model.state_dict().items()}

    def layers(self, weights: Weights) -> Iterator[dict[str, Tensor]]:
        """The converted weights, a layer at a time: one stored tensor may be made from several."""
        for layer in by_layer(weights):
            tensors = {name: weight.to(self._dtypes[name]) for name, weight in layer}
            yield revert_weight_conversion(self._model, tensors)
