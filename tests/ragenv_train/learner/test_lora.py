import json
import subprocess
import sys

import peft
import pytest
import torch
from transformers import AutoModelForTokenClassification

from ragenv import RunError
from ragenv.rollout import ContextManager, Sampling, read_episodes
from ragenv_train.models.loading import load_model
from ragenv_train.models.weights import plain_weights
from ragenv_train.run_folder import export
from tests.models import (
    make_batch,
    make_learner,
    plain_logprobs,
    random_rows,
    small_model,
    small_policy,
    update_on,
)
from tests.runs import train

LORA = ("lora={rank: 4, alpha: 12}", "actor.lr=0.01", "critic.lr=0.01", "kl.loss_coef=0.1")


def test_merging_leaves_a_bf16_base_as_it_is():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32)).bfloat16()
    before = model[0].weight.clone()
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False), model
    )
    payloads = [dict(plain_weights(model))["0.weight"] for _ in range(50)]
    assert torch.equal(model[0].base_layer.weight, before) and not torch.equal(payloads[0], before)
    assert all(torch.equal(payload, payloads[0]) for payload in payloads)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_base_weights_never_change_and_are_the_reference(device, kind):
    learner, rows = make_learner(small_policy(device, kind=kind), *LORA), random_rows(0)
    networks, batch, base = learner.networks, make_batch(rows), small_model(kind, device)
    for step in (1, 2, 3):
        update_on(learner, rows, step)
    payloads = [dict(plain_weights(networks.policy.model)) for _ in range(50)]
    torch.testing.assert_close(payloads[-1], payloads[0], atol=0, rtol=0)
    for module in (networks.policy.backbone.model, networks.critic.backbone.model):
        weights = {name.replace(".base_layer", ""): w for name, w in module.state_dict().items()}
        assert all(
            torch.equal(weights[name], w) for name, w in base.base_model.state_dict().items()
        )
        assert any(w.any() for name, w in weights.items() if "lora_B" in name)
    with networks.as_reference() as reference:
        found = learner.logprobs(batch, Sampling(), reference)
    assert networks.reference is None and found == pytest.approx(
        plain_logprobs(base, rows), abs=1e-4
    )
    base.load_state_dict(payloads[0])
    trained = learner.logprobs(batch, Sampling())
    assert (
        trained == pytest.approx(plain_logprobs(base, rows), abs=2e-4)
        and abs(trained - found).max() > 0.1
    )


@pytest.mark.slow
def test_the_export_gives_the_trained_log_probs_in_a_fresh_process(tmp_path, tokenizer):
    load_model("tiny").save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)
    out = tmp_path / "run"
    assert train(out, "--profile", "tiny", *LORA, model=str(base)) == 0
    row = ContextManager(tokenizer).rows(read_episodes(out / "episodes/val-000002.jsonl"))[0]
    code = """
import sys, json, torch, transformers, peft
out, base, ids, allowed = sys.argv[1], sys.argv[2], *map(json.loads, sys.argv[3:])
load = transformers.AutoModelForCausalLM.from_pretrained
for model in load(out), peft.PeftModel.from_pretrained(load(base), out + "/adapter"), load(base):
    logits = model(input_ids=torch.tensor([ids])).logits[0, -2, allowed]
    print((logits / 0.5).log_softmax(-1)[allowed.index(ids[-1])].item())
"""
    given = [
        out / "model",
        base,
        json.dumps(row.ids.tolist()),
        json.dumps(row.allowed[len(row.ids) - 1]),
    ]
    merged, adapted, plain = map(
        float, subprocess.check_output([sys.executable, "-c", code, *given]).split()
    )
    assert [merged, adapted] == pytest.approx([row.logprobs[-1]] * 2, abs=1e-4) and abs(
        plain - merged
    ) > 1e-3
    assert json.loads((out / "model/adapter/adapter_config.json").read_text())["lora_alpha"] == 12


def test_an_export_that_is_not_the_trained_model_is_refused(tmp_path, monkeypatch):
    learner = make_learner(small_policy(), *LORA)
    update_on(learner, random_rows(0))
    monkeypatch.setattr(export, "plain_weights", lambda _: iter(small_model().state_dict().items()))
    with pytest.raises(RunError, match="differs from the trained one"):
        export.write_policy(learner.networks, learner.ranks, tmp_path)


def test_a_critic_starts_from_its_own_weights_and_head(tmp_path):
    config = small_model().config
    config.num_labels = 1
    critic = AutoModelForTokenClassification.from_config(config).eval()
    critic.save_pretrained(tmp_path / "critic")
    learner = make_learner(small_policy(), f"critic={{model: {tmp_path}, subfolder: critic}}")
    [row] = random_rows(0, count=1)
    [micro] = learner.passes.plan(batch := make_batch([row]), torch.arange(len(batch)).numpy())
    expected = critic(torch.tensor(row.ids)[None]).logits[0, :-1, 0][row.loss_mask[1:]]
    torch.testing.assert_close(
        learner.passes.run_critic(batch, micro, None), expected, atol=1e-4, rtol=1e-4
    )
