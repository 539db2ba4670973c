"""Checks whether an environment is fit to train on."""

import asyncio
import json
import math
import os
import random
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from statistics import median
from typing import Any, Literal, NamedTuple

from gymnasium.utils.env_checker import check_env

from ragenv.authoring.references import IDLE_PROGRAMS, tests_programs
from ragenv.chat.calls import write_call
from ragenv.config import EnvSettings, TurnSettings
from ragenv.errors import first_line
from ragenv.rollout.actions import step_as_listed
from ragenv.rollout.pool import Env, EnvPool
from ragenv.runtime.threads import in_thread
from ragenv.splits import Split, task_id
from ragenv.user.code import UserCode, current_user_code

JUNK = (
    "", " ", "\n", "\0", "\\", "😀 √", "x" * 5000, "0", "-1", "9" * 400, "9**9**9**9", "{", "[]",
    '{"name": "nothing", "arguments": [3]}', "<|im_end|>", "\ud800", "quit", "a\nb", "%s {0}",
)  # fmt: skip

_CHECKS = ("gymnasium", "text", "seeding", "junk", "rewards", "tools", "oracle", "splits", "speed")
_FIRST_SEED = 1000
_SAMPLING_SECONDS = 10.0
_SLOW_STEP_SECONDS = 0.02
_EXAMPLE_VALUES = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}
_CHILD_PROGRAM = "from ragenv.authoring import checks; checks._print_fingerprints()"

Status = Literal["ok", "warning", "failed", "skipped"]


class Finding(NamedTuple):
    check: str
    status: Status
    detail: str


class _Unfit(Exception):
    """Fails the check, with the message as its detail."""


def check(
    tag: str,
    settings: EnvSettings,
    episodes: int = 50,
    seconds: float = 120.0,
    turn: TurnSettings | None = None,
) -> Iterator[Finding]:
    """Each check tries up to `episodes` tasks on a new environment, and has `seconds` to finish."""
    with closing(EnvPool(tag, settings, "train")) as pool:  # A bad setting is an error.
        env = pool.acquire()
        names = (*_CHECKS, "tests") if tests_programs(env) else _CHECKS
        pool.release(env)
    turn = (turn or TurnSettings()).updated(settings.turn)
    for name in names:
        status: Status
        try:
            work = in_thread(_Checker(tag, settings, episodes, turn).run, name)
            status, detail = asyncio.run(asyncio.wait_for(work, seconds))
        except _Unfit as unfit:
            status, detail = "failed", str(unfit)
        except Exception as error:
            status, detail = "failed", f"{type(error).__name__}: {first_line(error)}"
            if isinstance(error, TimeoutError) and not str(error):
                detail = f"it did not finish in {seconds:g} s"
        yield Finding(name, status, detail)


