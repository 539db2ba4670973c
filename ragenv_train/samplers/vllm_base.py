"""What sampling from vLLM takes, in this process or over HTTP."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ragenv.chat.message import Ids, PlacedImages
from ragenv.config.resolve import RANDOM_MODELS
from ragenv.errors import Outage, UsageError
from ragenv.rollout import Reply, Request
from ragenv_train.config.settings import RunSettings
from ragenv_train.models.families import auto_class
from ragenv_train.models.image_processor import load_image_processor
from ragenv_train.models.loading import load_config, load_model, source_of
from ragenv_train.models.policy import BARRED_LOGIT
from ragenv_train.models.probe import probe_prompt
from ragenv_train.models.weights import Weights, by_layer
from ragenv_train.samplers.engine import PartialReply, StopRule

STALE_CACHE = "vLLM could not reset its prefix cache, so it would sample from old weights."
_MAX_OPTIONS = 1024  # With more allowed tokens in one request, vLLM's whole engine fails.

Completion = tuple[list[int], list[float]]  # Tokens, and their log-probs.


class VllmBase:
    def __init__(self, settings: RunSettings, tokenizer: Any) -> None:
        self._stop_rule = StopRule(tokenizer.decode)
        self._config = load_config(settings.model.name, settings.model.subfolder)
        if getattr(self._config, "quantization_config", None):
            raise UsageError(
                f"{settings.model.name} is quantised, and vLLM would not take the learner's weights "
                "in place of quantised ones. Use an unquantised copy of the model."
            )
        self._processor = load_image_processor(settings.model)
        self._reserved_ids = self._processor.reserved_ids if self._processor else ()
        probe_ids, _, _ = probe_prompt(self._processor)
        self._longest = max(settings.longest_context, len(probe_ids) + 1)
        """The most tokens in a prompt and its reply together, the sync check's included."""
        parent = settings.sampler.weights_folder
        try:
            self._scratch = tempfile.TemporaryDirectory(prefix="ragenv-vllm-", dir=parent)
        except OSError as error:
            raise UsageError(f"Cannot write to sampler.weights_folder: {error}") from error
        self._folder = Path(self._scratch.name).resolve()
        self._source = self._model_source(settings, tokenizer)
        self._format = CheckpointFormat(self._source, getattr(torch, settings.model.dtype))

    async def generate(
        self, prompt: Ids, images: PlacedImages, parameters: dict[str, Any]
    ) -> Completion:
        """Ask vLLM once. `parameters` are those of `SamplingParams`, which its server takes too."""
        raise NotImplementedError

    async def sample(self, request: Request) -> Reply:
        """A restricted reply is one request per choice, which the prefix cache makes cheap."""
        if request.images and not self._processor:
            raise UsageError("The prompt holds images, which this model cannot be shown.")
        partial = PartialReply(request, self._stop_rule)
        while True:
            if len(partial.options) == 1:
                tokens, logprobs = list(partial.options), [0.0]
            else:
                prompt = request.prompt_ids + tuple(partial.ids)
                parameters = _parameters(partial, self._reserved_ids)
                tokens, logprobs = await self.generate(prompt, request.images, parameters)
            if not tokens:
                raise Outage("vLLM gave an empty reply.")
            for token, logprob in zip(tokens, logprobs, strict=True):
                if reply := partial.append(token, logprob):
                    return reply

    def close(self) -> None:
        self._scratch.cleanup()

    def _write_weights(self, weights: Weights) -> str:
        """Write them for a vLLM in another process, and return the folder.

        A tied output layer is written too: vLLM may hold a packed copy of it, which it renews only
        if the file has that name.
        """
        self._config.save_pretrained(self._folder)
        for number, layer in enumerate(self._format.layers(weights)):
            path = self._folder / f"model-{number:05d}.safetensors"
            tensors = {name: w.to("cpu", copy=True).contiguous() for name, w in layer.items()}
            save_file(tensors, path, metadata={"format": "pt"})
            shutil.copymode(self._folder / "config.json", path)  # safetensors ignores the umask.
        return str(self._folder)

    def _model_source(self, settings: RunSettings, tokenizer: Any) -> str:
        """The model in a form that vLLM can load: a name, or a folder."""
        name, subfolder = source_of(settings.model.name), settings.model.subfolder
        if name in RANDOM_MODELS:
            load_model(name, settings.seed).save_pretrained(self._folder / name)
            tokenizer.save_pretrained(self._folder / name)
            if self._processor:
                self._processor.save(self._folder / name)
            return str(self._folder / name)
        if subfolder and not Path(name).is_dir():
            name = str(snapshot_download(name, allow_patterns=f"{subfolder}/*"))
        return str(Path(name, subfolder)) if subfolder else name


class CheckpointFormat:
    """Puts weights back into the form that the model's checkpoint has, which is the one vLLM reads.

    transformers renames, fuses and splits some tensors as it loads them. For example, Mixtral's
    `block_sparse_moe.experts.N.w1` and `w3`, of all experts, become one `mlp.experts.gate_up_proj`.
    """

    def __init__(self, source: str, dtype: torch.dtype) -> None:
        """`source` is the name or the folder from which vLLM loads its model."""
        transformers.utils.logging.disable_progress_bar()
        self._model = auto_class(load_config(source)).from_pretrained(
            source, dtype=dtype, device_map="meta", use_kernels=False
        )
        """It holds no weights, but it remembers how its checkpoint's tensors were converted."""
        self._dtypes = {name: weight.dtype for name, weight in self._model.state_dict().items()}

    def layers(self, weights: Weights) -> Iterator[dict[str, Tensor]]:
        """The converted weights, a layer at a time: one stored tensor may be made from several."""
        for layer in by_layer(weights):
            tensors = {name: weight.to(self._dtypes[name]) for name, weight in layer}
            yield revert_weight_conversion(self._model, tensors)


def _parameters(partial: PartialReply, reserved_ids: Ids) -> dict[str, Any]:
    request = partial.request
    sampling = request.sampling
    if len(partial.options) > _MAX_OPTIONS:
        raise UsageError(
            f"The listed actions leave a choice of {len(partial.options)} tokens, and vLLM takes at "
            f"most {_MAX_OPTIONS}. Set context.restrict_actions=false or sampler.engine=torch."
        )
    return {
        "max_tokens": 1 if partial.options else request.max_tokens - len(partial.ids),
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or 0,
        "min_p": 0.0,  # A server would otherwise take these two from the model's defaults.
        "repetition_penalty": 1.0,
        "seed": partial.rng.getrandbits(63),
        "logprobs": 0,
        "allowed_token_ids": list(partial.options) or None,
        "logit_bias": dict.fromkeys(reserved_ids, BARRED_LOGIT) or None,
        "stop": list(request.stop_strings[:4]),  # A server takes no more. `StopRule` has them all.
        "stop_token_ids": sorted(request.end_ids),
        "ignore_eos": True,
        "skip_special_tokens": False,
    }
