"""Small random vision-language models, and plain transformers as their reference."""

import json

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from ragenv_train.models.families import QWEN_VL
from ragenv_train.models.tiny import tiny_tokenizer
from tests.models import SHAPE

_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_TOWER = {"num_heads": 2, "depth": 2, "patch_size": 8, "initializer_range": 0.2}
_LATER_TOWER = _TOWER | {"hidden_size": 16, "intermediate_size": 16}
_TOWERS = {
    "qwen2_vl": _TOWER | {"embed_dim": 16},
    "qwen2_5_vl": _LATER_TOWER | {"window_size": 32, "fullatt_block_indexes": [1]},
    "qwen3_vl": _LATER_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
}
_TOWERS["qwen3_vl_moe"] = _TOWERS["qwen3_vl"]
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def save_vision_model(kind, folder, seed=0, head_dim=8):
    """Save one with its processor, and return the name under which a run finds it.

    A Qwen-VL has a token for each square of 16 pixels. A SmolVLM has 4 for each tile of 32 pixels.
    """
    tokenizer, config, processor = (_qwen if kind in QWEN_VL else _smol)(kind, head_dim)
    torch.manual_seed(seed)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    processor.save_pretrained(folder)
    if kind not in QWEN_VL:
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    return str(folder)


def _shape(tokenizer, head_dim):
    width = head_dim * SHAPE["num_attention_heads"]
    return SHAPE | {"vocab_size": len(tokenizer), "head_dim": head_dim, "hidden_size": width}


def _qwen(kind, head_dim):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": _QWEN_TOKENS})
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    tokenizer.chat_template = tiny_tokenizer("tiny-vision").chat_template.replace("<image>", image)
    start, end, image_id, video_id = tokenizer.convert_tokens_to_ids(_QWEN_TOKENS)
    sections = [head_dim // 4, head_dim // 8, head_dim // 8]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    if kind.startswith("qwen3"):
        rope["mrope_interleaved"] = True  # transformers takes this for granted, and vLLM does not.
    text = _shape(tokenizer, head_dim) | {"rope_parameters": rope}
    output = "hidden_size" if kind == "qwen2_vl" else "out_hidden_size"
    config = AutoConfig.for_model(
        kind,
        text_config=text | (_EXPERTS if kind.endswith("moe") else {}),
        vision_config=_TOWERS[kind] | {output: text["hidden_size"]},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image_id,
        video_token_id=video_id,
    )
    processor = transformers.Qwen2VLImageProcessorPil(patch_size=8, min_pixels=16 * 16)
    return tokenizer, config, processor


def _smol(kind, head_dim):
    tokenizer = tiny_tokenizer("tiny-vision")
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_special_tokens({"additional_special_tokens": tiles})
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8, "initializer_range": 0.2}
    config = AutoConfig.for_model(
        kind,
        text_config=_shape(tokenizer, head_dim) | {"model_type": "llama"},
        vision_config=tower,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
        scale_factor=2,
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    return tokenizer, config, transformers.Idefics3ImageProcessorPil(**sizes)


def plain_inputs(config, image_processor, ids, images):
    """What a user of plain transformers gives the model, for these ids and `PlacedImage`s."""
    inputs = {"input_ids": torch.tensor([list(ids)])}
    if images:
        pictures = [each.image.to_pillow() for each in images]
        is_qwen = config.model_type in QWEN_VL
        inputs |= image_processor(images=pictures if is_qwen else [pictures], return_tensors="pt")
        if is_qwen:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == config.image_token_id).int()
    return inputs


def plain_logprobs(model, image_processor, ids, images):
    """The log-prob of each id after the first, given that no placeholder is ever sampled."""
    config = model.config
    inputs = plain_inputs(config, image_processor, ids, images)
    logits = model(**inputs, use_cache=False).logits[0, :-1]
    reserved = [config.image_token_id]
    reserved += [config.video_token_id] if config.model_type in QWEN_VL else []
    logprobs = logits.index_fill(1, torch.tensor(reserved), -1e9).log_softmax(-1)
    return logprobs.gather(1, inputs["input_ids"][0, 1:, None])[:, 0]
