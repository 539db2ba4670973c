"""Proves, after each update, that every sampler really has the learner's weights."""

import asyncio
import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ragenv.errors import RunError
from ragenv.rollout import Request, Sampler
from ragenv_train.config.models import ModelSettings
from ragenv_train.models.image_processor import load_image_processor
from ragenv_train.models.probe import PROBE_SAMPLING, probe_prompt

# A change of the learner's log-probs, in nats, that must show in a sampler of that precision.
_VISIBLE_CHANGE = {"float32": 1e-4, "bfloat16": 0.05}


class SyncCheck:
    """Compares each sampler's log-probs on the probe prompts with the learner's.

    A vision-language model's prompts hold an image, so its tower and its pixels are compared too.

    In bf16, the tolerance is more than one update changes. So a sampler also fails if it repeats
    its output bit for bit while the learner moves away. A very small update can vanish when the
    weights are rounded to bf16, so the learner's moves add up until they are too large for that.
    """

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        in_fp32 = 0.02 if settings.device == "cuda" else 2e-3  # GPU kernels may round to TF32.
        self._tolerance = 0.3 if settings.dtype == "bfloat16" else in_fp32
        self._visible_change = _VISIBLE_CHANGE[settings.dtype]
        self._last_change: dict[int, tuple[object, NDArray[np.float32]]] = {}
        """For each sampler, its output, and the learner's when the sampler first gave that one."""

    async def __call__(self, samplers: Sequence[Sampler], learners: NDArray[np.float32]) -> None:
        """`learners` are computed in fp32. In bf16, rounding alone would seem to be a move."""
        if not np.isfinite(learners).any():
            raise FloatingPointError("The model's output is not finite. Try a lower actor.lr.")
        for number, sampler in enumerate(samplers):
            replies = await asyncio.gather(*map(sampler.sample, self._requests))
            found = [(reply.ids[0], reply.logprobs[0]) for reply in replies]
            expected = learners[range(len(found)), [id for id, _ in found]]
            gap = np.abs(expected - [logprob for _, logprob in found]).mean()
            found_before, expected_before = self._last_change.get(number, (None, expected))
            if found != found_before:
                self._last_change[number] = (found, expected)
            moved = np.abs(expected - expected_before).max()
            stuck = found == found_before and moved > self._visible_change
            if stuck or not gap < self._tolerance:
                sign = "its output did not change" if stuck else f"it is {gap:.2g} nats away"
                raise RunError(
                    f"Sampler {number} does not have the learner's weights: {sign}. A vLLM server "
                    "needs --logprobs-mode processed_logprobs, the run's dtype, and to be able to "
                    "read sampler.weights_folder."
                )

    @functools.cached_property
    def _requests(self) -> list[Request]:
        ids, last_positions, images = probe_prompt(load_image_processor(self._settings))
        return [
            Request(ids[: last + 1], 1, PROBE_SAMPLING, last + 1, frozenset(), images=images)
            for last in last_positions
        ]
