"""Two random Llamas that need no download: `tiny`, of about 1M parameters, and `micro`, of 0.2M."""

from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from ragenv.config.resolve import MICRO, TINY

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

# These words get a token each. Any other text is spelled in bytes.
_WORDS = """
a action actions an and answer assistant be box boxes cannot cell down every floor form four free
from goal if in into is it last left move none on one onto player pulled push pushes reasoning reply
reward right same sokoban symbols system target that the think this three to turn two up user
walking wall walls with you your # _ || </ ></ √
"""


def tiny_tokenizer() -> PreTrainedTokenizerFast:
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
    tokenizer.add_special_tokens([_END, _START])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=_END, pad_token=_END, chat_template=_CHAT_TEMPLATE
    )


def tiny_config(name: str = TINY) -> LlamaConfig:
    tokenizer = tiny_tokenizer()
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
        **_SHAPES[name],
    )


def tiny_model(seed: int, name: str = TINY) -> LlamaForCausalLM:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return LlamaForCausalLM(tiny_config(name))
