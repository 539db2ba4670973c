"""How many tokens the torch sampler keeps, and how much memory they take."""

from typing import Any

import torch

from ragenv_train.config.models import ModelSettings
from ragenv_train.config.settings import RunSettings
from ragenv_train.samplers.prefix_cache import PLAN_SHARE

_CPU_BYTES = 2.5 * 2**30


def bytes_per_token(config: Any, model: ModelSettings) -> float:
    """A token's keys, values and hidden state, and its share of a decoding plan's copies."""
    config = config.get_text_config()
    width = config.hidden_size
    if heads := getattr(config, "num_attention_heads", None):
        head_dim = getattr(config, "head_dim", None) or width // heads
        width = head_dim * (getattr(config, "num_key_value_heads", None) or heads)
    keys_and_values = 2 * config.num_hidden_layers * width * getattr(torch, model.dtype).itemsize
    return float(keys_and_values * (1 + PLAN_SHARE) + config.hidden_size * torch.float32.itemsize)


def cache_tokens(config: Any, settings: RunSettings) -> int:
    model, sampler = settings.model, settings.sampler
    if sampler.cache_tokens:
        return sampler.cache_tokens
    if model.device != "cuda":
        return int(_CPU_BYTES / bytes_per_token(config, model))
    memory = sampler.memory_share * torch.cuda.get_device_properties().total_memory
    most_needed = sampler.max_replies * settings.longest_context
    return min(int(memory / bytes_per_token(config, model)), most_needed)
