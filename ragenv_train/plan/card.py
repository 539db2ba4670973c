"""Chooses the tokens in a pass, recomputation, offloading and the sampler's cache to suit the GPU.

The choices follow the estimate of `memory.py`. A value that the user has set is never changed.
"""

import logging

import torch

from ragenv_train.config.settings import RunSettings
from ragenv_train.plan.memory import Memory, Shapes, estimate_memory, has_unknown_gpu
from ragenv_train.samplers.cache_size import bytes_per_token, cache_tokens

logger = logging.getLogger(__name__)

_USABLE_SHARE = 0.9  # The rest is for CUDA's context and for fragmentation.
_USABLE_SHARE_OF_WORKERS = 0.75  # They have NCCL's buffers, and cannot retry with smaller passes.
_LEAST_CACHE_SHARE = 0.1  # Of the card. The learner leaves the torch sampler's cache this much.

# Whether to recompute, and the tokens in a pass, from the fastest to the smallest. Recomputing costs a
# third more arithmetic. Below 4,096 tokens, the GPU loses more than that by waiting for the host.
_PASSES = [
    *((False, tokens) for tokens in (16_384, 8192, 4096)),
    *((True, tokens) for tokens in (16_384, 8192, 4096, 2048)),
]


def fit_to_card(settings: RunSettings, earlier: RunSettings | None = None) -> RunSettings:
    """`settings` must be filled in, and the models' configs must be on this machine.

    A run that stays on a CPU keeps the passes of its `earlier` part, and so rounds as before.
    """
    if settings.model.device == "cpu":
        update = (earlier if earlier and earlier.model.device == "cpu" else settings).update
        chosen = _with_passes(settings, bool(update.recompute_activations), update.tokens_per_pass)
        return chosen.with_defaults("update", offload=False)
    can_offload = settings.sampler_shares_gpu and not settings.sampler.staleness
    if has_unknown_gpu(settings):
        offload = can_offload and settings.sampler.engine == "vllm"
        return _with_passes(settings, True, 4096).with_defaults("update", offload=offload)

    card = _Card(settings)
    for recompute, tokens in _PASSES:
        chosen = _with_passes(settings, recompute, tokens)
        if card.room(card.needs(chosen).updating) >= 0:
            break
    else:
        logger.warning(
            "The update may not fit in this GPU's memory. --dry-run shows what takes it."
        )
    offload = can_offload and card.room(card.needs(chosen).sampling) < 0
    chosen = chosen.with_defaults("update", offload=offload)
    if settings.sampler.engine == "torch" and settings.sampler_shares_gpu:
        chosen = chosen.with_defaults("sampler", cache_tokens=card.largest_cache(chosen))
    update = chosen.update
    logger.info(
        "For this GPU: update.micro_batch_tokens=%d update.recompute_activations=%s update.offload=%s",
        update.tokens_per_pass,
        str(update.recompute_activations).lower(),
        str(update.offload).lower(),
    )
    return chosen


class _Card:
    def __init__(self, settings: RunSettings) -> None:
        total = torch.cuda.get_device_properties().total_memory
        is_alone = settings.cluster.workers == 1
        self._usable = total * (_USABLE_SHARE if is_alone else _USABLE_SHARE_OF_WORKERS)
        self._shapes = Shapes.of(settings)
        config = self._shapes.sampler.model.config
        self._token_bytes = bytes_per_token(config, settings.model)
        self._most_cache = cache_tokens(config, settings)
        least_cache = max(1, int(_LEAST_CACHE_SHARE * total / self._token_bytes))
        self._least_cache = min(self._most_cache, least_cache)

    def needs(self, settings: RunSettings) -> Memory:
        """With the least cache, and with a pass that holds the longest row, which is never cut."""
        settings = settings.with_defaults("sampler", cache_tokens=self._least_cache)
        tokens = max(settings.update.tokens_per_pass, settings.longest_context)
        update = settings.update.model_copy(update={"micro_batch_tokens": tokens})
        return estimate_memory(settings.model_copy(update={"update": update}), self._shapes)

    def room(self, needs: dict[str, float]) -> float:
        return float(self._usable - sum(needs.values()))

    def largest_cache(self, settings: RunSettings) -> int:
        """In tokens. It fits in each part of a step in which the sampler holds it."""
        room = min(self.room(part) for part in self.needs(settings) if "full cache" in part)
        return min(self._most_cache, self._least_cache + max(0, int(room / self._token_bytes)))


def _with_passes(settings: RunSettings, recompute: bool, tokens: int) -> RunSettings:
    return settings.with_defaults(
        "update", recompute_activations=recompute, micro_batch_tokens=tokens
    )
