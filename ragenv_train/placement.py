"""What a run needs of a cluster, and the surroundings of one that it starts itself."""

import contextlib
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from ragenv.errors import UsageError, first_line
from ragenv_train.config.settings import RunSettings
from ragenv_train.estimate import memory_per_worker

_HELLO_SECONDS = 5
_TOKEN = secrets.token_hex(32)  # Ray reads it once per process, so a restart needs the same one.
_LEAST_STORE_BYTES = 200 << 20


@dataclass(frozen=True)
class Needs:
    workers: int
    ranks_per_bundle: int
    """Ranks that must share a node."""
    nodes: int
    gpus_per_rank: int
    gpus: int
    cpus: int
    store_bytes: int

    @classmethod
    def of(cls, settings: RunSettings) -> Self:
        cluster, sampler = settings.cluster, settings.sampler
        on_gpu = int(settings.model.device == "cuda")
        together = 1 if sampler.replicas or sampler.url else sampler.tensor_parallel
        return cls(
            workers=cluster.workers,
            ranks_per_bundle=cluster.workers_per_node or together,
            nodes=cluster.workers // (cluster.workers_per_node or cluster.workers),
            gpus_per_rank=on_gpu,
            gpus=on_gpu * (cluster.workers + sampler.replicas * sampler.tensor_parallel),
            cpus=cluster.workers + sampler.replicas + cluster.env_workers,
            store_bytes=_LEAST_STORE_BYTES + 5 * memory_per_worker(settings)[0],
        )

    def bundles(self) -> list[dict[str, int]]:
        size = self.ranks_per_bundle
        return [{"CPU": size} | ({"GPU": size} if self.gpus else {})] * (self.workers // size)

    def check_this_machine(self) -> None:
        if self.nodes > 1:
            raise UsageError(f"The run spans {self.nodes} nodes, so it needs cluster.address.")
        self.check_cluster([{"CPU": self.cpus, "GPU": torch.cuda.device_count()}])

    def check_cluster(self, nodes: Sequence[Mapping[str, float]]) -> None:
        for kind, wanted in (("GPU", self.gpus), ("CPU", self.cpus)):
            if (present := sum(node.get(kind, 0) for node in nodes)) < wanted:
                raise UsageError(
                    f"The run needs {wanted} {kind}s, and there are {present:g}. Lower --workers or "
                    "sampler.replicas."
                )
        bundle = self.bundles()[0]
        large = sum(all(node.get(kind, 0) >= n for kind, n in bundle.items()) for node in nodes)
        if large < self.nodes:
            raise UsageError(
                f"The run needs {self.nodes} nodes with {bundle}, and there are {large}."
            )


def check_reachable(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdigit():
        raise UsageError(f"cluster.address must be auto or host:port, not '{address}'.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _HELLO_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise UsageError(f"No Ray cluster answers at {address}: {first_line(error)}.") from error


@contextlib.contextmanager
def private_environment(needs: Needs) -> Iterator[str]:
    """Variables under which Ray keeps to loopback and reports to nobody. Gives a scratch folder.

    Ray asks the cloud's metadata address which cloud it is on, even with statistics off, unless the
    home folder has a bootstrap file. So it gets a home of its own, and the caches stay the user's.
    """
    home, loopback = Path.home(), "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        "XDG_CACHE_HOME": str(home / ".cache"),
        "PYTHONUSERBASE": str(home / ".local"),
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // needs.workers)),
    }
    with tempfile.TemporaryDirectory(prefix="ragenv-ray-", ignore_cleanup_errors=True) as scratch:
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}\n")
        variables = {name: os.environ.get(name, value) for name, value in defaults.items()} | {
            "HOME": scratch,
            "RAY_AUTH_TOKEN": _TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Selects loopback, on Linux too.
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
        }
        if "ray" in sys.modules and sys.modules["ray"]._private.ray_constants.ENABLE_RAY_CLUSTER:
            raise UsageError(
                "Ray was imported before ragenv could keep it on loopback. Set cluster.address."
            )
        before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        try:
            yield scratch
        finally:
            for name, value in before.items():
                os.environ.pop(name)
                os.environ.update({} if value is None else {name: value})
