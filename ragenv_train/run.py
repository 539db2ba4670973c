"""A run in progress: the steps of the loop, and what each of them logs and saves."""

import logging
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from ragenv.config.presets import PlaySettings
from ragenv.errors import RunError, UsageError
from ragenv.evaluation.baselines import Baselines
from ragenv.evaluation.report import write_report
from ragenv.evaluation.scores import success
from ragenv.rollout import Episode, episode_metrics
from ragenv_train.config.settings import RunSettings
from ragenv_train.console import Progress
from ragenv_train.guards import Guards
from ragenv_train.learner.export import export
from ragenv_train.learner.state import load_state, save_state
from ragenv_train.runs import hub
from ragenv_train.runs.checkpoints import Checkpoint, Checkpoints, State
from ragenv_train.runs.folder import RunFolder
from ragenv_train.runs.resuming import check_changes, stored_settings
from ragenv_train.runs.tracking import Tracker
from ragenv_train.settling import count_steps, settle
from ragenv_train.trainer import Trainer
from ragenv_train.warm_start import warm_start

logger = logging.getLogger(__name__)

_MAX_FAILED_STEPS = 3
_REPORT_SECONDS = 30


def prepare(settings: RunSettings, folder: RunFolder) -> tuple[RunSettings, Checkpoint | None]:
    """The settled settings, and the checkpoint to go on from."""
    checkpoints, repo = Checkpoints(folder.path, settings.checkpoints), settings.checkpoints.repo
    checkpoint = checkpoints.latest()
    if checkpoint is None and (folder.path / "model").exists():
        raise UsageError(
            f"{folder.path} holds a model, and no checkpoint to go on from. Use --out."
        )
    if checkpoint is None and repo and (names := hub.find(repo)):
        folder.claim()
        hub.download(repo, names, checkpoints.folder)
        checkpoint = checkpoints.latest()
    earlier = stored_settings(checkpoint) if checkpoint else None
    settings = count_steps(settle(settings, earlier))
    logger.info(
        "Profile %s: %s in %s.", settings.profile, settings.model.name, settings.model.dtype
    )
    if earlier:
        check_changes(earlier, settings)
    return settings, checkpoint


