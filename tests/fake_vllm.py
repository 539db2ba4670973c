"""A stand-in for vLLM 0.35 and 0.36. It keeps their rules, and samples with plain transformers.

- `max_model_len` may not exceed the model's limit. A prompt must leave room for one token, and a
  reply is cut where the two together reach that length.
- Weights are taken only under the names, and in the shapes, that the checkpoint has.
- Sleep frees the memory. Level 2 also discards the weights, and nothing can be loaded or sampled
  until the part that it needs is awake.
- The prefix cache outlives a change of weights, unless it is reset or vLLM sleeps.
- While it is awake, vLLM holds its share of the `Card`.
- In this process, it runs transformers' own decoder class. During a step, that class's `forward` holds
  other code, unless VLLM_USE_BYTECODE_HOOK is 0. It also registers its own class for the config.
- A prompt has one placeholder for each image, and the renderer expands it with the model's own image
  processor and `mm_processor_kwargs`. `limit_mm_per_prompt` and `language_model_only` limit the images.
- An image is known by its uuid, and its features are kept. A reload drops them, but the scheduler
  counts on them until the encoder cache is reset.
- Any token may be sampled, a placeholder too, unless `logit_bias` bars it.
"""

import contextlib
import importlib.machinery
import json
import os
import sys
import threading
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from pydantic import ValidationError
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer

from ragenv.images import Image
from ragenv_train.models.families import auto_class, takes_images
from ragenv_train.models.image_processor import ImageProcessor
from tests.servers import stand_in
from tests.vision_models import plain_inputs

BLOCK = 16  # A prompt that starts with a cached block is continued by the weights that cached it.


class Card:
    """A ledger of one GPU's memory, in bytes."""

    def __init__(self, size=1 << 60):
        self.size, self.held = size, {}

    def hold(self, owner, amount):
        others = {name: held for name, held in self.held.items() if name != owner}
        if sum(others.values()) + amount > self.size:
            raise RuntimeError(f"Out of memory: {owner} wants {amount} beside {others}.")
        self.held[owner] = amount


def read_weights(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: w.clone() for file in files for name, w in load_file(file).items()}


class Renderer:
    def __init__(self, model, config, options, limits):
        # `do_convert_rgb` changes nothing. It keeps ragenv's defaults from replacing no options.
        self.processor = ImageProcessor(model, "", config, {"do_convert_rgb": True} | options)
        self._limits, self._by_uuid = limits, {}

    def render_cmpl(self, prompts):
        [prompt] = prompts
        given = zip(
            prompt["multi_modal_uuids"]["image"], prompt["multi_modal_data"]["image"], strict=True
        )
        images = [self._by_uuid.setdefault(uuid, Image.of(pixels)) for uuid, pixels in given]
        if len(images) > self._limits["image"]:
            raise ValueError(f"At most {self._limits['image']} image(s) may be provided.")
        ids, waiting = [], list(images)
        for id in prompt["prompt_token_ids"]:
            is_placeholder = waiting and id == self.processor.reserved_ids[0]
            ids += self.processor.expand(waiting.pop(0)) if is_placeholder else [id]
        assert not waiting, "An image has no placeholder."
        return [{"type": "multimodal", "prompt_token_ids": ids, "images": images}]


