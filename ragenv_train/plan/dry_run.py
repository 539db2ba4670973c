"""`--dry-run`: checks a run's settings and logs its size, without loading any weights."""

import logging
import math

from ragenv.config.loader import dump
from ragenv.errors import UsageError
from ragenv.rollout.pool import EnvPool
from ragenv_train.config.algorithm import FIXED_SHARE_FILTERS
from ragenv_train.config.settings import RunSettings
from ragenv_train.models.loading import load_config
from ragenv_train.plan.automatic import fill_in
from ragenv_train.plan.memory import count_parameters, estimate_memory, has_unknown_gpu

logger = logging.getLogger(__name__)

_MAY_NEED_A_NETWORK = {"dataset", "games", "tool_server"}
_GIB = 2**30


def check_and_describe(settings: RunSettings) -> str:
    """Returns the resolved settings as YAML."""
    settings = fill_in(settings)
    for tag, env in settings.envs.items():
        if not _MAY_NEED_A_NETWORK & env.options.keys():
            EnvPool(tag, env, "train").close()  # Making one checks its options.
    for line in (settings.headline, _step_size(settings), *_memory(settings)):
        logger.info("%s", line)
    return dump(settings.model_dump(mode="json")).removesuffix("\n")


def _step_size(settings: RunSettings) -> str:
    train, val, rounds = settings.train, settings.val, settings.refill.rounds
    refills = f", up to {rounds + 1} times over," if rounds else ""
    return (
        f"A step plays {train.groups * train.group_size} episodes ({train.groups} tasks x "
        f"{train.group_size}){refills} and {_update_size(settings)}. Validation plays "
        f"{val.groups * val.group_size}."
    )


def _update_size(settings: RunSettings) -> str:
    train, update, imitation = settings.train, settings.update, settings.imitation
    if imitation.alone:
        return f"imitates its wins in up to {imitation.updates} optimiser steps"
    kept, at_most = train.groups * train.group_size, "up to "
    if settings.filter.rank in FIXED_SHARE_FILTERS:
        kept = settings.filter.groups_kept(train.groups) * train.group_size
        at_most = "up to " if settings.refill.rounds else ""
    parts = math.ceil(kept / (update.mini_batch_episodes or kept))
    return (
        f"trains on {at_most}{kept}: {parts * update.epochs} optimiser steps of "
        f"{math.ceil(kept / parts)} episodes"
    )


def _memory(settings: RunSettings) -> list[str]:
    try:
        parameters = count_parameters(settings)
        if settings.critic.model:
            load_config(settings.critic.model, settings.critic.subfolder, offline=True)
        if settings.distill.teacher:
            load_config(settings.distill.teacher, settings.distill.subfolder, offline=True)
    except UsageError:
        return ["There is no memory estimate: the model's config is not on this machine."]
    lines = [f"{parameters / 1e6:,.1f}M parameters. Memory per worker in GiB, roughly:"]
    for part, memory in estimate_memory(settings)._asdict().items():
        shares = ", ".join(f"{name} {size / _GIB:.1f}" for name, size in memory.items())
        lines.append(f"  {sum(memory.values()) / _GIB:.1f} while {part} ({shares or 'offloaded'})")
    if has_unknown_gpu(settings):
        lines.append("A cache that is sized by sampler.memory_share comes on top.")
    return lines
