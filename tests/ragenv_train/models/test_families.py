"""Small random models of each family, against eager transformers."""

import copy

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ragenv import UsageError
from ragenv.rollout import Sampling
from ragenv_train.models.layout import Branch, lay_out
from ragenv_train.models.policy import Policy
from ragenv_train.samplers.row_cache import own_cache_works
from tests.models import SHAPE, make_batch, make_learner, random_rows, small_model
from tests.runs import call_train

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {**WINDOW, "query_pre_attn_scalar": 8}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "qwen3_next": {**EXPERTS, **DELTA_NET, "shared_expert_intermediate_size": 16},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5": DELTA_NET,
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA,
    "gemma3": GEMMA,
    "gemma4_text": {**WINDOW, "vocab_size_per_layer_input": SHAPE["vocab_size"], "hidden_size_per_layer_input": 8, "global_head_dim": 8},
    "phi3": {"sliding_window": 16},
    "mistral": {"sliding_window": 16},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {**WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    "granitemoehybrid": {**MAMBA, "layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 32},
    "smollm3": {},
    "olmo2": {},
    "gpt2": {},
}  # fmt: skip
VISION = {
    "gemma3": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14},
    "qwen3_5": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
}  # fmt: skip
RECURRENT = {"qwen3_next", "qwen3_5_text", "qwen3_5", "lfm2", "granitemoehybrid"}


def family_model(family):
    config = {**FAMILIES[family], "max_position_embeddings": 4096}
    if family not in VISION:
        return small_model(family, **config)
    torch.manual_seed(0)
    whole = AutoConfig.for_model(family, text_config=SHAPE | config, vision_config=VISION[family])
    return AutoModelForImageTextToText.from_config(whole).eval()


def load_eager(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@torch.no_grad()
def largest_gap(model, episodes):
    """Between the log-probs that the sampler reported and those of `model`, in the last turns."""
    gaps = []
    for episode in episodes:
        prompt = [id for turn in episode.turns[:-1] for id in (*turn.prompt.ids, *turn.reply.ids)]
        prompt += episode.turns[-1].prompt.ids
        reply = episode.turns[-1].reply
        logits = model(torch.tensor([[*prompt, *reply.ids]]), use_cache=False).logits[0]
        logprobs = logits[len(prompt) - 1 : -1].log_softmax(-1)[range(len(reply.ids)), reply.ids]
        gaps.append(np.abs(logprobs.numpy() - reply.logprobs).max())
    return max(gaps)


@pytest.mark.parametrize("rank", [0, pytest.param(2, marks=pytest.mark.slow)], ids=["full", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_matches_eager_transformers(tmp_path, tokenizer, family, rank):
    family_model(family).save_pretrained(tmp_path / "start")
    tokenizer.save_pretrained(tmp_path / "start")
    settings = {
        "profile": "gpu",
        "train": {"groups": 1, "group_size": 2},
        "val": {"groups": 1, "every": None, "before_training": False, "temperature": 1.0},
        "filter.ratio": 1,
        "turn.max_turns": 2,
        "context.max_reply_tokens": 4,
        "actor.lr": 0.01,
        "lora.rank": rank,
    }
    steps = []
    result = call_train(
        tmp_path / "run", settings, model=str(tmp_path / "start"), steps=1, on_step=steps.append
    )
    [step] = steps
    assert step.metrics["logprob_gap"] < 1e-4
    assert largest_gap(load_eager(tmp_path / "start"), step.episodes) < 1e-4
    assert largest_gap(load_eager(result.model), step.episodes) > 1e-3  # It has been trained.


@pytest.mark.parametrize("family", FAMILIES)
def test_no_family_is_sampled_without_a_cache(family):
    backbone = Policy(family_model(family), torch.float32).backbone
    assert backbone.packed == (family not in RECURRENT)
    assert backbone.packed or own_cache_works(backbone)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
        ("qwen2", {**WINDOW, "use_sliding_window": True}),
        ("qwen3", {**WINDOW, "use_sliding_window": True}),
    ],
)
@torch.no_grad()
def test_our_own_layers_give_the_hidden_states_of_transformers(family, config):
    model = small_model(family, **config)
    for weight in model.parameters():  # Biases start at 0 and norms at 1, which would hide them.
        weight += 0.1 * torch.randn_like(weight)
    ids = np.random.default_rng(0).integers(2, 300, 40)
    expected = model.base_model(torch.from_numpy(ids)[None]).last_hidden_state[0]
    backbone = Policy(model, torch.float32).backbone
    backbone.model.forward = None  # It must not be called.
    branches = [Branch(ids, np.arange(40), 0)]
    found = backbone(branches, lay_out(branches, backbone.device))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_llama_with_another_activation_is_packed_through_transformers_layers():
    assert Policy(small_model(hidden_act="gelu"), torch.float32).backbone.packed


@pytest.mark.parametrize("config", [{}, {**WINDOW, "use_sliding_window": True}], ids=str)
@pytest.mark.parametrize("length", [12, 300])  # In blocks, and in segments.
def test_the_wanted_rows_and_their_gradient_are_those_of_a_whole_pass(config, length):
    backbone = Policy(small_model("qwen2", **config), torch.float32).backbone
    rng = np.random.default_rng(0)
    trunk = Branch(rng.integers(2, 300, length), np.arange(length), 0)
    branches = [trunk]
    for first in range(length, 4 * length, length):
        ids = np.concatenate([trunk.ids[:5], rng.integers(2, 300, length)])
        branches.append(Branch(ids, np.r_[:5, first : first + length], 5))
    wanted = np.array([3, length - 1, 3 * length, 4 * length - 1])  # One branch has none.
    whole, pruned = backbone(branches), backbone(branches, wanted=wanted)
    assert not pruned[4].any()
    torch.testing.assert_close(pruned[wanted], whole[wanted])
    weights = list(backbone.parameters())
    gradients = [torch.autograd.grad(each[wanted, 0].sum(), weights) for each in (pruned, whole)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "llama", "qwen3"])