class LLM:
    def __init__(
        self,
        model,
        *,
        max_model_len,
        dtype="float32",
        card=None,
        gpu_memory_utilization=0.9,
        enable_sleep_mode=False,
        distributed_executor_backend="uni",
        logprobs_mode="raw_logprobs",
        language_model_only=False,
        limit_mm_per_prompt=(),
        mm_processor_kwargs=(),
        **_,
    ):
        config = AutoConfig.from_pretrained(model)
        if max_model_len > (limit := config.get_text_config().max_position_embeddings):
            cause = {"error": f"max_model_len ({max_model_len}) is above the model's {limit}."}
            details = {"type": "value_error", "input": model, "ctx": cause}
            raise ValidationError.from_exception_data("ModelConfig", [details])
        self.max_model_len, self._dtype = max_model_len, getattr(torch, dtype)
        self._can_sleep, self._in_process = enable_sleep_mode, distributed_executor_backend == "uni"
        self._gives_raw_logprobs = logprobs_mode == "raw_logprobs"
        self._model = auto_class(config).from_pretrained(model, dtype=self._dtype)
        self.limits = {"image": 999, "video": 999} | dict(limit_mm_per_prompt)
        if language_model_only:
            self.limits = dict.fromkeys(self.limits, 0)
        if takes_images(config):
            self.renderer = Renderer(model, config, dict(mm_processor_kwargs), self.limits)
        self._encoded, self._dropped = set(), set()
        self.weights = read_weights(model)
        self.sleeps = 0
        self._asleep, self._requests, self._cached_by = set(), {}, {}
        self._card = card or Card()
        share = int(self._card.size * gpu_memory_utilization)
        weights = min(share, self._model.num_parameters() * self._dtype.itemsize)
        self._parts = {"weights": weights, "kv_cache": share - weights}
        self._hold(self._parts)
        self.llm_engine = self.engine_core = self
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)

    def register_config(self):
        config = AutoConfig.from_pretrained(self._model.name_or_path)
        own = type("VllmsConfig", (type(config),), {})
        CONFIG_MAPPING.register(config.model_type, own, exist_ok=True)

    def sleep(self, level):
        assert self._can_sleep and not self._requests
        self.sleeps += 1
        self._asleep = set(self._parts)
        self.reset_prefix_cache()
        self.shutdown()
        if level == 2:
            self.weights = {name: w * torch.nan for name, w in self.weights.items()}
            self._model = self._model.to("meta")

    def wake_up(self, tags):
        assert set(tags) <= self._asleep
        self._hold(tags)
        self._asleep -= set(tags)

    def shutdown(self):
        for part in self._parts:
            self._card.hold(part, 0)

    def collective_rpc(self, method, kwargs):
        assert self._in_process or json.dumps(kwargs)  # A generator cannot reach another process.
        getattr(self, method)(**kwargs)

    def reload_weights(self, weights_iterator=None, weights_path=None):
        assert "weights" not in self._asleep, "The weights' memory is asleep."
        self._dropped |= self._encoded
        for name, weight in weights_iterator or read_weights(weights_path).items():
            if name not in self.weights:
                if name.endswith("lm_head.weight") and self._model.config.tie_word_embeddings:
                    continue
                raise ValueError(f"There is no module or parameter named {name!r}.")
            assert weight.shape == self.weights[name].shape, name
            self.weights[name] = weight.to(self._dtype, copy=True)
        self._model = type(self._model).from_pretrained(
            None, config=self._model.config, state_dict=dict(self.weights), dtype=self._dtype
        )

    def reset_prefix_cache(self):
        self._cached_by.clear()
        return not self._requests

    def reset_encoder_cache(self):
        self._encoded, self._dropped = set(), set()

    def reset_mm_cache(self):
        self.renderer._by_uuid.clear()

    def add_request(self, request_id, prompt, params):
        assert prompt["type"] in ("token", "multimodal"), "Raw prompts are deprecated."
        if not 0 < len(prompt["prompt_token_ids"]) < self.max_model_len:
            raise ValueError("The prompt leaves no room for a reply.")
        self._requests[request_id] = prompt["prompt_token_ids"], params, prompt.get("images", ())

    def abort_request(self, request_ids):
        for request_id in request_ids:
            self._requests.pop(request_id, None)

    def step(self):
        """Finish the oldest request."""
        assert not self._asleep, "vLLM samples nothing while it is asleep."
        request_id = next(iter(self._requests))
        has_hook = self._in_process and os.environ.get("VLLM_USE_BYTECODE_HOOK") != "0"
        with self._compiled_code() if has_hook else contextlib.nullcontext():
            ids, logprobs = self.complete(*self._requests.pop(request_id))
        steps = [{id: SimpleNamespace(logprob=p)} for id, p in zip(ids, logprobs, strict=True)]
        reply = SimpleNamespace(token_ids=ids, logprobs=steps)
        return [SimpleNamespace(request_id=request_id, finished=True, outputs=[reply])]

    @torch.no_grad()
    def complete(self, prompt, params, images=()):
        assert self._dropped.isdisjoint(images), "Encoder cache miss."
        self._encoded.update(images)
        assert len(params.stop) <= 4 and params.top_p == 1 and not params.top_k
        assert len(params.allowed_token_ids or ()) <= 1024, "Too many allowed tokens."
        generator, model = torch.Generator().manual_seed(params.seed), self._model
        if len(prompt) > BLOCK:
            model = self._cached_by.setdefault((*prompt[:BLOCK], *images), model)
        ids, logprobs = [], []
        while len(ids) < min(params.max_tokens, self.max_model_len - len(prompt)):
            output = model(**self._inputs(prompt + ids, images), use_cache=False, logits_to_keep=1)
            raw = output.logits[0, -1].float()
            logits = raw.clone()
            for id, bias in (params.logit_bias or {}).items():
                logits[id] += bias
            logits /= params.temperature or 1
            if params.allowed_token_ids:
                allowed = torch.isin(torch.arange(len(raw)), torch.tensor(params.allowed_token_ids))
                logits = logits.masked_fill(~allowed, -torch.inf)
            drawn = torch.multinomial(logits.softmax(-1), 1, generator=generator)
            ids.append(int(drawn if params.temperature else logits.argmax()))
            reported = raw if self._gives_raw_logprobs else logits
            logprobs.append(float(reported.log_softmax(-1)[ids[-1]]))
            if ids[-1] in params.stop_token_ids:
                break
        return ids, logprobs

    def _inputs(self, ids, images):
        processor = self.renderer.processor._processor if images else None
        placed = [SimpleNamespace(image=image) for image in images]
        return plain_inputs(self._model.config, processor, ids, placed)

    @contextlib.contextmanager
    def _compiled_code(self):
        """The other code differs only in its name, "compiled"."""
        forward = type(self._model.get_decoder()).forward
        original = forward.__code__
        forward.__code__ = original.replace(co_name="compiled")
        try:
            yield
        finally:
            forward.__code__ = original

    def _hold(self, parts):
        for part in parts:
            self._card.hold(part, self._parts[part])


