"""The training loop."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ragenv.rollout import Episode, episode_metrics
from ragenv_train.config.settings import RunSettings
from ragenv_train.console import Progress, summary
from ragenv_train.run_folder import RunFolder
from ragenv_train.trainer import Trainer

Metrics = dict[str, float]


def train(settings: RunSettings) -> str:
    """Run from the first validation to the exported model, and return the closing summary."""
    folder = RunFolder(settings)
    with Trainer(settings) as trainer, Progress(settings.steps) as progress:
        metrics: Metrics = {}
        before = after = _validate(trainer, metrics)
        metrics["logprob_gap"] = trainer.validation_gap(before)
        folder.create()  # Only now, so that a run which cannot start leaves nothing behind.
        folder.save_episodes("val", 0, before)
        folder.log(0, metrics)
        progress.show(0, metrics)
        for step in range(1, settings.steps + 1):
            metrics = {}
            episodes = _train_step(trainer, step, metrics)
            folder.save_episodes("train", step, episodes, settings.saved_groups)
            if step % settings.val.every == 0 or step == settings.steps:
                after = _validate(trainer, metrics)
                folder.save_episodes("val", step, after)
            folder.log(step, metrics)
            progress.show(step, metrics)
        folder.save_model(trainer.policy.model, trainer.tokenizer)
    return f"{summary(before, after)}\nThe model is in {folder.path / 'model'}"


def _train_step(trainer: Trainer, step: int, metrics: Metrics) -> list[Episode]:
    with _timed(metrics, "time/sample"):
        episodes = trainer.collect(step)
    with _timed(metrics, "time/learn"):
        metrics |= trainer.learn(step, episodes)
    metrics |= _prefixed("train", episodes)
    tokens = sum(len(t.prompt.ids) + len(t.reply.ids) for e in episodes for t in e.turns)
    metrics["tokens_per_second"] = tokens / (metrics["time/sample"] + metrics["time/learn"])
    return episodes


def _validate(trainer: Trainer, metrics: Metrics) -> list[Episode]:
    with _timed(metrics, "time/validate"):
        episodes = trainer.validate()
    metrics |= _prefixed("val", episodes)
    return episodes


def _prefixed(stream: str, episodes: Sequence[Episode]) -> Metrics:
    return {f"{stream}/{name}": value for name, value in episode_metrics(episodes).items()}


@contextmanager
def _timed(metrics: Metrics, name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[name] = time.perf_counter() - start