class _Checker:
    """Has a method for each check, which returns a status and a detail."""

    def __init__(self, tag: str, settings: EnvSettings, episodes: int, turn: TurnSettings) -> None:
        self._actions_per_turn = min(turn.max_actions, settings.max_actions)
        self._tag, self._settings, self._episodes = tag, settings, episodes
        self._rng = random.Random(0)

    def run(self, name: str) -> tuple[Status, str]:
        method: Callable[[Env], tuple[Status, str]] = getattr(self, name)
        self._pool = EnvPool(self._tag, self._settings, "train")
        with closing(self._pool.acquire()) as env:
            return method(env)

    def gymnasium(self, env: Env) -> tuple[Status, str]:
        with warnings.catch_warnings(action="ignore"):
            check_env(env.unwrapped, skip_render_check=True)
        return "ok", "check_env passes"

    def text(self, env: Env) -> tuple[Status, str]:
        observation, info = env.reset(seed=_FIRST_SEED)
        instructions = getattr(env.unwrapped, "instructions", "")
        actions = getattr(env.unwrapped, "actions", None)
        if not isinstance(observation, str) or not isinstance(instructions, str):
            raise _Unfit("observations and instructions must be strings")
        if actions is not None and (
            isinstance(actions, str) or not all(isinstance(a, str) and a.strip() for a in actions)
        ):
            raise _Unfit("actions must be a list of strings, none of them blank")
        for tool in _tools(env):
            if "name" not in json.loads(json.dumps(tool)).get("function", {}):
                raise _Unfit("each of tools must be an OpenAI function schema")
        present = {"instructions": bool(instructions), "info['task_id']": "task_id" in info}
        if missing := [name for name in present if not present[name]]:
            return "warning", f"there is no {' and no '.join(missing)}"
        return "ok", "all text"

    def seeding(self, env: Env) -> tuple[Status, str]:
        seeds = range(_FIRST_SEED, _FIRST_SEED + min(self._episodes, 5))
        fingerprints = [_fingerprint(env, seed) for seed in seeds]
        backwards = [_fingerprint(env, seed) for seed in reversed(seeds)]
        if fingerprints != backwards[::-1]:
            raise _Unfit("a seed gives another episode the second time; use only self.np_random")
        custom = json.dumps(current_user_code().custom, default=dict)
        arguments = [self._tag, self._settings.model_dump_json(), custom, *map(str, seeds)]
        command = [sys.executable, "-c", _CHILD_PROGRAM, *arguments]
        variables = {"PYTHONHASHSEED": str(len(seeds) + 7), "PYTHONPATH": os.pathsep.join(sys.path)}
        child = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        if child.returncode:
            raise _Unfit(f"it fails in a new process: {child.stderr.strip().splitlines()[-1]}")
        if child.stdout.split()[-len(seeds) :] != fingerprints:  # The environment may print too.
            raise _Unfit("a seed gives another episode in a new process; avoid hash() and sets")
        return "ok", f"{len(seeds)} seeds repeat, here and in a new process"

    def junk(self, env: Env) -> tuple[Status, str]:
        wins = 0
        for action in JUNK:
            env.reset(seed=_FIRST_SEED)
            shown = ascii(action[:20])
            try:
                wins += _step(env, action).won
            except _Unfit:
                raise
            except Exception as error:
                raise _Unfit(f"step({shown}) raises {type(error).__name__}: {error}") from error
        if wins > len(JUNK) // 4:
            detail = f"{wins} of {len(JUNK)} odd actions win at once"
            if any(map(self._settings.options.get, ("reward_function", "rewards"))):
                detail += (
                    ". Any score above 0 counts as a win, unless a reward function returns a dict "
                    "with 'acc' beside 'score'"
                )
            raise _Unfit(detail)
        return "ok", f"{len(JUNK)} odd actions are ordinary steps"

    def rewards(self, env: Env) -> tuple[Status, str]:
        returns = []
        for seed in self._seeds():
            env.reset(seed=seed)
            returns.append(0.0)
            for _ in range(self._settings.max_actions):
                step = _step(env, self._any_action(env))
                returns[-1] += step.reward
                if step.over:
                    break
        return "ok", f"finite; random play returns {min(returns):g} to {max(returns):g}"

    def tools(self, env: Env) -> tuple[Status, str]:
        env.reset(seed=_FIRST_SEED)
        functions = [tool["function"] for tool in _tools(env)]
        for function in functions:
            name, arguments = function["name"], _example_arguments(function.get("parameters") or {})
            env.reset(seed=_FIRST_SEED)
            result, *_, info = env.step(write_call(name, arguments))
            if not info.get("effective", True):
                return "warning", f"{name} answers {json.dumps(arguments)} with {result[:200]!r}"
        return ("ok", "each answers a simple call") if functions else ("skipped", "it has none")

    def oracle(self, env: Env) -> tuple[Status, str]:
        wins = 0
        lengths = []
        for seed in self._seeds():
            env.reset(seed=seed)
            plan = getattr(env.unwrapped, "solve", lambda: None)()
            if plan is None:
                continue
            won, length = self._play_oracle(env, plan)
            if not won and getattr(env.unwrapped, "deterministic", True):
                raise _Unfit(_why_the_oracle_lost(env, seed))
            wins += won
            lengths.append(length)
        if not lengths:
            return "skipped", "there is no solve(), so no warm start and no oracle baseline"
        detail = f"it wins {wins} of {len(lengths)}"
        budget = self._settings.max_actions
        if too_long := sum(length > budget for length in lengths):
            return "warning", f"{detail}, but {too_long} need more than max_actions={budget}"
        return "ok", detail

    def tests(self, env: Env) -> tuple[Status, str]:
        code = tests_programs(env)
        assert code is not None
        tasks = set()
        for seed in self._seeds():
            env.reset(seed=seed)
            tasks.add(code.task.id)
            for name, program in IDLE_PROGRAMS.items():
                if code.test(program).share == 1:
                    raise _Unfit(f"{name} passes the tests of {code.task.place or f'seed {seed}'}")
        return "ok", f"an empty program fails each of {len(tasks)} tasks"

    def splits(self, env: Env) -> tuple[Status, str]:
        if not self._pool.has_splits:
            return "skipped", "it has too few tasks to hold any out"
        train = self._task_names("train")
        held_out = self._task_names("val") | self._task_names("test")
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
            action = self._any_action(env)
            start = time.perf_counter()
            env.step(action)
            steps.append(time.perf_counter() - start)
        detail = f"reset {median(resets) * 1e3:.3g} ms, step {median(steps) * 1e3:.3g} ms"
        if median(steps) > _SLOW_STEP_SECONDS and not self._pool.threaded:
            return "warning", f"{detail}; set blocking = True if it waits for something"
        return "ok", detail

    def _play_oracle(self, env: Env, plan: Sequence[str]) -> tuple[bool, int]:
        """Whether it won, and after how many actions. As in a rollout, each turn asks it anew."""
        has_tools = getattr(env.unwrapped, "tools", None) is not None
        per_turn = 1 if has_tools else self._actions_per_turn
        most = max(len(plan), self._settings.max_actions)
        length = 0
        while plan and length < most:
            for action in plan[:per_turn]:
                length += 1
                if (step := _step(env, action)).over:
                    return step.won, length
            plan = getattr(env.unwrapped, "solve", lambda: None)() or ()
        return False, length

    def _task_names(self, split: Split) -> set[object]:
        # If the environment takes no split, only the seeds keep the splits apart.
        offset = 0 if self._pool.takes_split else ("train", "val", "test").index(split) * 10**6
        names = set()
        with closing(EnvPool(self._tag, self._settings, split).acquire()) as env:
            for seed in self._seeds(times=4):
                observation, info = env.reset(seed=seed + offset)
                names.add(info.get("task_id") or observation)
        return names

    def _seeds(self, times: int = 1) -> Iterator[int]:
        deadline = time.monotonic() + _SAMPLING_SECONDS
        for number in range(times * self._episodes):
            if number and time.monotonic() > deadline:
                return
            yield _FIRST_SEED + number

    def _any_action(self, env: Env) -> str:
        return self._rng.choice(list(getattr(env.unwrapped, "actions", None) or ("look", "1")))


