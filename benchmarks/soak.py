"""Long use, watched for leaks. It exits with 1 if memory or descriptors grow. Linux only.

    python -m benchmarks.soak [--share 0.1]

Memory and descriptors are those of this process and all below it, a fifth of the way in and at the end.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import gymnasium

from ragenv.chat.calls import write_call

CLIENTS = 64
_ALLOWED_MIB, _ALLOWED_DESCRIPTORS = 16, 4

Work = Callable[[range], None]


@contextlib.contextmanager
def steps() -> Iterator[Work]:
    names = ("Sokoban", "FrozenLake", "Bandit", "Countdown", "Calculator")
    envs, rng = [gymnasium.make(f"ragenv:ragenv/{name}-v0") for name in names], Random(0)

    def work(numbers: range) -> None:
        over = True
        for number in numbers:
            if over:
                (env := rng.choice(envs)).reset(seed=number)
                calls = [write_call("calculator", {"expression": f"{number} / 7"}), "junk"]
            action = rng.choice(getattr(env.unwrapped, "actions", None) or calls)
            over = any(env.step(action)[2:4]) or rng.random() < 0.1

    yield work


@contextlib.contextmanager
def sandbox() -> Iterator[Work]:
    env = gymnasium.make("ragenv:ragenv/CodeSandbox-v0")
    programs = {"print({})": "{}", "raise KeyError({})": "KeyError: {}", "print({}); exit(3)": "{}"}

    def work(numbers: range) -> None:
        for number in numbers:
            env.reset(seed=0)
            code, printed = list(programs.items())[number % len(programs)]
            _expect(env, code.format(number), printed.format(number))

    yield work


@contextlib.contextmanager
def server() -> Iterator[Work]:
    """Each episode reads back a variable of its own, so a mixed-up session shows."""
    command = [sys.executable, "-m", "ragenv", "serve", "--port", "0", "sandbox.persistent=true"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        url = process.stdout.readline().split()[-1]

        def episode(number: int) -> None:
            with contextlib.closing(
                gymnasium.make("ragenv:ragenv/CodeSandbox-v0", tool_server=url)
            ) as env:
                env.reset(seed=0)
                _expect(env, f"mine = {number}", "")
                _expect(env, "print(mine)", str(number))

        def work(numbers: range) -> None:
            list(clients.map(episode, numbers))

        try:
            with ThreadPoolExecutor(CLIENTS) as clients:
                yield work
        finally:
            process.terminate()


def _expect(env: "gymnasium.Env[str, str]", code: str, ending: str) -> None:
    if not (printed := env.step(write_call("python", {"code": code}))[0]).endswith(ending):
        raise SystemExit(f"{code} gave {printed!r}")


def _use(pid: int) -> tuple[float, int]:
    """MiB of private memory, and open descriptors."""
    process = Path(f"/proc/{pid}")
    mib = int((process / "status").read_text().split("RssAnon:")[1].split()[0]) / 1024
    children = " ".join(path.read_text() for path in process.glob("task/*/children")).split()
    uses = [(mib, len(list((process / "fd").iterdir()))), *map(_use, map(int, children))]
    return sum(use[0] for use in uses), sum(use[1] for use in uses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1.0, help="of the full length")
    share, leaked = parser.parse_args().share, False
    for kind, count in ((steps, 100_000), (sandbox, 10_000), (server, 2_000)):
        count, start, uses = int(count * share), time.perf_counter(), []
        with kind() as work:
            for part in (range(count // 5), range(count // 5, count)):
                work(part)
                time.sleep(1)  # A sandbox that waits for the next call may still be starting.
                uses.append(_use(os.getpid()))
        (mib, descriptors), (later_mib, later_descriptors) = uses
        leaked |= later_mib - mib > _ALLOWED_MIB
        leaked |= later_descriptors - descriptors > _ALLOWED_DESCRIPTORS
        print(
            f"{kind.__name__}: {count} in {time.perf_counter() - start:.0f} s, {mib:.0f} -> "
            f"{later_mib:.0f} MiB, {descriptors} -> {later_descriptors} descriptors",
            flush=True,
        )
    return int(leaked)


if __name__ == "__main__":
    raise SystemExit(main())
