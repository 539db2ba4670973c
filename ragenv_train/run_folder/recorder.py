"""Collects each step's metrics and episodes, and writes them wherever they are shown."""

import contextlib
import itertools
import logging
import math
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from ragenv.console.progress import announce, progress
from ragenv.errors import RunError, UsageError
from ragenv.evaluation.probe import TaskFacts, facts_about
from ragenv.evaluation.report import live_report
from ragenv.evaluation.results import without_secrets
from ragenv.evaluation.seen import Seen
from ragenv.files.runs import PROMPT_FORMAT_FILE, read_metrics
from ragenv.rollout import Ending, Episode, episode_metrics
from ragenv.rollout.metrics import first_error
from ragenv.user.code import current_user_code, warn_once
from ragenv_train.config.settings import RunSettings
from ragenv_train.models.loading import source_of
from ragenv_train.play.environments import Environments
from ragenv_train.run_folder.checkpoints import Checkpoint
from ragenv_train.run_folder.console import RecentSuccess, describe_validation
from ragenv_train.run_folder.folder import RunFolder
from ragenv_train.run_folder.guards import Guards
from ragenv_train.run_folder.tracking import Tracker

logger = logging.getLogger(__name__)

_MOST_FAILED_STEPS = 3
_STAGES = {
    "sample": "Playing",
    "learn": "Learning",
    "validate": "Validating",
    "warm_start": "Warm start",
}
"""What the line of progress calls each stage that is timed."""


class Learned(NamedTuple):
    """What an update gives to the recorder."""

    metrics: dict[str, float]
    episodes: Iterable[Episode]
    """The episodes that were trained on, group by group."""


