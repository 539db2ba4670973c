"""Plays local models for `ragenv eval`, which finds this module through an entry point."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from ragenv.config.presets import PlaySettings
from ragenv.evaluation.evaluate import Contestant
from ragenv.rollout import Sampling
from ragenv.rollout.agents import Agent, SamplingAgent
from ragenv.runs import PROMPT_FORMAT_FILE, read_prompt_format, write_vocabulary
from ragenv_train.config.models import TINY, EngineSettings
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.networks import load_policy
from ragenv_train.models import hardware
from ragenv_train.models.loading import source_of
from ragenv_train.player import load_context
from ragenv_train.samplers.replica import make_engine
from ragenv_train.settling import settle


def prompt_format(model: str) -> dict[str, Any] | None:
    """What the model was trained with and from; None if ragenv did not train it."""
    folder = source_of(model)
    if model != TINY and not Path(folder).exists():
        with contextlib.suppress(Exception):  # If it cannot be fetched at all, loading it says why.
            folder = str(Path(hf_hub_download(model, PROMPT_FORMAT_FILE)).parent)
    return read_prompt_format(folder)


def default_profile(model: str) -> str:
    return TINY if model == TINY else "gpu" if hardware.has_gpu() else "laptop"


@contextlib.contextmanager
def open_agent(play: PlaySettings, player: Contestant, folder: Path | None) -> Iterator[Agent]:
    own = player.local
    model = {
        "name": player.model,
        "subfolder": own.get("subfolder", ""),
        "dtype": own.get("dtype", "auto"),
    }
    sampler = {"engine": own.get("engine", "auto"), "memory_share": 0.8, "free_cache": False}
    given = {**play.model_dump(), "model": model, "sampler": sampler, "seed": own.get("seed", 0)}
    settings = settle(RunSettings.parse({**given, "train": {"groups": max(8, len(play.envs))}}))
    hardware.tune_process()
    tokenizer, context = load_context(settings)
    with contextlib.closing(
        make_engine(settings.part(EngineSettings), lambda: load_policy(settings))
    ) as engine:
        yield SamplingAgent(context, engine, Sampling(player.temperature))
    if folder is not None:
        write_vocabulary(folder, tokenizer)
