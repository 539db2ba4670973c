"""Fills in the settings that depend on the machine or on the number of tasks."""

import importlib.util
import math

from ragenv.errors import UsageError, missing_extra
from ragenv.rollout.pool import EnvPool
from ragenv.rollout.state_manager import groups_per_tag
from ragenv_train.algorithms.estimators import ESTIMATORS
from ragenv_train.algorithms.filters import FILTERS
from ragenv_train.algorithms.losses import POLICY_LOSSES
from ragenv_train.config.settings import RunSettings
from ragenv_train.plan import hardware


def fill_in(settings: RunSettings) -> RunSettings:
    """Replace each `auto` with a choice."""
    _check_available(settings)
    device = hardware.choose_device(settings.model, remote=bool(settings.cluster.address))
    model = settings.model.updated({"device": device})
    model = model.updated({"dtype": hardware.choose_dtype(model)})
    settings = settings.model_copy(update={"model": model})

    # A critic that shares the policy's layers has only its head to learn with, so that is larger.
    is_shared = settings.critic.backbone == "shared"
    hidden = 128 if is_shared else 0
    settings = settings.with_defaults("critic", hidden=hidden, sees_progress=is_shared)

    sampler = settings.sampler.updated({"engine": _choose_engine(settings)})
    if sampler.engine == "torch":
        sampler = sampler.updated({"tensor_parallel": 1})
    if sampler.tensor_parallel > 1 and not (settings.uses_ray or sampler.url):
        raise UsageError("sampler.tensor_parallel needs as many --workers, or sampler.replicas.")
    return settings.model_copy(update={"sampler": sampler})


def count_steps(settings: RunSettings) -> RunSettings:
    """Turn `epochs` into `steps`. An epoch ends when every tag has played each of its tasks."""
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


def _choose_engine(settings: RunSettings) -> str:
    if settings.sampler.engine != "auto":
        return settings.sampler.engine
    runs_here = settings.model.device == "cuda" and importlib.util.find_spec("vllm")
    return "vllm" if runs_here or settings.sampler.url else "torch"


def _check_available(settings: RunSettings) -> None:
    """Fail now, and not after a download, if a function or an optional package is missing."""
    FILTERS.find(settings.filter.rank)
    ESTIMATORS.find(settings.advantage.estimator)
    POLICY_LOSSES.find(settings.loss.policy)
    for package, extra, is_needed in (
        ("ray", "ray", settings.uses_ray),
        ("vllm", "vllm", settings.sampler.engine == "vllm" and not settings.sampler.url),
        ("wandb", "wandb", settings.wandb.project),
        ("peft", "train", settings.lora.rank),
    ):
        if is_needed and importlib.util.find_spec(package) is None:
            raise missing_extra(package, extra)
