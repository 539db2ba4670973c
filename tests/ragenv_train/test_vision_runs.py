"""Whole runs on images."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from ragenv.config.loader import parse_overrides
from ragenv.rollout import read_episodes
from ragenv_train.config.resolve import resolve
from tests.pictures import png
from tests.runs import metrics, train
from tests.vision_models import save_vision_model

IMAGES = ["--env=sokoban", "options.observation=image", "turn.max_turns=3"]
FREE_REPLIES = [
    "--recipe=starpo_s",
    "context.max_reply_tokens=4",
    "actor.lr=1e-3",
    "context.max_tokens=2000",
]


@pytest.mark.parametrize(
    ("given", "has_gpu", "model"),
    [
        ("env=sokoban", False, "tiny-vision"),
        ("env=frozen_lake", False, "tiny-vision"),
        ("env=sokoban profile=laptop", False, "HuggingFaceTB/SmolVLM-256M-Instruct"),
        ("env=sokoban", True, "Qwen/Qwen3-VL-2B-Instruct"),
        ("env=sokoban recipe=grid_ppo", True, "tiny-vision"),
        ("env=sokoban model.name=micro", False, "micro"),
    ],
)
def test_a_task_with_images_gets_a_model_that_sees(given, has_gpu, model):
    given = parse_overrides([*given.split(), "options.observation=image"])
    assert resolve(None, given, lambda: has_gpu).model.name == model


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_text_model_is_refused_with_the_fix(tmp_path, capsys, flags):
    assert train(tmp_path / "run", *IMAGES, *flags, model="micro") == 2
    assert "sokoban shows images. The model micro reads only text" in capsys.readouterr().err


def test_tasks_whose_images_do_not_fit_are_named_with_the_fix(tmp_path, caplog):
    for n in range(20):
        (tmp_path / f"{n}.png").write_bytes(png(n))
    rows = [
        {"question": "What?", "images": [f"{n}.png"] * (1 + n % 2 * 9), "answer": n}
        for n in range(20)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    given = [
        "--env=qa",
        f"--dataset={tmp_path}/rows.json",
        "context.max_tokens=300",
        "context.max_reply_tokens=2",
        "train.groups=8",
    ]
    assert train(tmp_path / "run", *given, model="tiny-vision", steps=1) == 0
    assert "does not fit in context.max_tokens=300. Raise it, or give images fewer" in caplog.text


def test_a_run_resumes_exactly_and_its_export_plays_in_plain_transformers(tmp_path, capsys):
    recipe = [*IMAGES, "actor.decay_share=0", "critic.decay_share=0", "val.every=1"]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    for out, steps in ((whole, 2), (resumed, 1), (resumed, 2)):
        assert train(out, *recipe, model="tiny-vision", steps=steps) == 0
    weights, others = (load_file(out / "model/model.safetensors") for out in (whole, resumed))
    assert all(torch.equal(weights[name], others[name]) for name in weights)
    assert max(line["logprob_gap"] for line in metrics(whole)) < 1e-5

    assert train(resumed, *recipe, "model.train_vision=false", model="tiny-vision", steps=3) == 2
    assert "cannot go on with these changes" in capsys.readouterr().err

    turn = read_episodes(whole / "episodes/val-000002.jsonl")[0].turns[0]
    processor = AutoProcessor.from_pretrained(whole / "model")
    [(image, start, stop)] = turn.prompt.images
    text = (
        processor.decode(turn.prompt.ids[:start])
        + "<image>"
        + processor.decode(turn.prompt.ids[stop:])
    )
    inputs = processor(text=text, images=[image.to_pillow()], return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == list(turn.prompt.ids)
    logits = AutoModelForImageTextToText.from_pretrained(whole / "model")(**inputs).logits[0, -1]
    allowed = list(turn.reply.allowed[0])
    expected = (logits[allowed] / 0.5).log_softmax(-1)[allowed.index(turn.reply.ids[0])]
    assert turn.reply.logprobs[0] == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("qwen2_5_vl", "kl.loss_coef=0.1"),
        pytest.param(
            "qwen3_vl",
            "lora.rank=2 warm_start.source=oracle warm_start.episodes=4 context.max_reply_tokens=30",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "smolvlm",
            "model.dtype=bfloat16 model.train_vision=true sampler.staleness=1",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_pretrained_family_trains_on_whole_conversations(tmp_path, kind, more):
    name = save_vision_model(kind, tmp_path / "model")
    assert train(tmp_path / "run", *IMAGES, *FREE_REPLIES, *more.split(), model=name) == 0
    lines = metrics(tmp_path / "run")
    assert lines[1]["logprob_gap"] < (0.05 if "bfloat16" in more else 1e-5)
    assert lines[1]["policy/grad_norm"] > 0
    episode = read_episodes(tmp_path / "run/episodes/val-000002.jsonl")[0]
    assert [(turn.prompt.continues, len(turn.prompt.images)) for turn in episode.turns] == [
        (False, 1),
        (True, 1),
        (True, 1),
    ]
