"""Whether an environment is fit to train on."""

import asyncio
import json
import math
import os
import random
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from statistics import median
from typing import Any, Literal, NamedTuple

from gymnasium.utils.env_checker import check_env

from ragenv.config import EnvSettings
from ragenv.errors import first_line
from ragenv.rollout.pool import Env, EnvPool
from ragenv.rollout.threads import in_thread
from ragenv.splits import Split, task_id
from ragenv.tools.calls import write_call

JUNK = (
    "", " ", "\n", "\0", "\\", "😀 √", "x" * 5000, "0", "-1", "9" * 400, "9**9**9**9", "{", "[]",
    '{"name": "nothing", "arguments": [3]}', "<|im_end|>", "\ud800", "quit", "a\nb", "%s {0}",
)  # fmt: skip

_FIRST_SEED = 1000
_SAMPLING_SECONDS = 10.0
_SLOW_STEP_SECONDS = 0.02
_ARGUMENTS: dict[str, Any] = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}
_ELSEWHERE = "import sys; from ragenv.authoring.checks import _report; _report(*sys.argv[1:])"

Status = Literal["ok", "warning", "failed", "skipped"]


class Finding(NamedTuple):
    check: str
    status: Status
    detail: str


class _Unfit(Exception):
    pass


def check(
    tag: str, settings: EnvSettings, episodes: int = 50, seconds: float = 120.0
) -> Iterator[Finding]:
    """Each check tries up to `episodes` tasks on a new environment, and has `seconds` to finish."""
    EnvPool(tag, settings, "train").close()  # A bad setting is an error, not a finding.
    for name, method in _CHECKS.items():
        status: Status
        try:
            work = in_thread(_Checker(tag, settings, episodes).run, method)
            status, detail = asyncio.run(asyncio.wait_for(work, seconds))
        except _Unfit as unfit:
            status, detail = "failed", str(unfit)
        except Exception as error:
            hung = isinstance(error, TimeoutError) and not str(error)
            cause = f"{type(error).__name__}: {first_line(error)}"
            status, detail = "failed", f"it did not finish in {seconds:g} s" if hung else cause
        yield Finding(name, status, detail)


