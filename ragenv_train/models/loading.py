"""Finds a model by name and loads it with fp32 weights."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from ragenv.errors import UsageError, first_line
from ragenv_train.config.settings import TINY
from ragenv_train.models.tiny import tiny_model, tiny_tokenizer


def load_model(name: str, seed: int) -> tuple[PreTrainedModel, Any]:
    """The model and its tokenizer. `seed` draws the weights of the tiny model."""
    transformers.utils.logging.disable_progress_bar()
    if name == TINY:
        tokenizer = tiny_tokenizer()
        return tiny_model(tokenizer, seed), tokenizer
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        return (
            AutoModelForCausalLM.from_pretrained(source, config=config, dtype=torch.float32),
            AutoTokenizer.from_pretrained(source, trust_remote_code=False),
        )
    except Exception as error:  # The hub client, safetensors and tokenizers each have their own.
        raise UsageError(
            f"Cannot load the model '{name}': {first_line(error)}\n"
            "Check the name and the network, or try --model tiny, which needs no download."
        ) from error


def context_limit(model: PreTrainedModel) -> int | None:
    """The longest sequence on which a token's output does not depend on the rest of the batch."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Past this, it rescales every position in the pass.
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None)


def end_ids(model: PreTrainedModel) -> list[int]:
    """The tokens with which the model's makers say that it ends a reply."""
    ids = getattr(model.generation_config, "eos_token_id", None)
    return [ids] if isinstance(ids, int) else list(ids or ())