def install(monkeypatch, card=None):
    """Make `import vllm` give the stand-in. Returns the list to which each new `LLM` is added."""
    engines = []

    def start(model, **options):
        engines.append(LLM(model, card=card, **options))
        if options["distributed_executor_backend"] == "uni":
            engines[-1].register_config()
        return engines[-1]

    vllm = ModuleType("vllm")
    vllm.__spec__ = importlib.machinery.ModuleSpec("vllm", None)
    vllm.LLM, vllm.SamplingParams = start, SimpleNamespace
    vllm.sampling_params = SimpleNamespace(RequestOutputKind=SimpleNamespace(FINAL_ONLY=2))
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    return engines


@contextlib.contextmanager
def serve(model, max_model_len):
    """A server that runs as another user, and so reads only what everyone may. Gives its URL."""
    llm = LLM(model, max_model_len=max_model_len, logprobs_mode="processed_logprobs")
    tokenizer, one_at_a_time = AutoTokenizer.from_pretrained(model), threading.Lock()

    def answer(method, path, headers, body):
        body = json.loads(body or "{}")
        with one_at_a_time:
            if path == "/v1/models":
                return 200, {"data": [{"id": str(model), "max_model_len": max_model_len}]}
            if path == "/tokenize":
                return 200, {"tokens": tokenizer.encode(body["prompt"], add_special_tokens=False)}
            if path == "/v1/completions":
                if len(body["prompt"]) + body["max_tokens"] > max_model_len:
                    return 400, b"The prompt and max_tokens exceed the maximum context length."
                ids, logprobs = llm.complete(body["prompt"], SimpleNamespace(**body))
                choice = {"token_ids": ids, "logprobs": {"token_logprobs": logprobs}}
                return 200, {"choices": [choice]}
            if path == "/collective_rpc":
                folder = Path(body["kwargs"]["weights_path"])
                files_are_open = all(file.stat().st_mode & 0o004 for file in folder.iterdir())
                if folder.stat().st_mode & 0o005 != 0o005 or not files_are_open:
                    return 500, b"Permission denied"
                llm.collective_rpc(**body)
            if path == "/reset_prefix_cache":
                return 200, {"success": llm.reset_prefix_cache()}
            return 200, {}

    with stand_in(answer) as url:
        yield url