class _Checker:
    def __init__(self, tag: str, settings: EnvSettings, episodes: int) -> None:
        self._tag, self._settings, self._episodes = tag, settings, episodes
        self._rng = random.Random(0)

    def run(self, method: "Callable[[_Checker, Env], tuple[Status, str]]") -> tuple[Status, str]:
        self._pool = EnvPool(self._tag, self._settings, "train")
        with closing(self._pool.acquire()) as env:
            return method(self, env)

    def gymnasium(self, env: Env) -> tuple[Status, str]:
        with warnings.catch_warnings(action="ignore"):
            check_env(env.unwrapped, skip_render_check=True)
        return "ok", "check_env passes"

    def text(self, env: Env) -> tuple[Status, str]:
        observation, info = env.reset(seed=_FIRST_SEED)
        inner = env.unwrapped
        instructions, actions = getattr(inner, "instructions", ""), getattr(inner, "actions", None)
        if not isinstance(observation, str) or not isinstance(instructions, str):
            raise _Unfit("observations and instructions must be strings")
        if actions is not None and (
            isinstance(actions, str) or not all(isinstance(a, str) and a.strip() for a in actions)
        ):
            raise _Unfit("actions must be a list of strings, none of them blank")
        for tool in getattr(inner, "tools", None) or ():
            if "name" not in json.loads(json.dumps(tool)).get("function", {}):
                raise _Unfit("each of tools must be an OpenAI function schema")
        lacks = ["instructions"] * (not instructions) + ["info['task_id']"] * (
            "task_id" not in info
        )
        return ("warning", f"there is no {' and no '.join(lacks)}") if lacks else ("ok", "all text")

    def seeding(self, env: Env) -> tuple[Status, str]:
        seeds = range(_FIRST_SEED, _FIRST_SEED + min(self._episodes, 5))
        first = [_fingerprint(env, seed) for seed in seeds]
        if first != [_fingerprint(env, seed) for seed in reversed(seeds)][::-1]:
            raise _Unfit("a seed gives another episode the second time; use only self.np_random")
        arguments = [self._settings.model_dump_json(), json.dumps(list(seeds))]
        own = {"PYTHONHASHSEED": str(len(seeds) + 7), "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(
            [sys.executable, "-c", _ELSEWHERE, *arguments],
            env=os.environ | own,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise _Unfit(f"it fails in a new process: {done.stderr.strip().splitlines()[-1]}")
        if done.stdout.split()[-len(first) :] != first:
            raise _Unfit("a seed gives another episode in a new process; avoid hash() and sets")
        return "ok", f"{len(seeds)} seeds repeat, here and in a new process"

    def junk(self, env: Env) -> tuple[Status, str]:
        wins = 0
        for action in JUNK:
            env.reset(seed=_FIRST_SEED)
            shown = ascii(action[:20])
            try:
                wins += _step(env, action)[2]
            except _Unfit:
                raise
            except Exception as error:
                raise _Unfit(f"step({shown}) raises {type(error).__name__}: {error}") from error
        if wins > len(JUNK) // 4:
            raise _Unfit(f"{wins} of {len(JUNK)} odd actions win at once")
        return "ok", f"{len(JUNK)} odd actions are ordinary steps"

    def rewards(self, env: Env) -> tuple[Status, str]:
        returns = []
        for seed in self._seeds():
            env.reset(seed=seed)
            returns.append(0.0)
            for _ in range(self._settings.max_actions):
                reward, over, _won = _step(env, self._any_action(env))
                returns[-1] += reward
                if over:
                    break
        return "ok", f"finite; random play returns {min(returns):g} to {max(returns):g}"

    def tools(self, env: Env) -> tuple[Status, str]:
        env.reset(seed=_FIRST_SEED)
        functions = [tool["function"] for tool in getattr(env.unwrapped, "tools", None) or ()]
        for function in functions:
            parameters = function.get("parameters") or {}
            kinds = {
                key: each.get("type") for key, each in parameters.get("properties", {}).items()
            }
            given = {
                key: _ARGUMENTS.get(str(kinds.get(key)), "1")
                for key in parameters.get("required") or ()
            }
            env.reset(seed=_FIRST_SEED)
            result, *_, info = env.step(write_call(function["name"], given))
            if not info.get("effective", True):
                return (
                    "warning",
                    f"{function['name']} answers {json.dumps(given)} with {result[:200]!r}",
                )
        return ("ok", "each answers a simple call") if functions else ("skipped", "it has none")

    def oracle(self, env: Env) -> tuple[Status, str]:
        results, budget = [], self._settings.max_actions
        for seed in self._seeds():
            env.reset(seed=seed)
            if (plan := getattr(env.unwrapped, "solve", lambda: None)()) is not None:
                won = False
                for action in plan:
                    _, over, won = _step(env, action)
                    if over:
                        break
                if not won and getattr(env.unwrapped, "deterministic", True):
                    raise _Unfit(f"solve() does not end in info['success'] with seed {seed}")
                results.append((won, len(plan)))
        if not results:
            return "skipped", "there is no solve(), so no warm start and no oracle baseline"
        wins = f"it wins {sum(won for won, _ in results)} of {len(results)}"
        if too_long := sum(length > budget for _, length in results):
            return "warning", f"{wins}, but {too_long} need more than max_actions={budget}"
        return "ok", wins

    def splits(self, env: Env) -> tuple[Status, str]:
        if not self._pool.has_splits:
            return "skipped", "it has too few tasks to hold any out"
        names: list[Split] = ["train", "val", "test"]
        tasks = []
        for number, split in enumerate(names):
            with closing(EnvPool(self._tag, self._settings, split).acquire()) as own:
                # With no split to ask for, only the seeds keep the streams apart.
                shift = 0 if self._pool.takes_split else number * 10**6
                tasks.append({_task(own, seed + shift) for seed in self._seeds(4)})
        train, held_out = tasks[0], tasks[1] | tasks[2]
        shared = len(train & held_out)
        detail = f"{shared} of {len(held_out)} held-out tasks are among {len(train)} for training"
        if self._pool.takes_split:
            return "failed" if shared else "ok", detail
        return "warning", f"it takes no split argument; {detail}"

    def speed(self, env: Env) -> tuple[Status, str]:
        resets, steps = [], []
        for seed in self._seeds():
            start = time.perf_counter()
            env.reset(seed=seed + 10**6)  # One that no earlier check has left in a cache.
            resets.append(time.perf_counter() - start)
            action, start = self._any_action(env), time.perf_counter()
            env.step(action)
            steps.append(time.perf_counter() - start)
        detail = f"reset {median(resets) * 1e3:.3g} ms, step {median(steps) * 1e3:.3g} ms"
        if median(steps) > _SLOW_STEP_SECONDS and not self._pool.threaded:
            return "warning", f"{detail}; set blocking = True if it waits for something"
        return "ok", detail

    def _seeds(self, times: int = 1) -> Iterator[int]:
        deadline = time.monotonic() + _SAMPLING_SECONDS
        for number in range(times * self._episodes):
            if number and time.monotonic() > deadline:
                return
            yield _FIRST_SEED + number

    def _any_action(self, env: Env) -> str:
        return self._rng.choice(list(getattr(env.unwrapped, "actions", None) or ("look", "1")))


_CHECKS = {
    method.__name__: method
    for method in (
        _Checker.gymnasium, _Checker.text, _Checker.seeding, _Checker.junk, _Checker.rewards,
        _Checker.tools, _Checker.oracle, _Checker.splits, _Checker.speed,
    )
}  # fmt: skip


def _step(env: Env, action: str) -> tuple[float, bool, bool]:
    observation, reward, terminated, truncated, info = env.step(action)
    if not isinstance(observation, str):
        raise _Unfit(f"step({action[:20]!a}) gives a {type(observation).__name__}, not text")
    if not math.isfinite(reward):
        raise _Unfit(f"step({action[:20]!a}) gives the reward {reward}")
    over = bool(terminated or truncated)
    return float(reward), over, over and bool(info.get("success"))


def _task(env: Env, seed: int) -> object:
    observation, info = env.reset(seed=seed)
    return info.get("task_id") or observation


def _fingerprint(env: Env, seed: int) -> str:
    observation, info = env.reset(seed=seed)
    seen: list[Any] = [observation, info.get("task_id")]
    for _ in range(3):
        step = env.step(next(iter(getattr(env.unwrapped, "actions", None) or ["look"])))
        seen += step[:4]
        if step[2] or step[3]:
            break
    return task_id(ascii(seen))


def _report(settings: str, seeds: str) -> None:
    env = EnvPool("", EnvSettings.model_validate_json(settings), "train").acquire()
    print(*[_fingerprint(env, seed) for seed in json.loads(seeds)])
