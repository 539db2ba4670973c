"""Keeps the episodes that are played at once within the system's limit on open files."""

import contextlib
import functools
import logging
import resource

logger = logging.getLogger(__name__)

_FILES_PER_EPISODE = 64
"""A call that is under way holds two sockets, so this is room for about 30 parallel calls."""
_OTHER_FILES = 128


@functools.cache
def episodes_that_fit(wanted: int) -> int:
    """Raise the limit for `wanted` episodes of an agent, and return how many it then allows."""
    needed = _OTHER_FILES + wanted * _FILES_PER_EPISODE
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it reports.
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    count = max(1, (soft - _OTHER_FILES) // _FILES_PER_EPISODE)
    if count < wanted:
        logger.info(
            "Only %d episodes are played at once, as this process may open %d files (ulimit -n).",
            count,
            soft,
        )
    return count
