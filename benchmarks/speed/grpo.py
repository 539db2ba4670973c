"""One GRPO step: 4 prompts of about 175 tokens, 120 of them common; 8 replies each, of 16 tokens."""

import argparse
import itertools
import json
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import torch

from benchmarks.speed.models import run_settings
from benchmarks.speed.work import Done
from ragenv.errors import require
from ragenv_train.loop import learn, play
from ragenv_train.models.loading import load_model, load_tokenizer
from ragenv_train.trainer import open_trainer

PROMPTS, SAMPLES, REPLY_TOKENS = 4, 8, 16

_WORDS = "up down left right wall floor box target player push move goal turn reward".split()  # noqa: SIM905
_REMARK = "prompts of {:.0f} tokens, replies of {:.1f}"


def score(solution_str: str, **_: object) -> float:
    """Arbitrary, so that every group has a spread to learn from."""
    return zlib.crc32(solution_str.encode()) % 100 / 100


def ragenv(args: argparse.Namespace) -> Iterator[Done]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chats.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in _chats()))
        options = {"dataset": str(path), "tools": [], "reward_function": f"{__name__}:score"}
        changes = {
            "env": "ragenv/Calculator-v0",
            "options": options,
            "train": {"groups": PROMPTS, "group_size": SAMPLES},
            "val": {"groups": 1},
            "context": {"think": False, "max_reply_tokens": REPLY_TOKENS},
            "advantage": {"estimator": "grpo"},
            "filter": {"ratio": 1},
            "loss": {"entropy": 0},
        }
        with open_trainer(run_settings(args, changes)) as trainer:
            for step in itertools.count(1):
                episodes = play(trainer, step)
                learn(trainer, step, episodes)
                turns = [episode.turns[0] for episode in episodes]
                prompt, reply = (
                    fmean(len(getattr(turn, part).ids) for turn in turns)
                    for part in ("prompt", "reply")
                )
                yield Done(remark=_REMARK.format(prompt, reply))


def trl(args: argparse.Namespace) -> Iterator[Done]:
    """With no reference model, no activation checkpointing and no saving."""
    peer, datasets = require("trl", "bench"), require("datasets", "bench")
    own, chats = run_settings(args).model, _chats()
    tokenizer = load_tokenizer(own.name)
    ends: list[float] = []
    lengths: list[float] = []

    def rewards(completions: Any, completion_ids: Any, **_: object) -> list[float]:
        lengths.append(fmean(map(len, completion_ids)))
        return [score(completion[0]["content"]) for completion in completions]

    class EachStep(require("transformers", "train").TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: object, **__: object) -> None:
            if own.device == "cuda":
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        config = peer.GRPOConfig(
            folder,
            per_device_train_batch_size=args.trl_rows,
            gradient_accumulation_steps=PROMPTS * SAMPLES // args.trl_rows,
            num_generations=SAMPLES,
            max_completion_length=REPLY_TOKENS,
            max_steps=args.repeats + 1,
            beta=0.0,
            use_transformers_continuous_batching=args.trl_continuous,
            bf16=own.dtype == "bfloat16",
            use_cpu=own.device == "cpu",
            activation_checkpointing=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = peer.GRPOTrainer(
            load_model(own.name),
            rewards,
            config,
            datasets.Dataset.from_list(chats),
            processing_class=tokenizer,
            callbacks=[EachStep()],
        )
        trainer.train()
    prompt = tokenizer.apply_chat_template(chats[0]["prompt"], add_generation_prompt=True)
    yield Done()
    for start, end in itertools.pairwise(ends):
        yield Done(1, _REMARK.format(len(prompt["input_ids"]), lengths[-1]), end - start)


def _chats() -> list[dict[str, Any]]:
    def words(seed: int, count: int) -> str:
        return " ".join(Random(seed).choices(_WORDS, k=count))

    system = {"role": "system", "content": words(0, 112)}
    stories = (f"{words(seed, 42)}. Tell a long story about that." for seed in range(1, 200))
    return [{"prompt": [system, {"role": "user", "content": story}]} for story in stories]
