"""Joins a Ray cluster, or starts a private one that keeps to loopback."""

import contextlib
import functools
import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ragenv.errors import UsageError, first_line, require
from ragenv.runtime.variables import temporary_variables
from ragenv_train.workers.ray.resources import Resources

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
_TOKEN = secrets.token_hex(32)  # Ray reads it once per process, so a restart needs the same one.


def import_ray() -> Any:
    """Ray reads some variables on import, so no module imports it before `connected` has."""
    return require("ray", "ray")


@contextlib.contextmanager
def connected(address: str | None, needs: Resources) -> Iterator[str | None]:
    """Join the cluster at `address`. With none, start one, and give its scratch folder."""
    options: dict[str, Any] = {"address": address or "local", "logging_level": logging.ERROR}
    home, scratch = str(Path.home()), None
    with contextlib.ExitStack() as stack:
        if address:
            _check_reachable(address)
        else:
            needs.check_this_machine()
            _check_shared_memory(needs.store_bytes)
            scratch = stack.enter_context(private_environment(needs))
            _import_on_loopback()
            options |= {"num_cpus": needs.cpus, "num_gpus": needs.gpus}
            options |= {"include_dashboard": False, "object_store_memory": needs.store_bytes}
        ray = import_ray()
        if ray.is_initialized():
            raise UsageError("This process is already connected to Ray. Call ray.shutdown() first.")
        stack.callback(ray.shutdown)
        try:
            ray.init(**options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"Cannot join a Ray cluster at {options['address']}: {first_line(error)}"
            ) from error
        if scratch:
            os.environ["HOME"] = home  # Only Ray's own processes need the private one.
        needs.check_cluster([node["Resources"] for node in ray.nodes() if node["Alive"]])
        yield scratch


@functools.cache
def _import_on_loopback() -> None:
    """Ray chooses its interface when it is first imported, so that has to happen here."""
    if sys.modules.get("ray"):
        raise UsageError(
            "Ray was imported before ragenv could keep it on loopback. Set cluster.address."
        )
    import_ray()


def _check_shared_memory(store_bytes: int) -> None:
    if sys.platform == "linux" and (free := shutil.disk_usage("/dev/shm").free) < store_bytes:
        logger.warning(
            "The weights pass through the disk, which is slower: /dev/shm has %.1f GB free, and "
            "they need %.1f GB. In Docker, raise --shm-size.",
            free / 1e9,
            store_bytes / 1e9,
        )


def _check_reachable(address: str) -> None:
    """Fail at once if nothing answers. Ray itself would keep trying for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdigit():
        raise UsageError(f"cluster.address must be auto or host:port, not '{address}'.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise UsageError(f"No Ray cluster answers at {address}: {first_line(error)}.") from error


@contextlib.contextmanager
def private_environment(needs: Resources) -> Iterator[str]:
    """Variables under which Ray keeps to loopback and reports to nobody. Gives a scratch folder.

    Ray asks the cloud's metadata address which cloud it is on, even with statistics off, unless the
    home folder has a bootstrap file. So it gets a home of its own, and the caches stay the user's.
    """
    home, loopback = Path.home(), "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        "XDG_CACHE_HOME": str(home / ".cache"),
        "PYTHONUSERBASE": str(home / ".local"),
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // needs.workers)),
        # Without these, Ray refuses an object store that is large enough for a large model.
        "RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE": "1",
        "RAY_ENABLE_MAC_LARGE_OBJECT_STORE": "1",
    }
    with tempfile.TemporaryDirectory(prefix="ragenv-ray-", ignore_cleanup_errors=True) as scratch:
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}\n")
        variables = {name: os.environ.get(name, value) for name, value in defaults.items()} | {
            "HOME": scratch,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": _TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Selects loopback, on Linux too.
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
        }
        with temporary_variables(variables):
            yield scratch