def test_own_attention_norms_and_mlps_have_the_gradients_of_eager_transformers(family):
    eager = family_model(family)
    for name, weight in eager.named_parameters():
        if "norm" in name:
            weight.data += 0.2 * torch.randn_like(weight)
    eager.set_attn_implementation("eager")
    policy = Policy(copy.deepcopy(eager), torch.float32)
    ids = np.random.default_rng(0).integers(2, 300, 80)
    policy.backbone([Branch(ids, np.arange(80), 0)])[:, 0].sum().backward()
    eager.base_model(torch.from_numpy(ids)[None]).last_hidden_state[0, :, 0].sum().backward()
    for name, weight in eager.base_model.named_parameters():
        found = policy.backbone.model.get_parameter(name).grad
        torch.testing.assert_close(found, weight.grad, atol=1e-3, rtol=1e-3)


def test_the_probe_notices_a_layer_that_our_own_code_would_miss():
    model = small_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1)
    assert not Policy(model, torch.float32).backbone.packed


def test_a_model_whose_attention_takes_an_unknown_tensor_is_not_packed():
    model = small_model("mistral")

    def add_bias(_, args, kwargs):
        return args, {**kwargs, "unheard_of": torch.zeros(1)}

    model.model.layers[0].self_attn.register_forward_pre_hook(add_bias, with_kwargs=True)
    assert not Policy(model, torch.float32).backbone.packed


class GroupedProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._grouped_mm.default:
            self.dtypes |= {args[0].dtype, args[1].dtype}
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_multiply_in_the_compute_type(family, dtype):
    model = family_model(family)
    model.set_experts_implementation("grouped_mm")
    policy = Policy(model, dtype)
    with GroupedProducts() as products:
        policy.backbone([Branch(np.arange(40), np.arange(40), 0)]).sum().backward()
    assert products.dtypes == {dtype}
    assert model.model.layers[0].mlp.experts.down_proj.grad.dtype == torch.float32
    sampling = policy.sampling_copy()
    assert sampling.model.model.layers[0].mlp.experts.down_proj.dtype == dtype
    batch, learner = make_batch(random_rows(0)), make_learner(policy, "advantage.estimator=grpo")
    gaps = learner.logprobs(batch, Sampling()) - learner.logprobs(batch, Sampling(), sampling)
    assert np.abs(gaps).mean() < 0.02


def test_an_adapter_on_experts_is_refused():
    policy = Policy(family_model("qwen3_moe"), torch.float32)
    with pytest.raises(UsageError, match="experts of a mixture"):
        make_learner(policy, "lora.rank=2", "lora.target_modules=[q_proj,down_proj]")
