"""Changes to this process's environment variables, for libraries that have no other setting."""

import contextlib
import os
from collections.abc import Iterator, Mapping

AGENT_MARK = "RAGENV_AGENT_MARK"
"""Says which agent may have started a process. ragenv's own helpers have it empty, and are spared."""

_LOOPBACK = ("127.0.0.1", "localhost")


@contextlib.contextmanager
def temporary_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` for the block. Afterwards, all variables are as they were before it."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def bypass_proxies_for_loopback() -> None:
    """Add loopback to `no_proxy`, for each client that is built from now on, and each child process.

    Libraries differ in which spelling of the variable they read first, so both are set.
    """
    for name in ("no_proxy", "NO_PROXY"):
        before = os.environ.get(name) or os.environ.get(name.swapcase(), "")
        hosts = [host.strip() for host in before.split(",") if host.strip()]
        if hosts != ["*"]:  # That exempts every host, but only if it stands alone.
            hosts += [host for host in _LOOPBACK if host not in hosts]
        if os.environ.get(name) != ",".join(hosts):
            os.environ[name] = ",".join(hosts)
