"""How a vLLM in this process is shown images.

vLLM takes one placeholder for each image, and expands it with its own copy of the model's processor.
"""

import functools
from typing import Any

from ragenv.chat.message import Ids, PlacedImages
from ragenv.errors import RunError, first_line
from ragenv.images import Image
from ragenv_train.models.image_processor import ImageProcessor

_ADVICE = "Change model.image_processor, or set sampler.engine=torch."

# The episodes of a group ask one after another, and a photo is then decoded once for them all.
_to_pillow = functools.lru_cache(maxsize=8)(Image.to_pillow)


def engine_options(processor: ImageProcessor | None, longest: int) -> dict[str, Any]:
    """The arguments of `vllm.LLM` that concern images. `longest` is the most tokens in a prompt."""
    if processor is None:
        return {"language_model_only": True}  # A tower would take memory, and get no weights.
    return {
        # Only the context limits the images. vLLM would set memory aside for the longest video.
        "limit_mm_per_prompt": {"image": longest, "video": 0},
        "mm_processor_kwargs": dict(processor.options),
        "mm_device_do_normalize": False,  # The processor scales the pixels, as for the learner.
    }


def engine_input(renderer: Any, ids: Ids, images: PlacedImages, placeholder: int) -> dict[str, Any]:
    """The prompt as vLLM's engine takes it. `renderer` is vLLM's, and must arrive at the same `ids`."""
    collapsed = list(ids)
    for _, start, stop in reversed(images):
        collapsed[start:stop] = [placeholder]
    prompt = {
        "prompt_token_ids": collapsed,
        "multi_modal_data": {"image": [_to_pillow(each.image) for each in images]},
        # vLLM's caches know an image by this name, and need not hash its pixels again.
        "multi_modal_uuids": {"image": [each.image.id for each in images]},
    }
    try:
        rendered: dict[str, Any] = renderer.render_cmpl([prompt])[0]
    except Exception as error:  # vLLM's own errors have no narrower base among Python's.
        raise RunError(f"vLLM could not take an image: {first_line(error)}\n{_ADVICE}") from error
    if tuple(rendered["prompt_token_ids"]) != ids:
        raise RunError(
            "vLLM turns the images of a prompt into other tokens than the learner does. Its prompt "
            f"has {len(rendered['prompt_token_ids'])} tokens, and the learner's has {len(ids)}.\n"
            f"{_ADVICE}"
        )
    return rendered
