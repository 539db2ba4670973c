"""Finds a model by name and loads it with fp32 weights."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForTokenClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
    ProcessorMixin,
)

from ragenv.config.resolve import RANDOM_MODELS
from ragenv.errors import UsageError, first_line
from ragenv.files.runs import is_run_folder
from ragenv_train.models.deferred import deferring, read_in
from ragenv_train.models.families import auto_class, takes_images
from ragenv_train.models.tiny import tiny_config, tiny_model, tiny_tokenizer


def is_checkpoint(name: str) -> bool:
    path = Path(name).expanduser()
    return (path / "state.json").is_file() and not (path / "config.json").exists()


def source_of(name: str) -> str:
    """What transformers is to load for a model's name. A run folder stands for its exported model."""
    path = Path(name).expanduser()
    if is_checkpoint(name):
        raise UsageError(
            f"{name} is a checkpoint, and not a model. Make one from it with: ragenv export "
            f"{path.absolute().parent.parent} --step {path.name.removeprefix('step-')} --out DIR"
        )
    if is_run_folder(path):
        if not (path / "model").is_dir():
            raise UsageError(
                f"The run in {name} has not exported a model yet. Make one with: ragenv export "
                f"{name} --step last --out DIR"
            )
        return str(path / "model")
    return str(path) if name.startswith("~") else name


def load_config(name: str, subfolder: str = "", *, offline: bool = False) -> Any:
    if name in RANDOM_MODELS:
        return tiny_config(name)
    with explained(name):
        return AutoConfig.from_pretrained(
            source_of(name), subfolder=subfolder, trust_remote_code=False, local_files_only=offline
        )


def load_tokenizer(name: str, subfolder: str = "") -> Any:
    if name in RANDOM_MODELS:
        return tiny_tokenizer(name)
    config = load_config(name, subfolder)  # Its error is the clearer one.
    with explained(name):
        source = source_of(name)
        tokenizer = AutoTokenizer.from_pretrained(
            source, subfolder=subfolder, trust_remote_code=False
        )
        if takes_images(config):  # The tokenizer's own template may have no place for images.
            processor, _ = ProcessorMixin.get_processor_dict(source, subfolder=subfolder)
            tokenizer.chat_template = processor.get("chat_template") or tokenizer.chat_template
    return tokenizer


def load_model(
    name: str, seed: int = 0, subfolder: str = "", *, deferred: bool = False
) -> PreTrainedModel:
    """A language model, or a critic that was saved with its head. `seed` draws a random one.

    If `deferred`, the weights stay in their files until `read_in` is called on them.
    """
    transformers.utils.logging.disable_progress_bar()
    if name in RANDOM_MODELS:
        return tiny_model(seed, name)
    config = load_config(name, subfolder)
    scores = any(each.endswith("ForTokenClassification") for each in config.architectures or ())
    kind = AutoModelForTokenClassification if scores else auto_class(config)
    with explained(name), deferring() if deferred else contextlib.nullcontext():
        model: PreTrainedModel = kind.from_pretrained(
            source_of(name), subfolder=subfolder, config=config, dtype=torch.float32
        )
    read_in(model.buffers())
    return model


def model_without_weights(name: str, subfolder: str = "") -> PreTrainedModel:
    """A language model on the meta device. Its config must already be on this machine."""
    config = load_config(name, subfolder, offline=True)
    with torch.device("meta"):
        model: PreTrainedModel = auto_class(config).from_config(config, dtype=torch.float32)
    return model


def context_limit(config: Any) -> int | None:
    """The longest sequence on which a token's output does not depend on the rest of the batch."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Past this, it rescales every position in the pass.
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None)


def load_end_ids(name: str, subfolder: str = "") -> list[int]:
    """The tokens with which the model's makers say that it ends a reply."""
    ids = getattr(load_config(name, subfolder).get_text_config(), "eos_token_id", None)
    if name not in RANDOM_MODELS:
        with contextlib.suppress(OSError):
            ids = GenerationConfig.from_pretrained(
                source_of(name), subfolder=subfolder
            ).eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Word any failure in this block as one to load the model."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # The hub client, safetensors and tokenizers each have their own.
        raise UsageError(
            f"Cannot load the model '{name}': {first_line(error)}\n"
            "Check the name and the network, or try --model tiny, which needs no download."
        ) from error
