"""Keeps an agent's calls to the endpoint, and its key, away from any proxy."""

import os

_LOOPBACK = ("127.0.0.1", "localhost")


def exempt_loopback() -> None:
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
