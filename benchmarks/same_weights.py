"""Checks that this tree trains to the same weights as an earlier commit, bit for bit.

    python -m benchmarks.same_weights COMMIT [RECIPE ...]

It is the evidence for a change that is meant to leave learning as it is. Each recipe trains the tiny
model with both trees, and this one gets the settings that the earlier one resolved. The exit
status is 1 if any exported model differs.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file

from benchmarks.trees import ROOT, check_out

_COMMON = (
    "--env sokoban --model tiny --steps 4 --dtype float32 model.device=cpu train.groups=4 "
    "train.group_size=4 filter.ratio=0.75 val.groups=4 val.baselines=false"
)
RECIPES = {
    "ppo": "critic.backbone=own update.mini_batch_episodes=4 update.epochs=2 kl.reward_coef=0.1 "
    "kl.target=0.01 kl.horizon=10",
    "ppo_one_pass": "critic.backbone=shared update.mini_batch_episodes=null update.critic_warmup=1",
    "grpo_lora_kl": "advantage.estimator=grpo lora.rank=4 kl.loss_coef=0.1",
    "free_text_bf16": "--env starpo --profile gpu kl.reward_coef=0 loss.clip_high=0.28 "
    "model.dtype=bfloat16 context.max_reply_tokens=8 actor.lr=1e-3 "
    "turn.max_turns=2 context.train_on=all loss.importance_cap=2 update.micro_batch_tokens=900",
    "warm_start": "warm_start.source=oracle warm_start.episodes=32 kl.loss_coef=0.1",
    "two_workers": "--workers 2 critic.backbone=own update.mini_batch_episodes=6",
}


def train(tree: Path, out: Path, arguments: str) -> Path:
    """Train with the code in `tree`, and return the file of the exported weights."""
    command = [sys.executable, "-m", "ragenv_train", "--out", str(out), *arguments.split()]
    variables = os.environ | {"PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=tree, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"Training failed in {tree}:\n{done.stderr}")
    return out / "model" / "model.safetensors"


def largest_difference(first: Path, second: Path) -> float:
    one, other = load_file(first), load_file(second)
    return max(float((one[name] - other[name]).abs().max()) for name in one | other)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    args = parser.parse_args()
    all_same = True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        earlier = check_out(args.commit, folder / "earlier")
        untrained = train(ROOT, folder / "untrained", f"{_COMMON} steps=0")
        for name in args.recipes:
            old = train(earlier, folder / f"{name}-old", f"{_COMMON} {RECIPES[name]}")
            new = train(ROOT, folder / f"{name}-new", f"--config {old.parents[1]}/config.yaml")
            same = old.read_bytes() == new.read_bytes()
            verdict = "identical" if same else f"DIFFERENT, by {largest_difference(old, new):.2g}"
            moved = largest_difference(untrained, new)
            print(f"{name}: {verdict} (training moved a weight by {moved:.2g})", flush=True)
            all_same &= same
    return 0 if all_same else 1


if __name__ == "__main__":
    raise SystemExit(main())
