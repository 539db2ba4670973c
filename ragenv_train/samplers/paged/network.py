"""A model's forward pass over the paged cache.

Llama, Qwen2 and Qwen3 get fused layers, of nine kernels each. Other families run transformers' own
layers, whose attention comes here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ragenv_train.kernels import layers, paged_attention, paged_cache
from ragenv_train.kernels.paged_attention import Queries
from ragenv_train.kernels.paged_cache import PAGE, LayerCache, Rotation
from ragenv_train.models import llama
from ragenv_train.models.attention import Scoring
from ragenv_train.models.backbone import Backbone, layers_of
from ragenv_train.models.compiled import head_norms
from ragenv_train.models.fallback import Unsuitable
from ragenv_train.models.vision import Tokens


class Caches:
    """The cache of each attention layer. A layer's is made when the layer first asks for it."""

    def __init__(self) -> None:
        self.pages = 0
        self._of_layer: dict[nn.Module, LayerCache] = {}

    def resize(self, pages: int) -> None:
        self.pages = 0  # If memory runs out here, the next call must start over.
        for cache in self._of_layer.values():
            cache.resize(pages)
        self.pages = pages

    def of(self, layer: nn.Module, key_heads: int, heads: Tensor) -> LayerCache:
        if layer not in self._of_layer:
            cache = LayerCache(key_heads, heads.shape[2], heads.dtype, heads.device)
            cache.resize(self.pages)
            self._of_layer[layer] = cache
        return self._of_layer[layer]


class _Pass:
    """The attention of one forward pass. It is a `FastLayout`."""

    def __init__(self, where: Queries, caches: Caches) -> None:
        self._where = where
        self._caches = caches
        pages = where.table[where.sequences, where.positions // PAGE]
        self._rows = pages * PAGE + where.positions % PAGE

    def attend(
        self,
        layer: nn.Module,
        heads: Tensor,
        key_heads: int,
        scoring: Scoring,
        rotation: Rotation | None = None,
    ) -> Tensor:
        if scoring.sinks is not None:
            raise Unsuitable("the paged attention kernel has no sinks")
        cache = self._caches.of(layer, key_heads, heads)
        queries = paged_cache.store(heads, cache, self._rows, rotation)
        return paged_attention.attend(
            queries, cache, self._where, scoring.scaling, scoring.window, scoring.cap
        )


class _Joined(NamedTuple):
    """Linear layers that read the same input, as one."""

    weight: Tensor
    bias: Tensor | None


class Network:
    """`backbone` must be a sampler's own copy, with its matrices in the compute type."""

    def __init__(self, backbone: Backbone) -> None:
        self.caches = Caches()
        self._backbone = backbone
        self._model: Any = backbone.model
        self.is_fused = llama.is_llama_like(backbone.model)
        fused_layers: list[Any] = layers_of(backbone) if self.is_fused else []
        self._joined = [
            (
                _join([layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj]),
                _join([layer.mlp.gate_proj, layer.mlp.up_proj]),
            )
            for layer in fused_layers
        ]
        for layer in fused_layers:  # They run without autocast, so a bias needs its matrix's type.
            layer.self_attn.o_proj.to(backbone.dtype)
            layer.mlp.down_proj.to(backbone.dtype)

    def __call__(
        self, ids: Tensor, positions: Tensor, where: Queries, parts: Sequence[Tokens] = ()
    ) -> Tensor:
        """Store the keys and values of `ids` [tokens], and return their hidden states [tokens, H].

        `positions` are the rotary ones. If some of `ids` are placeholders, `parts` must describe all
        the tokens, and the pass cannot be a CUDA graph.
        """
        paged, backbone = _Pass(where, self.caches), self._backbone
        inputs = {"input_ids": ids[None]}
        if backbone.vision and parts:
            with backbone.autocast():
                inputs = backbone.vision.decoder_inputs(backbone.embed(ids), parts)
        if self.is_fused:
            embeddings = inputs["inputs_embeds"][0] if parts else backbone.embed(ids)
            return self._fused(embeddings, positions, paged)
        inputs.setdefault("position_ids", positions[None])
        with backbone.autocast():
            output = self._model(**inputs, use_cache=False, tree_layout=paged)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def _fused(self, residual: Tensor, positions: Tensor, paged: _Pass) -> Tensor:
        """`residual` starts as the embeddings. It stays in fp32, and each norm first adds to it."""
        model = self._model
        cos, sin = (each[0].contiguous() for each in model.rotary_emb(residual, positions[None]))
        added = torch.zeros_like(residual, dtype=self._backbone.dtype)

        def add_and_norm(added: Tensor, norm: Any) -> Tensor:
            return layers.add_and_norm(residual, added, norm.weight, norm.variance_epsilon)

        for layer, (qkv, gate_up) in zip(model.layers, self._joined, strict=True):
            attention = layer.self_attn
            heads = nn.functional.linear(add_and_norm(added, layer.input_layernorm), *qkv)
            attended = paged.attend(
                attention,
                heads.view(len(residual), -1, attention.head_dim),
                model.config.num_key_value_heads,
                llama.scoring_of(attention),
                Rotation(cos, sin, *head_norms(attention), model.config.rms_norm_eps),
            )
            added = attention.o_proj(attended.flatten(1))
            normed = add_and_norm(added, layer.post_attention_layernorm)
            added = layer.mlp.down_proj(layers.swiglu(nn.functional.linear(normed, *gate_up)))
        return add_and_norm(added, model.norm)


def _join(parts: Sequence[nn.Linear]) -> _Joined:
    """The parts are left with views of the joined tensors, so new weights that they load reach both."""

    def join(name: str) -> Tensor:
        whole = torch.cat([getattr(part, name) for part in parts]).to(parts[0].weight.dtype)
        views = whole.split([part.out_features for part in parts])
        for part, view in zip(parts, views, strict=True):
            setattr(part, name, nn.Parameter(view, requires_grad=False))
        return whole

    return _Joined(join("weight"), None if parts[0].bias is None else join("bias"))
