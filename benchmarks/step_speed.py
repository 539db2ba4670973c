"""Time and memory of real training steps.

    python benchmarks/step_speed.py --model HuggingFaceTB/SmolLM2-135M-Instruct
    python benchmarks/step_speed.py context.max_reply_tokens=64

Without --model it builds a random model of Qwen2.5-0.5B's shape, which needs no download. Such a
model never ends a reply, so every turn runs to the token limit: the worst case.
"""

import argparse
import resource
import tempfile
import time
from statistics import median

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from ragenv.config.loader import merge, parse_overrides
from ragenv_train.config.resolve import resolve
from ragenv_train.models import hardware
from ragenv_train.models.tiny import tiny_tokenizer
from ragenv_train.settling import settle
from ragenv_train.trainer import Trainer


def save_random_qwen(folder: str) -> None:
    config = Qwen2Config(
        vocab_size=151_936,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if hardware.has_gpu() else "cpu"):
        Qwen2ForCausalLM(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)


def measure(trainer: Trainer, step: int) -> dict[str, float]:
    start = time.perf_counter()
    episodes = trainer.collect(step)
    sampled = time.perf_counter()
    metrics = trainer.learn(step, episodes).metrics
    if hardware.has_gpu():
        torch.cuda.synchronize()
    seconds = {"sample, s": sampled - start, "learn, s": time.perf_counter() - sampled}
    reply_tokens = sum(len(turn.reply.ids) for episode in episodes for turn in episode.turns)
    return seconds | {
        "sampled tokens/s": reply_tokens / seconds["sample, s"],
        "row tokens": metrics["learner/row_tokens"],
        "packed tokens": metrics["learner/packed_tokens"],
        "logprob gap": metrics["logprob_gap"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_intermixed_args()
    hardware.reuse_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        if args.model is None:
            save_random_qwen(folder)
        given = {"env": "sokoban", "model": {"name": args.model or folder}}
        settings = resolve(None, merge([given, parse_overrides(args.overrides)]), hardware.has_gpu)
        with Trainer(settle(settings)) as trainer:
            steps = [measure(trainer, step) for step in range(1, args.steps + 2)][1:]
    for name in steps[0]:
        print(f"{name:<20}{median(step[name] for step in steps):>12.5g}")
    if hardware.has_gpu():
        print(f"{'peak GPU GiB':<20}{torch.cuda.max_memory_allocated() / 2**30:>12.1f}")
    print(
        f"{'peak host GiB':<20}{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:>12.1f}"
    )


if __name__ == "__main__":
    main()
