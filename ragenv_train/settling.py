"""Fills in the settings that depend on the machine, on the tasks, or on an earlier part of the run."""

import importlib.util
import math

from ragenv.errors import UsageError, missing_extra
from ragenv.rollout.pool import EnvPool
from ragenv.rollout.state_manager import groups_per_tag
from ragenv_train.algorithms.estimators import find
from ragenv_train.config.models import EngineSettings
from ragenv_train.config.settings import RunSettings
from ragenv_train.models import hardware
from ragenv_train.samplers.replica import choose_engine


def settle(settings: RunSettings, earlier: RunSettings | None = None) -> RunSettings:
    """Afterwards nothing is `auto`, and every optional package that the run needs is there."""
    find(settings.advantage.estimator)
    needed = {"ray": settings.uses_ray, "wandb": settings.wandb.project, "peft": settings.lora.rank}
    for package in (name for name, wanted in needed.items() if wanted):
        if importlib.util.find_spec(package) is None:
            raise missing_extra(package, "train" if package == "peft" else package)
    model = settings.model.updated(
        {"device": hardware.choose_device(settings.model, bool(settings.cluster.address))}
    )
    if earlier and model.dtype == "auto":
        model = model.updated({"dtype": earlier.model.dtype})
    settings = settings.model_copy(
        update={"model": model.updated({"dtype": hardware.choose_dtype(model)})}
    )
    engine = choose_engine(settings.part(EngineSettings))
    changes = {"engine": engine} | ({"tensor_parallel": 1} if engine == "torch" else {})
    sampler = settings.sampler.updated(changes)
    if sampler.tensor_parallel > 1 and not (settings.uses_ray or sampler.url):
        raise UsageError("sampler.tensor_parallel needs as many --workers, or sampler.replicas.")
    return settings.model_copy(update={"sampler": sampler})


def count_steps(settings: RunSettings) -> RunSettings:
    """An epoch ends when the tag that takes longest has played each of its tasks."""
    if settings.epochs is None:
        return settings
    lengths = []
    for tag, groups in groups_per_tag(settings.envs, settings.train).items():
        pool = EnvPool(tag, settings.envs[tag], "train")
        pool.close()
        if pool.task_count is None:
            raise UsageError(
                f"epochs needs a finite set of tasks, and {tag} generates its own. Use --steps."
            )
        lengths.append(pool.task_count / groups)
    return settings.model_copy(update={"steps": math.ceil(settings.epochs * max(lengths) - 1e-9)})
