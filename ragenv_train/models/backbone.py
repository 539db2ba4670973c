"""A transformer without its output layer: branches of a prefix tree in, hidden states out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ragenv.errors import UsageError
from ragenv_train.models import llama
from ragenv_train.models.attention import TREE_ATTENTION, FastPaths, WholeTree
from ragenv_train.models.layout import Branch, TreeLayout
from ragenv_train.models.precision import autocast_experts
from ragenv_train.models.vision import Tokens, Vision


class Backbone(nn.Module):
    """If `packed`, a shared prefix is computed once. If not, each branch is a plain padded row.

    `model` is the language model. With `vision`, and if `packed`, the branches may hold images.
    """

    def __init__(
        self, model: PreTrainedModel, dtype: torch.dtype, packed: bool, vision: Vision | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.vision = vision
        self.dtype = dtype
        self.packed = packed
        self.fast = FastPaths()
        config = model.config.get_text_config()
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
        self._has_window = "sliding_attention" in kinds and getattr(config, "sliding_window", None)
        autocast_experts(model)
        if packed and llama.is_llama_like(model):
            llama.take_over_layers(model)
        if packed:
            model.set_attn_implementation(TREE_ATTENTION)
        # cuDNN's attention builds a plan for each new shape, and nearly every pass has a new one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.eval()  # Dropout would make the learner and the sampler disagree.

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def autocast(self) -> torch.autocast:
        """Its cache is off: that would keep a bf16 copy of every layer until the pass ends."""
        enabled = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)

    def embed(self, ids: Tensor) -> Tensor:
        embeddings: Tensor = self.model.get_input_embeddings()(ids)
        return embeddings

    def recompute_activations(self) -> None:
        """Activation checkpointing. transformers' needs training mode, which switches dropout on."""
        for layer in layers_of(self):
            layer.forward = functools.partial(_recomputed, layer.forward)

    def forward(
        self,
        branches: Sequence[Branch],
        layout: TreeLayout | None = None,
        wanted: NDArray[np.int64] | None = None,
    ) -> Tensor:
        """Hidden states [new nodes, H]. A sampler gives the `layout`, which leads to its cache.

        If only the rows `wanted` will be read, the others may be zeros. `wanted` must ascend.
        """
        if not (self.vision and self.packed) and any(branch.images for branch in branches):
            raise UsageError(
                f"The prompts hold images, which {self.model.name_or_path} cannot be shown. A critic "
                "and a teacher must see what the policy sees."
            )
        with self.autocast():
            if not self.packed:
                return self._rows(branches)
            return self._tree(
                branches, layout or WholeTree(branches, self.device, self.fast), wanted
            )

    def _tree(
        self,
        branches: Sequence[Branch],
        layout: TreeLayout | WholeTree,
        wanted: NDArray[np.int64] | None,
    ) -> Tensor:
        new_ids = np.concatenate([branch.ids[branch.start :] for branch in branches])
        ids = torch.from_numpy(new_ids).to(self.device)
        inputs = {"input_ids": ids[None]}
        if self.vision:
            parts = [Tokens(each.images, np.arange(each.start, len(each.ids))) for each in branches]
            inputs = self.vision.decoder_inputs(self.embed(ids), parts)
        if llama.is_llama_like(self.model):
            embeddings = inputs["inputs_embeds"][0] if self.vision else self.embed(ids)
            return llama.hidden_states(self.model, embeddings, layout, wanted)
        inputs.setdefault("position_ids", layout.positions[None])
        output = self.model(**inputs, use_cache=False, tree_layout=layout)
        if self._has_window and isinstance(layout, WholeTree) and not layout.window_applied:
            raise ValueError("The model keeps its sliding window from the attention function.")
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def _rows(self, branches: Sequence[Branch]) -> Tensor:
        # The padding is on the right, where a causal model cannot see it.
        rows = [torch.from_numpy(branch.ids) for branch in branches]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.device)
        hidden = self.model(input_ids=ids, use_cache=False).last_hidden_state
        return torch.cat([hidden[n, b.start : len(b.ids)] for n, b in enumerate(branches)])


def layers_of(module: nn.Module) -> list[nn.Module]:
    """The language model's blocks in `module`, which are its largest list; none if it has no list."""
    module = next((each.model for each in module.modules() if isinstance(each, Backbone)), module)
    lists = [child for child in module.modules() if isinstance(child, nn.ModuleList)]
    return list(max(lists, key=lambda ls: sum(w.numel() for w in ls.parameters()), default=[]))


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)
