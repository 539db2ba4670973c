"""16 replies of 32 tokens to one prompt of 315 tokens."""

import argparse
import asyncio
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.speed.models import PLAIN_SAMPLING, run_settings
from benchmarks.speed.work import Done
from ragenv.rollout import Request, Sampling
from ragenv_train.learner.networks import load_policy
from ragenv_train.models.loading import load_model
from ragenv_train.samplers.replica import make_engine

REPLIES, REPLY_TOKENS = 16, 32
# Random ids leave the model unsure, so the replies part at once and share nothing but the prompt.
PROMPT = torch.randint(100, 600, (315,), generator=torch.Generator().manual_seed(0))


def ragenv(args: argparse.Namespace) -> Iterator[Done]:
    settings = run_settings(args)
    engine = make_engine(settings, lambda: load_policy(settings.model, settings.seed))

    async def sample(first_seed: int) -> int:
        # A new first token leaves nothing to reuse from the last repeat.
        prompt = (100 + first_seed // REPLIES, *PROMPT[1:].tolist())
        asked = (
            Request(prompt, REPLY_TOKENS, Sampling(), first_seed + n, frozenset())
            for n in range(REPLIES)
        )
        return sum(len(reply.ids) for reply in await asyncio.gather(*map(engine.sample, asked)))

    for first_seed in itertools.count(0, REPLIES):
        yield Done(remark=f"{asyncio.run(sample(first_seed))} tokens")


def generate(args: argparse.Namespace) -> Iterator[Done]:
    own = run_settings(args).model
    model: Any = load_model(own.name)
    model = model.to(own.device, getattr(torch, own.dtype))
    model.generation_config.eos_token_id = None
    prompt = PROMPT[None].to(own.device)
    while True:
        rows = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            **PLAIN_SAMPLING,
            max_new_tokens=REPLY_TOKENS,
            num_return_sequences=REPLIES,
        )
        yield Done(remark=f"{rows[:, len(PROMPT) :].numel()} tokens")
