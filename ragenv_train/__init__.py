"""Trains language models as multi-turn agents. Torch is imported only when training starts."""

import importlib.util
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from ragenv.config import EnvSettings, flags
from ragenv.config.flags import Flag, PathLike, path_argument
from ragenv.config.loader import Layer
from ragenv.errors import UsageError, missing_extra
from ragenv.files.runs import read_metrics
from ragenv.files.text import check_size
from ragenv.rollout import Episode
from ragenv.rollout.pool import EnvPool
from ragenv.tasks import tables
from ragenv.user.code import UserCode

if TYPE_CHECKING:
    from ragenv_train.config.settings import RunSettings
    from ragenv_train.loop import ShouldStop
    from ragenv_train.run_folder.folder import RunFolder

__all__ = ["Result", "Step", "export", "train"]


@dataclass
class Step:
    """What `on_step` is given after each training step."""

    number: int
    """The step's number, from 1."""
    metrics: dict[str, float] = field(repr=False)
    """The step's row of `metrics.jsonl`."""
    episodes: list[Episode] = field(repr=False)
    """All the training episodes that the step played, also those that the filter dropped."""

    _stopped = False

    def stop(self) -> None:
        """End the run after this step. It is validated, saved and exported, as the last one is."""
        self._stopped = True


@dataclass(frozen=True)
class Result:
    """What `train` returns."""

    out: Path
    """The run's folder."""
    model: Path
    """The folder of the exported model."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The rows of `metrics.jsonl`. The first is step 0, from before training."""
    summary: str = field(repr=False)
    """The text that the command prints at its end."""


def train(
    *,
    env: flags.Env = None,
    agent: flags.Agent = None,
    agent_command: flags.AgentCommand = None,
    dataset: flags.Dataset = None,
    model: Annotated[
        PathLike | None, Flag("M", "a Hugging Face name, a local folder, or tiny", "model.name")
    ] = None,
    config: flags.Config = None,
    recipe: flags.Recipe = None,
    profile: flags.Profile = None,
    steps: Annotated[int | None, Flag("N", "rounds of sampling and updating", "steps")] = None,
    seed: Annotated[int | None, Flag("N", "the run's seed (default: 0)", "seed")] = None,
    out: Annotated[
        PathLike | None, Flag("DIR", "the run folder (default: runs/<env>-<model>-<seed>)", "out")
    ] = None,
    save_every: Annotated[
        int | None, Flag("N", "steps between checkpoints", "checkpoints.every")
    ] = None,
    workers: Annotated[
        int | None, Flag("N", "learner processes, one per GPU, on Ray", "cluster.workers")
    ] = None,
    dtype: Annotated[flags.Dtype | None, Flag(None, "of matrix products", "model.dtype")] = None,
    dry_run: Annotated[bool, Flag(None, "print the resolved settings and stop")] = False,
    settings: Mapping[str, Any] | None = None,
    on_step: Callable[[Step], object] | None = None,
) -> Result:
    """Train a model, or go on with the run in `out`. The keywords are the flags of the command.

    `settings` takes dotted or nested keys, and wins over the other keywords. Wherever a setting
    takes `file.py:name`, it takes the object itself too. With `dry_run`, nothing is trained or
    written, and the result's `summary` holds the resolved settings as YAML.
    """
    keywords = flags.check_keywords(train, locals())
    if on_step is not None and (not callable(on_step) or inspect.iscoroutinefunction(on_step)):
        raise UsageError(f"on_step must be a function of one step, and not async: {on_step!r}.")
    _require_packages()
    from ragenv_train.config.resolve import resolve

    def should_stop(number: int, metrics: dict[str, float], episodes: list[Episode]) -> bool:
        step = Step(number, metrics, episodes)
        if on_step is not None:
            on_step(step)
        return step._stopped

    with UserCode().active() as user_code:
        given = flags.as_settings(train, keywords)

        def resolved(given: Layer) -> "RunSettings":
            run = resolve(Path(config) if config else None, given, _has_gpu, offline=dry_run)
            user_code.set_custom(run.custom)
            return run

        run = resolved(given)
        folder = Path(str(run.out)).expanduser().absolute()
        if dry_run:
            from ragenv_train.plan.dry_run import check_and_describe

            return Result(folder, folder / "model", [], check_and_describe(run))
        from ragenv_train.run_folder.folder import open_run_folder
        from ragenv_train.run_folder.resuming import download_checkpoint

        with open_run_folder(folder, run) as run_folder:
            if download_checkpoint(run_folder, run.checkpoints.repo):
                run = resolved(given | {"out": run.out})  # The folder now holds stored settings.
            summary = _run(run, run_folder, should_stop)
            return Result(folder, folder / "model", read_metrics(folder), summary)


def _run(settings: "RunSettings", folder: "RunFolder", should_stop: "ShouldStop") -> str:
    _read_task_files(settings.envs, settings.train.tags)
    _check_sizes(settings.warm_start.source)
    # These take seconds to import, for which a mistake in a setting or a file should not wait.
    from ragenv_train import run
    from ragenv_train.plan import hardware

    with hardware.tuned_process():
        return run.run(settings, folder, should_stop)


def export(run: PathLike, *, out: PathLike, step: int | str = "best") -> Path:
    """Write a checkpoint of the run in the folder `run` as a model, and return the model's folder.

    `step` is `"best"`, `"last"`, or the number of a step whose checkpoint was kept.
    """
    _require_packages()
    from ragenv_train.run_folder.checkpoints import Checkpoints
    from ragenv_train.run_folder.export import export_checkpoint, pass_on_ownership

    checkpoint = Checkpoints(Path(path_argument("run", run)).expanduser()).find(step)
    folder = Path(path_argument("out", out)).expanduser().absolute()
    export_checkpoint(checkpoint, folder)
    pass_on_ownership(checkpoint, folder)
    return folder


def _has_gpu() -> bool:
    from ragenv_train.plan import hardware

    return hardware.has_gpu()


def _read_task_files(envs: Mapping[str, EnvSettings], tags: Sequence[str] | None) -> None:
    """Read the datasets and levels of ragenv's own environments. The readings are kept for the run."""
    for tag, env in envs.items():
        is_built_in = env.id.startswith(("ragenv/", "ragenv."))
        if is_built_in and env.options.keys() & {"dataset", "levels"} and tag in (tags or envs):
            EnvPool(tag, env, "train").close()


def _check_sizes(sources: Sequence[str]) -> None:
    for source in sources:
        if not source.lower().endswith(".parquet"):  # Only those have no limit.
            check_size(Path(source), tables.MAX_BYTES)


def _require_packages() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    for package in ("torch", "transformers", "jinja2"):
        if importlib.util.find_spec(package) is None:
            raise missing_extra(package, "train")
