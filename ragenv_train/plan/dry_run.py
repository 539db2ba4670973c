"""`--dry-run`: checks a run's settings and logs its size, without loading any weights."""

import logging
import math

from ragenv.config.loader import dump
from ragenv.errors import UsageError
from ragenv.rollout.pool import EnvPool
from ragenv_train.config.algorithm import FIXED_SHARE_FILTERS
from ragenv_train.config.settings import RunSettings
from ragenv_train.models.image_processor import require_vision
from ragenv_train.plan.automatic import fill_in
from ragenv_train.plan.card import fit_to_card
from ragenv_train.plan.memory import Shapes, estimate_memory, has_unknown_gpu, load_configs

logger = logging.getLogger(__name__)

_MAY_NEED_A_NETWORK = {"dataset", "games", "tool_server"}
_GIB = 2**30


def checked(settings: RunSettings) -> RunSettings:
    """The settings with each `auto` filled in, once their functions and environments are found."""
    settings = fill_in(settings)
    for tag, env in settings.envs.items():
        if not _MAY_NEED_A_NETWORK & env.options.keys():
            pool = EnvPool(tag, env, "train")  # Making one checks its options.
            pool.close()
            if pool.needs_vision and _has_configs(settings):
                require_vision(settings.model, tag)
    return settings


def check_and_describe(settings: RunSettings) -> str:
    """Returns the resolved settings as YAML."""
    settings = checked(settings)
    logger.info("%s", settings.headline)
    logger.info("%s", _step_size(settings))
    if _has_configs(settings):
        settings = fit_to_card(settings)
        for line in _memory(settings):
            logger.info("%s", line)
    else:
        logger.info("There is no memory estimate: the model's config is not on this machine.")
    return dump(settings.stored()).removesuffix("\n")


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


def _has_configs(settings: RunSettings) -> bool:
    try:
        load_configs(settings, offline=True)
    except UsageError:
        return False
    return True


def _memory(settings: RunSettings) -> list[str]:
    shapes = Shapes.of(settings)
    lines = [f"{shapes.parameters / 1e6:,.1f}M parameters. Memory per worker in GiB, roughly:"]
    for part, memory in estimate_memory(settings, shapes)._asdict().items():
        shares = ", ".join(f"{name} {size / _GIB:.1f}" for name, size in memory.items())
        lines.append(f"  {sum(memory.values()) / _GIB:.1f} while {part} ({shares or 'offloaded'})")
    if has_unknown_gpu(settings):
        lines.append("A cache that is sized by sampler.memory_share comes on top.")
    return lines