class Run:
    def __init__(self, settings: RunSettings, folder: RunFolder, trainer: Trainer) -> None:
        self._settings, self._folder, self._trainer = settings, folder, trainer
        self._checkpoints = Checkpoints(folder.path, settings.checkpoints)
        self._guards, self._wandb_id = Guards(), uuid.uuid4().hex[:12]
        self._metrics: dict[str, float] = {}
        self._examples: Sequence[Episode] = ()
        self._val_success: float | None = None
        self._saved: int | None = None
        self._failed_steps, self._next_report = 0, 0.0
        self._exit = ExitStack()
        self.step = 0
        self.held_out: Sequence[Episode] = ()
        """The episodes of this step's validation."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def start(self) -> None:
        """Step 0. The folder is made only once that has worked, so a mistake leaves nothing behind."""
        settings, before = self._settings, list[Episode]()
        if settings.val.before_training:
            before = self._validate("val")
            if not any(episode.trainable for episode in before):
                raise RunError(f"Every episode failed in its environment: {before[0].error}")
            self._metrics["logprob_gap"] = self._trainer.validation_gap(before)
        if settings.warm_start.source:
            with self._timed("warm_start"):
                learned = warm_start(self._trainer, settings)
            self._metrics |= {f"warm_start/{name}": value for name, value in learned.items()}
            self._validate("warm_start/val")
        self._open(None)
        if settings.val.baselines:
            self._save_baselines()
        self._folder.save_episodes("val", 0, before)
        if settings.warm_start.source:
            self._folder.save_episodes("warm", 0, self.held_out)
        self.record()
        if settings.warm_start.source:
            self.export("warm_model")
            self.save()

    def resume(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        self._trainer.change(state.step, load_state, checkpoint.path, state.base_fingerprint)
        if self._settings.kl.target:
            self._trainer.kl_coef = state.kl_coef or self._trainer.kl_coef
        self.step = self._saved = state.step
        self._guards, self._wandb_id = state.guards, state.wandb_id
        self._open(checkpoint)
        logger.info("Going on from step %d.", state.step)

    def collect(self, step: int) -> list[Episode]:
        self._metrics = {}
        with self._timed("sample"):
            episodes = self._trainer.collect(step)
        self._failed_steps = 0 if any(e.trainable for e in episodes) else self._failed_steps + 1
        if self._failed_steps == _MAX_FAILED_STEPS:
            self.save()
            cause = next(episode.error for episode in episodes if episode.error)
            raise RunError(
                f"For {_MAX_FAILED_STEPS} steps, every episode failed in its environment: {cause}"
            )
        return episodes

    def learn(self, step: int, episodes: Sequence[Episode]) -> None:
        metrics = self._metrics
        with self._timed("learn"):
            learned, self._examples = self._trainer.learn(step, episodes)
        self.step, self.held_out, self._val_success = step, (), None
        metrics |= learned | _prefixed("train", episodes)
        held_out = self._trainer.player.val.first_observations
        metrics["train/held_out"] = len({episode.task_id for episode in episodes} & held_out.keys())
        tokens = sum(len(t.prompt.ids) + len(t.reply.ids) for e in episodes for t in e.turns)
        metrics["tokens_per_second"] = tokens / (metrics["time/sample"] + metrics["time/learn"])
        self._folder.save_episodes("train", step, self._examples)
        if learned.get("learner/skipped_steps"):
            self._folder.save_episodes("skipped", step, episodes)

    def validate_if_due(self) -> None:
        if _due(self.step, self._settings.val.every) or self.step == self._settings.steps:
            self._folder.save_episodes("val", self.step, self._validate("val"))

    def record(self) -> None:
        self._folder.log(self.step, self._metrics)
        self._tracker.log(self.step, self._metrics, self._examples, self.held_out)
        self._progress.show(self.step, self._metrics)
        known = len(self._guards.warnings)
        try:
            self._guards.observe(self.step, self._metrics, self._settings.model.dtype)
        finally:
            if len(self._guards.warnings) > known:
                self._folder.save_warnings(self._guards.warnings)
            if self.step == self._settings.steps or time.monotonic() > self._next_report:
                write_report([self._folder.path])
                self._next_report = time.monotonic() + _REPORT_SECONDS

    def save_if_due(self) -> None:
        if _due(self.step, self._settings.checkpoints.every) or self._checkpoints.is_best(
            self._val_success
        ):
            self.save()

    def save(self) -> None:
        if self._saved == self.step:
            return
        state = State(
            step=self.step,
            kl_coef=self._trainer.kl_coef,
            guards=self._guards,
            wandb_id=self._wandb_id,
            val_success=self._val_success,
        )
        path = self._checkpoints.save(state, lambda draft: self._trainer.run(save_state, draft))
        self._saved = self.step
        if (repo := self._settings.checkpoints.repo) and (failure := hub.upload(repo, path)):
            self._guards.warnings.append({"step": self.step, "kind": "upload", "text": failure})
            self._folder.save_warnings(self._guards.warnings)

    def export(self, name: str = "model") -> None:
        self._trainer.run(export, self._folder.draft_model())
        self._folder.finish_model(name, self._settings, self._trainer.player.tokenizer, self.step)

    def _open(self, checkpoint: Checkpoint | None) -> None:
        tokenizer = self._trainer.player.tokenizer
        self._folder.begin(self._settings, tokenizer, checkpoint and checkpoint.path, self.step)
        if self._settings.cluster.address:
            self._trainer.run(_check_shared, self._folder.path)
        self._tracker = Tracker(self._settings, self._folder.path, self._wandb_id)
        self._exit.callback(self._tracker.close)
        self._progress = self._exit.enter_context(Progress(self.step, self._settings.steps))

    def _save_baselines(self) -> None:
        settings, val = self._settings, self._trainer.player.val
        envs = {tag: settings.envs[tag] for tag in val.pools}
        played = Baselines(
            PlaySettings(envs=envs, turn=settings.turn, context=settings.context)
        ).play(lambda: val.instances(-1))
        self._folder.save_baselines({name: success(episodes) for name, episodes in played.items()})

    def _validate(self, prefix: str) -> list[Episode]:
        with self._timed("validate"):
            self.held_out = episodes = self._trainer.validate()
        self._metrics |= _prefixed(prefix, episodes)
        self._val_success = self._metrics.get(f"{prefix}/success")
        return episodes

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._metrics[f"time/{name}"] = (
            self._metrics.get(f"time/{name}", 0) + time.perf_counter() - start
        )


def _check_shared(_: object, folder: Path) -> None:
    if not (folder / "config.yaml").exists():
        raise UsageError(
            f"A worker cannot see {folder}. Put --out on a file system that all nodes share."
        )


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _prefixed(stream: str, episodes: Sequence[Episode]) -> dict[str, float]:
    return {f"{stream}/{name}": value for name, value in episode_metrics(episodes).items()}
