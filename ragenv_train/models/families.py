"""The families of vision-language models that ragenv can show images to, by their `model_type`."""

from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

SMOL_VLM = ("idefics3", "smolvlm")
QWEN_VL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")


def takes_images(config: Any) -> bool:
    return config.model_type in (*SMOL_VLM, *QWEN_VL)


def auto_class(config: Any) -> Any:
    """The class of transformers that makes a language model with this config."""
    return AutoModelForImageTextToText if takes_images(config) else AutoModelForCausalLM
