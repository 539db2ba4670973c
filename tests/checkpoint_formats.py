"""Small random models. Most have other weight names or shapes in memory than when saved."""

from transformers import AutoConfig, AutoModelForImageTextToText

from ragenv_train.models.tiny import tiny_tokenizer
from tests.models import small_model

HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SIGHT = {"hidden_size": 16, "intermediate_size": 16}


def with_vision(kind, text_model, **vision):
    config = AutoConfig.for_model(
        kind, text_config=text_model.config.to_dict(), vision_config=SIGHT | vision
    )
    return AutoModelForImageTextToText.from_config(config)


FAMILIES = {
    "qwen2": lambda **own: small_model("qwen2", tie_word_embeddings=True, **own),
    "mixtral": lambda **own: small_model("mixtral", num_local_experts=3, **own),
    "qwen3_moe": lambda **own: small_model("qwen3_moe", **EXPERTS, **own),
    "qwen3_5": lambda **own: with_vision(
        "qwen3_5",
        small_model("qwen3_5_text", **HYBRID, **own),
        depth=1,
        num_heads=2,
        out_hidden_size=32,
    ),
    "gemma3": lambda **own: with_vision(
        "gemma3",
        small_model("gemma3_text", **own),
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=28,
        patch_size=14,
    ),
    "gpt_neox": lambda **own: small_model("gpt_neox", **own),
}


def saved(folder, model):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
