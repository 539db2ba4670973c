"""Compares the paged sampler with the plain model, before the sampler is used."""

import numpy as np
import torch
from numpy.typing import NDArray

from ragenv.chat.message import Ids, PlacedImages
from ragenv.rollout import Sampling
from ragenv_train.models.fallback import require_close
from ragenv_train.models.layout import Branch
from ragenv_train.models.policy import Policy
from ragenv_train.models.probe import probe_prompt
from ragenv_train.samplers.cursor import Cursor
from ragenv_train.samplers.paged.runner import Runner

_PROMPT_TOKENS = (150, 45)  # They share 40, and the first spans two tiles of the attention kernel.
_STEPS = 4
# Of a mean, in nats or in probability. Rounding to bf16 alone costs SmolLM2-135M 0.05 nats here.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.2}


@torch.inference_mode()
def check_runner(runner: Runner, policy: Policy, tokens_per_pass: int) -> float:
    """Return the mean gap between their log-probs, or raise an error if it is too large.

    A vision-language model is checked a second time, on prompts that start with an image.
    """
    runner.try_out_graphs()
    gap = _check(runner, policy, tokens_per_pass, (), ())
    if vision := policy.backbone.vision:
        start, _, images = probe_prompt(vision.processor)
        gap = max(gap, _check(runner, policy, tokens_per_pass, start, images))
    return gap


def _check(
    runner: Runner, policy: Policy, tokens_per_pass: int, start: Ids, images: PlacedImages
) -> float:
    """Every prompt begins with `start`, which holds the `images`.

    A pass runs directly the first time, and as a graph from then on. So there are two rounds.
    """
    rng = np.random.default_rng(0)
    errors = []
    for cache_tokens in (256, 512):
        runner.reset(cache_tokens + 2 * len(start), tokens_per_pass)
        texts = [rng.integers(40, 64, length).tolist() for length in _PROMPT_TOKENS]
        texts[1][:40] = texts[0][:40]
        prompts = [np.array([*start, *text]) for text in texts]
        cursors = [Cursor(prompt.tolist(), images).fork(_STEPS) for prompt in prompts]
        runner.prepare(cursors, _STEPS)
        for sampling, steps in ((Sampling(0.7), _STEPS), (Sampling(0.0), 1)):
            uniforms = rng.random((len(prompts), steps))
            tokens, logprobs = runner.draw(cursors, sampling, uniforms.tolist())
            for reply in zip(prompts, tokens, logprobs, uniforms, strict=True):
                errors.append(_errors(policy, sampling, images, *reply))
    gap, misplacement = np.abs(np.concatenate(errors, axis=1)).mean(1).tolist()
    require_close("log-probs", gap, _TOLERANCE[policy.backbone.dtype])
    require_close("draws", misplacement, _TOLERANCE[policy.backbone.dtype])
    return float(gap)


def _errors(
    policy: Policy,
    sampling: Sampling,
    images: PlacedImages,
    prompt: NDArray[np.int64],
    tokens: NDArray[np.int64],
    logprobs: NDArray[np.float64],
    uniforms: NDArray[np.float64],
) -> NDArray[np.float64]:
    """[2, tokens]: how far each log-prob is from the plain model's, and each token from its draw."""
    ids = np.concatenate([prompt, tokens[:-1]])
    hidden = policy.backbone([Branch(ids, np.arange(len(ids)), 0, images)])[-len(tokens) :]
    expected = policy.distribution(hidden, sampling).logprobs.cpu().double().numpy()
    drawn = (np.arange(len(tokens)), tokens)
    if sampling.temperature:
        # Each uniform number must lie in its token's part of the cumulative distribution.
        upper = np.exp(expected).cumsum(-1)[drawn]
        misplacement = uniforms - uniforms.clip(upper - np.exp(expected[drawn]), upper)
    else:
        misplacement = expected.max(-1) - expected[drawn]
    return np.stack([logprobs - expected[drawn], misplacement])
