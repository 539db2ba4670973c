"""Models with random weights, which need no download.

`tiny` and `micro` are Llamas of about 1M and 0.2M parameters. `tiny-vision` is `micro` with a small
vision tower, in the form of SmolVLM.
"""

from typing import Any, cast

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel, PreTrainedTokenizerFast
from transformers.utils.import_utils import is_torchvision_available

from ragenv.config.resolve import MICRO, TINY, TINY_VISION

# The usual range of the first weights suits far wider models. With these, a grid is learnt sooner.
_SHAPES: dict[str, dict[str, Any]] = {
    TINY: {"hidden_size": 128, "intermediate_size": 448, "initializer_range": 0.06},
    MICRO: {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.08},
}

_START, _END = "<|im_start|>", "<|im_end|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' ~ message.role ~ '\\n' ~ message.content ~ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_IMAGE = "<image>"
_IMAGE_TOKENS = [_IMAGE, "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_IMAGE_SIDE, _PATCH_SIDE = 96, 16  # An image is scaled to this square, which has 36 patches.
# A patch has 768 values that are much alike, so one step of Adam moves their weighted sum a long way.
# Dividing the pixels by this lets the tower learn at the language model's learning rate.
_PIXEL_SCALE = 16.0
_TEMPLATE_WITH_IMAGES = (
    "{% for message in messages %}{{ '<|im_start|>' ~ message.role ~ '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# These words get a token each. Any other text is spelled in bytes.
_WORDS = """
a action actions an and answer assistant be box boxes cannot cell down every floor form four free
from goal if in into is it last left move none on one onto player pulled push pushes reasoning reply
reward right same sokoban symbols system target that the think this three to turn two up user
walking wall walls with you your # _ || </ ></ √
"""


def tiny_tokenizer(name: str = TINY) -> PreTrainedTokenizerFast:
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = [
        bytewise.pre_tokenize_str(space + spelling)[0][0]
        for word in _WORDS.split()
        for spelling in (word, word.capitalize())
        for space in ("", " ")
    ]
    letters = [f"Ġ{letter}" for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ"]  # Ġ stands for a space.
    tokens = dict.fromkeys([_END, _START, *sorted(bytewise.alphabet()), *letters, *words])
    vocabulary = {token: id for id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], ignore_merges=True))
    tokenizer.pre_tokenizer = bytewise
    tokenizer.decoder = decoders.ByteLevel()
    sees = name == TINY_VISION
    tokenizer.add_special_tokens([_END, _START, *(_IMAGE_TOKENS if sees else ())])
    template = _TEMPLATE_WITH_IMAGES if sees else _CHAT_TEMPLATE
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=_END, pad_token=_END, chat_template=template
    )


def tiny_config(name: str = TINY) -> Any:
    tokenizer = tiny_tokenizer(name)
    if name != TINY_VISION:
        return _llama_config(tokenizer, _SHAPES[name])
    return transformers.AutoConfig.for_model(
        "idefics3",
        architectures=["Idefics3ForConditionalGeneration"],
        text_config=_llama_config(tokenizer, _SHAPES[MICRO]).to_dict(),
        vision_config={
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "image_size": _IMAGE_SIDE,
            "patch_size": _PATCH_SIDE,
            "is_pretrained": False,
        },
        image_token_id=tokenizer.convert_tokens_to_ids(_IMAGE),
        pad_token_id=None,
        scale_factor=1,
    )


def tiny_image_processor(options: dict[str, Any]) -> Any:
    own: dict[str, Any] = {
        "do_image_splitting": False,
        "do_resize": False,
        "image_mean": 0.5,
        "image_std": _PIXEL_SCALE,
        "max_image_size": {"longest_edge": _IMAGE_SIDE},
    }
    # AutoProcessor and vLLM choose in the same way. The two round a resized image differently.
    if is_torchvision_available():
        return transformers.Idefics3ImageProcessor(**own | options)
    return transformers.Idefics3ImageProcessorPil(**own | options)


def _llama_config(tokenizer: PreTrainedTokenizerFast, shape: dict[str, Any]) -> LlamaConfig:
    return LlamaConfig(
        architectures=[LlamaForCausalLM.__name__],
        vocab_size=len(tokenizer),
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=8192,
        # A low base makes more of a head's dimensions tell nearby positions apart.
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        **shape,
    )


def tiny_model(seed: int, name: str = TINY) -> PreTrainedModel:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if name != TINY_VISION:
            return LlamaForCausalLM(tiny_config(name))
        model: Any = transformers.Idefics3ForConditionalGeneration(tiny_config(name))
        # The small pixels need large weights, and the features should be about as large as embeddings.
        torch.nn.init.normal_(model.model.vision_model.embeddings.patch_embedding.weight, std=0.6)
        torch.nn.init.normal_(model.model.connector.modality_projection.proj.weight, std=0.02)
        return cast(PreTrainedModel, model)
