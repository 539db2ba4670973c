"""Proves, after each update, that every sampler really has the learner's weights."""

import asyncio
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ragenv.errors import RunError
from ragenv.rollout import Request, Sampler
from ragenv_train.config.models import ModelSettings
from ragenv_train.models.probe import PROBE_IDS, PROBE_LENGTHS, PROBE_SAMPLING

_MOVED = 1e-4


class SyncCheck:
    """Compares each sampler's log-probs on the probe prompts with the learner's.

    In bf16, the tolerance is more than one update changes. So a sampler also fails if it repeats
    its last output bit for bit while the learner has moved.
    """

    def __init__(self, settings: ModelSettings) -> None:
        in_fp32 = 0.02 if settings.device == "cuda" else 2e-3  # GPU kernels may round to TF32.
        self._tolerance = 0.3 if settings.dtype == "bfloat16" else in_fp32
        self._previous: dict[int, tuple[object, NDArray[np.float32]]] = {}

    async def __call__(self, samplers: Sequence[Sampler], learners: NDArray[np.float32]) -> None:
        if not np.isfinite(learners).any():
            raise FloatingPointError("The model's output is not finite. Try a lower actor.lr.")
        for number, sampler in enumerate(samplers):
            asked = (
                Request(PROBE_IDS[:n], 1, PROBE_SAMPLING, n, frozenset()) for n in PROBE_LENGTHS
            )
            replies = await asyncio.gather(*map(sampler.sample, asked))
            found = [(reply.ids[0], reply.logprobs[0]) for reply in replies]
            expected = learners[range(len(found)), [id for id, _ in found]]
            gap = np.abs(expected - [logprob for _, logprob in found]).mean()
            found_before, expected_before = self._previous.get(number, (None, expected))
            stuck = found == found_before and np.abs(expected - expected_before).max() > _MOVED
            if stuck or not gap < self._tolerance:
                sign = "its output did not change" if stuck else f"it is {gap:.2g} nats away"
                raise RunError(
                    f"Sampler {number} does not have the learner's weights: {sign}. A vLLM server "
                    "needs --logprobs-mode processed_logprobs, the run's dtype, and to be able to "
                    "read sampler.weights_folder."
                )
            self._previous[number] = (found, expected)