class Recorder:
    def __init__(self, settings: RunSettings, folder: RunFolder, envs: Environments) -> None:
        self._settings = settings
        self.folder = folder
        self._envs = envs
        self.step = 0
        """The last step that was finished. Step 0 is what comes before training."""
        self.validation: list[Episode] = []
        """The episodes of that step's validation, if it had one."""
        self.val_success: float | None = None
        self.guards = Guards()
        model = Path(source_of(settings.model.name), settings.model.subfolder)
        self.seen = Seen.read(model) if (model / PROMPT_FORMAT_FILE).exists() else Seen()
        """What the model has met in training; None if some of its training left no record."""
        self.wandb_id = uuid.uuid4().hex[:12]
        self.is_recorded = True
        """Whether the step's row of metrics is whole, written and checked."""
        self._has_row = True
        self._failed_steps = 0  # In a row.
        self._metrics: dict[str, float] = {}
        self._unsaved: dict[str, list[Episode]] = {}
        self._recent_success = RecentSuccess()
        self._exit = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit.__exit__(*error)  # The report is told of an error, so that it does not hide it.

    def open(self, checkpoint: Checkpoint | None) -> None:
        """Start the logs, or put them back to how they were at `checkpoint`."""
        if checkpoint:
            self.step = checkpoint.state.step
            self.guards = checkpoint.state.guards
            self.seen = Seen.read(checkpoint.path)
            self.wandb_id = checkpoint.state.wandb_id
        self.folder.begin(self._settings, self._envs.tokenizer, checkpoint)
        if checkpoint and not checkpoint.state.is_recorded:
            self._reopen_row(checkpoint.state.step)
        self._tracker = Tracker(self._settings, self.folder.path, self.wandb_id)
        self._exit.callback(self._tracker.close)
        self._exit.enter_context(live_report([self.folder.path]))

    def remaining_steps(self) -> Iterator[int]:
        """The numbers of the steps still to run. Each starts a new row of metrics."""
        steps, recent = self._settings.steps, self._recent_success
        with progress("Training", steps, "steps", self.step, lambda: recent.text) as training:
            for step in range(self.step + 1, steps + 1):
                self._metrics = {}
                yield step
                training.advance()

    def validation_is_due(self) -> bool:
        every = self._settings.val.every
        return self.step == self._settings.steps or (every is not None and self.step % every == 0)

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with progress(_STAGES[name]):
            yield
        key = f"time/{name}"
        self._metrics[key] = self._metrics.get(key, 0) + time.perf_counter() - start

    def add(self, metrics: Mapping[str, float], prefix: str = "") -> None:
        self._metrics |= {prefix + name: value for name, value in metrics.items()}

    def add_seen(self, episodes: Iterable[Episode]) -> None:
        if self.seen:
            self.seen.add(episodes)

    def check_failures(self, episodes: list[Episode]) -> None:
        """Report a step's failed episodes, and stop a run that gets nothing to train on."""
        self._report_failures(episodes)
        has_failed = not any(episode.trainable for episode in episodes)
        self._failed_steps = self._failed_steps + 1 if has_failed else 0
        if self._failed_steps == _MOST_FAILED_STEPS:
            raise RunError(
                f"For {self._failed_steps} steps, every episode failed in its environment: "
                f"{first_error(episodes)}"
            )

    def add_training(self, step: int, episodes: list[Episode], learned: Learned) -> None:
        self.step, self.validation, self.val_success = step, [], None
        self.is_recorded = self._has_row = False
        self.add(learned.metrics)
        self.add_seen(episodes)
        self.add(episode_metrics(episodes), prefix="train/")
        if "train/success" in self._metrics:
            self._recent_success.add(self._metrics["train/success"])
        held_out = {each.task_id for each in episodes} & self._envs.held_out.validation.keys()
        turns = [turn for episode in episodes for turn in episode.turns]
        sampled = (each for episode in episodes for each in episode.sampled)
        tokens = sum(len(each.prompt.ids) + len(each.reply.ids) for each in sampled)
        seconds = self._metrics["time/sample"] + self._metrics["time/learn"]
        self.add({"train/held_out": len(held_out), "tokens_per_second": tokens / seconds})
        if replies := Counter(turn.text for turn in turns):
            self.add({"train/commonest_reply": max(replies.values()) / len(turns)})

        groups = itertools.groupby(learned.episodes, key=lambda episode: episode.group)
        first_groups = itertools.islice(groups, self._settings.saved_groups)
        self._unsaved["train"] = [episode for _, group in first_groups for episode in group]
        if learned.metrics.get("learner/skipped_steps"):
            self._unsaved["skipped"] = episodes
        unread = current_user_code().unread_custom()
        if step == 1 and unread and not self._settings.uses_ray:  # Workers read their own copy.
            logger.warning("Nothing has read %s so far.", ", ".join(unread))

    def add_validation(self, episodes: list[Episode], after_warm_start: bool = False) -> None:
        self._report_failures(episodes)
        metrics = episode_metrics(episodes)
        if self.seen and "success" in metrics:
            figures = self.seen.figures(episodes)
            metrics["seen"] = figures["share"]
            if figures["others"]:
                metrics["unseen_success"] = figures["others"]["success"]
        self.add(metrics, prefix="warm_start/val/" if after_warm_start else "val/")
        self._unsaved["warm" if after_warm_start else "val"] = episodes
        self.validation, self.val_success = episodes, metrics.get("success")
        if "success" in metrics:
            announce(describe_validation(self.step, after_warm_start, metrics))

    def check_last_validation(self) -> None:
        """A run must not end as a success with no result."""
        if self.step == self._settings.steps and self.val_success is None:
            cause = first_error(self.validation)
            raise RunError(f"Every episode of the last validation failed: {cause}")

    def write_step(self) -> dict[str, float]:
        """Write what was added for this step, and return its row. A guard may stop the run."""
        self._write()
        known = len(self.guards.warnings)
        self.is_recorded = True
        try:
            self.guards.observe(self.step, self._metrics, self._settings, self._task_facts)
        finally:
            if len(self.guards.warnings) > known:
                self.folder.save_warnings(self.guards.warnings)
        return {"step": self.step, **self._metrics}

    def rewrite_step(self) -> None:
        """Write this step again, because more was added to it."""
        self.folder.drop_last_row()
        self._write()

    def write_unfinished_step(self) -> None:
        """For a run that is being stopped: write its last step's row, if that has not been done."""
        if not self._has_row:
            self._write_files()

    def warn(self, kind: str, text: str) -> None:
        """Add a warning that the run's summary and report repeat."""
        self.guards.warnings.append({"step": self.step, "kind": kind, "text": text})
        self.folder.save_warnings(self.guards.warnings)

    def _task_facts(self) -> TaskFacts:
        """Judged by one task of each environment that the run trains on."""
        training = self._envs.training
        return facts_about(training, dict(training.tasks(0)).items())

    def _report_failures(self, episodes: list[Episode]) -> None:
        if failed := sum(episode.ending is Ending.ERROR for episode in episodes):
            logger.warning("%d episodes failed and are left out: %s", failed, first_error(episodes))
        elif not any(episode.trainable for episode in episodes):
            raise UsageError(f"No first prompt fits in {self._limit_on(episodes)}")
        elif unasked := [e for e in episodes if e.ending is Ending.CONTEXT_LIMIT and not e.turns]:
            warn_once(
                "Some tasks count as lost and are not trained on.",
                f"Their first prompt does not fit in {self._limit_on(unasked)}",
            )

    def _limit_on(self, episodes: list[Episode]) -> str:
        """The end of a message about first prompts that are too long."""
        text = f"context.max_tokens={self._settings.context.max_tokens}."
        if any(episode.final_images for episode in episodes):
            text += " Raise it, or give images fewer tokens with model.image_processor."
        return text

    def _write(self) -> None:
        training = self._unsaved.get("train", [])
        self._write_files()
        self._tracker.log(self.step, self._metrics, training, self.validation)

    def _write_files(self) -> None:
        self.folder.log(self.step, self._metrics)
        self._has_row = True
        unsaved, self._unsaved = self._unsaved, {}
        for kind, episodes in unsaved.items():
            redacted = [without_secrets(episode, self._settings) for episode in episodes]
            self.folder.save_episodes(kind, self.step, redacted)

    def _reopen_row(self, step: int) -> None:
        """Take back the row of a step that was stopped before its end, so that it can be completed."""
        self.is_recorded = self._has_row = False
        row = read_metrics(self.folder.path)[-1]
        if row.pop("step") == step:
            self._metrics = {
                key: math.nan if value is None else value for key, value in row.items()
            }
            self.folder.drop_last_row()
