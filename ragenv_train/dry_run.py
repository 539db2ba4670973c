"""`--dry-run`: the settings on standard output, and the size of the run on standard error."""

import logging

from ragenv.config.loader import dump
from ragenv.rollout.pool import EnvPool
from ragenv_train.config.settings import RunSettings
from ragenv_train.estimate import describe
from ragenv_train.settling import settle

logger = logging.getLogger(__name__)

_MAY_NEED_A_NETWORK = {"dataset", "games", "tool_server"}


def dry_run(settings: RunSettings) -> None:
    settings = settle(settings)
    for tag, env in settings.envs.items():
        if not _MAY_NEED_A_NETWORK & env.options.keys():
            EnvPool(tag, env, "train").close()  # Making one checks its options.
    logger.info(
        "Profile %s: %s in %s.", settings.profile, settings.model.name, settings.model.dtype
    )
    for line in describe(settings):
        logger.info("%s", line)
    print(dump(settings.model_dump(mode="json")), end="")
