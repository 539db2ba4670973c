"""Writes what a release stores: `python -m tests.stored.make NAME`. A written folder is never changed."""

import contextlib
import shutil
import sys
from pathlib import Path

from ragenv.cli import main as ragenv
from ragenv_train.cli import main as train
from ragenv_train.models.tiny import tiny_tokenizer
from tests.models import small_model
from tests.vision_models import save_vision_model

COMMON = """--env sokoban --model base --dtype float32 --steps 2 model.device=cpu train.groups=2
train.group_size=2 val.groups=2 turn.max_turns=2 options.solution_length=[1,2] filter.ratio=1
actor.lr=1e-2 actor.decay_share=0 critic.decay_share=0 checkpoints.keep_best=false
context.max_tokens=512"""
RUNS = {
    "ppo": "critic.backbone=own kl.reward_coef=0.01 kl.target=0.1",
    "lora": "lora.rank=2 advantage.estimator=grpo val.baselines=false",
    "images": "--model seeing options.observation=image lora.rank=2 val.baselines=false",
}


def main(name):
    (folder := Path(__file__).with_name(name)).mkdir()
    with contextlib.chdir(folder):
        shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
        small_model(**shape, tie_word_embeddings=True).save_pretrained("base")
        tiny_tokenizer().save_pretrained("base")
        save_vision_model("idefics3", Path("seeing"))
        for run, own in RUNS.items():
            assert train([*COMMON.split(), *own.split(), "--out", run]) == 0
            Path(run, "report.html").unlink()
        assert ragenv(["eval", "--model", "ppo", "--episodes", "3", "--out", "evaluation"]) == 0
        Path("evaluation/report.html").unlink()
        sizes = ["--train", "3", "--val", "0", "--test", "0", "--demonstrations"]
        assert ragenv(["data", "calculator", "--out", "data", *sizes]) == 0
        # How each run went on in this release, for later ones to match.
        for run in RUNS:
            shutil.copytree(run, "later")
            assert train(["--config", "later/config.yaml", "--out", "later", "--steps", "3"]) == 0
            shutil.move("later/model/model.safetensors", f"{run}-step-3.safetensors")
            shutil.rmtree("later")


if __name__ == "__main__":
    main(sys.argv[1])