class _Step(NamedTuple):
    reward: float
    over: bool
    won: bool


def _step(env: Env, action: str) -> _Step:
    observation, reward, terminated, truncated, info = step_as_listed(env, action)
    if not isinstance(observation, str):
        raise _Unfit(f"step({action[:20]!a}) gives a {type(observation).__name__}, not text")
    if not math.isfinite(reward):
        raise _Unfit(f"step({action[:20]!a}) gives the reward {reward}")
    over = bool(terminated or truncated)
    return _Step(float(reward), over, won=over and bool(info.get("success")))


def _why_the_oracle_lost(env: Env, seed: int) -> str:
    if code := tests_programs(env):
        failure = code.test(code.reference_program()).failure
        return f"the reference solution of {code.task.place} fails its tests: {failure}"
    return (
        f"solve() does not end in info['success'] with seed {seed}. It is called anew in each turn, "
        "so it must plan from the current state"
    )


def _tools(env: Env) -> Iterable[dict[str, Any]]:
    return getattr(env.unwrapped, "tools", None) or ()


def _example_arguments(parameters: dict[str, Any]) -> dict[str, Any]:
    types = {name: entry.get("type") for name, entry in parameters.get("properties", {}).items()}
    required = parameters.get("required") or ()
    return {name: _EXAMPLE_VALUES.get(str(types.get(name)), "1") for name in required}


def _fingerprint(env: Env, seed: int) -> str:
    """A hash of the task and of its first three steps."""
    observation, info = env.reset(seed=seed)
    seen: list[Any] = [observation, info.get("task_id")]
    for _ in range(3):
        action = next(iter(getattr(env.unwrapped, "actions", None) or ["look"]))
        observation, reward, terminated, truncated, info = env.step(action)
        seen += [observation, reward, terminated, truncated]
        if terminated or truncated:
            break
    return task_id(ascii(seen))


def _print_fingerprints() -> None:
    """The part of the seeding check that runs in a new process."""
    tag, settings, custom, *seeds = sys.argv[1:]
    with UserCode().active() as user_code:
        user_code.set_custom(json.loads(custom))
        env = EnvPool(tag, EnvSettings.model_validate_json(settings), "train").acquire()
        print(*[_fingerprint(env, int(seed)) for seed in seeds])
