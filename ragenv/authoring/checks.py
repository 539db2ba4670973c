"""Checks whether an environment is fit to train on."""

import dataclasses
import json
import os
import random
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

from gymnasium.utils.env_checker import check_env

from ragenv.authoring.references import IDLE_PROGRAMS, grades_programs
from ragenv.authoring.terminal_tasks import Trial, try_folder, try_task
from ragenv.chat.calls import write_call
from ragenv.config import EnvSettings, TurnSettings
from ragenv.console.progress import progress
from ragenv.core import TextEnv
from ragenv.envs.terminal.env import TerminalEnv
from ragenv.errors import UsageError, first_line
from ragenv.rollout.contract import BadResult
from ragenv.rollout.episode import Ending
from ragenv.rollout.game import Game
from ragenv.rollout.pool import EnvPool
from ragenv.runtime.threads import start_thread
from ragenv.splits import SPLITS, Split, task_id
from ragenv.user.code import UserCode, current_user_code

JUNK = (
    "", " ", "\n", "\0", "\\", "😀 √", "x" * 5000, "0", "-1", "9" * 400, "9**9**9**9", "{", "[]",
    '{"name": "nothing", "arguments": [3]}', "<|im_end|>", "\ud800", "quit", "a\nb", "%s {0}",
)  # fmt: skip

_CHECKS = ("gymnasium", "text", "seeding", "junk", "rewards", "tools", "oracle", "splits", "speed")
_FIRST_SEED = 1000
_SAMPLING_SECONDS = 10.0
_EPISODES_OF_ONE_CHECK = 20
_SLOW_STEP_SECONDS = 0.02
_ROUNDING = 1e-6
_EXAMPLE_VALUES = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}
_PROVEN = "the solution earns 1 and doing nothing earns 0"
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
    """Each check tries up to `episodes` tasks on a new environment, and has `seconds` to finish.

    A folder of terminal tasks is first tried whole, within the tasks' own time limits.
    """
    with (
        progress("Making the environment"),
        closing(EnvPool(tag, settings, "train")) as pool,
        pool.borrow() as env,
    ):
        names = [*_CHECKS, "tests"] if grades_programs(env) else [*_CHECKS]
        is_terminal = isinstance(env, TerminalEnv)
    turn = turn or TurnSettings()
    if is_terminal and settings.options.get("tasks"):
        trials = yield from _check_folder(tag, settings, turn)
        if any(map(_is_failure, trials)):
            yield Finding("others", "skipped", "mend those tasks, or name them in options.exclude")
            return
        seconds += _EPISODES_OF_ONE_CHECK * max(trial.seconds for trial in trials)
    elif is_terminal:
        names.append("tasks")
    for number, name in enumerate(names, start=1):
        status: Status
        try:
            with progress(f"Check {number}/{len(names)}: {name}"):
                work = start_thread(_Checker(tag, settings, episodes, turn).run, name)
                status, detail = work.result(seconds)
        except (_Unfit, BadResult, UsageError) as error:
            status, detail = "failed", str(error)
        except Exception as error:
            status, detail = "failed", f"{type(error).__name__}: {first_line(error)}"
            if isinstance(error, TimeoutError) and not str(error):
                detail = f"it did not finish in {seconds:g} s"
        yield Finding(name, status, detail)


def _check_folder(
    tag: str, settings: EnvSettings, turn: TurnSettings
) -> Generator[Finding, None, list[Trial]]:
    """A finding for each task that fails, as soon as it does, and then those for all the others."""
    trials = []
    for trial in try_folder(tag, settings, turn):
        trials.append(trial)
        if _is_failure(trial):
            detail = trial.detail.replace("\n", "\n    ")
            yield Finding("tasks", "failed", f"{trial.name} {trial.verdict}: {detail}")
        elif trial.detail:
            risk = "Unless the model is to supply that, it cannot be won"
            yield Finding("tasks", "warning", f"{trial.name}: {trial.detail}. {risk}")
    if names := [trial.name for trial in trials if trial.verdict == "has no solution"]:
        detail = f"doing nothing earns 0, but there is no solution to try: {', '.join(names)}"
        yield Finding("tasks", "warning", detail)
    if proven := sum(trial.verdict == "is proven" for trial in trials):
        yield Finding("tasks", "ok", f"{_PROVEN} in {proven:,} of {len(trials):,} tasks")
    return trials


def _is_failure(trial: Trial) -> bool:
    return trial.verdict not in ("is proven", "has no solution")


class _Checker:
    """Has a method for each check, which returns a status and a detail."""

    def __init__(self, tag: str, settings: EnvSettings, episodes: int, turn: TurnSettings) -> None:
        self._tag, self._settings, self._episodes, self._turn = tag, settings, episodes, turn
        self._rng = random.Random(0)
        self._has_model_user = isinstance(settings.simulated_user, dict)
        """Few servers repeat a reply exactly, even with a seed, so no check asks that of the user's."""

    def run(self, name: str) -> tuple[Status, str]:
        method: Callable[[Game], tuple[Status, str]] = getattr(self, name)
        self._pool = pool = EnvPool(self._tag, self._settings, "train")
        with closing(pool), closing(Game.stepwise(pool, self._turn)) as game:
            return method(game)

    def gymnasium(self, _: Game) -> tuple[Status, str]:
        with self._pool.borrow() as env, warnings.catch_warnings(action="ignore"):
            if self._has_model_user and env.spec:
                env.spec = dataclasses.replace(env.spec, nondeterministic=True)
            check_env(env.unwrapped, skip_render_check=True)
        return "ok", "check_env passes"

    def text(self, game: Game) -> tuple[Status, str]:
        game.reset(_FIRST_SEED)  # It refuses observations and instructions in any other form.
        actions = game.env.actions
        if actions is not None and (
            isinstance(actions, str) or not all(isinstance(a, str) and a.strip() for a in actions)
        ):
            raise _Unfit("actions must be a list of strings, none of them blank")
        if not all("name" in tool.get("function", {}) for tool in game.env.tools or ()):
            raise _Unfit("each of tools must be an OpenAI function schema")
        present = {"instructions": game.env.instructions, "info['task_id']": game.task_id}
        if missing := [name for name in present if not present[name]]:
            return "warning", f"there is no {' and no '.join(missing)}"
        return "ok", "text and images" if game.new_images else "all text"

    def seeding(self, game: Game) -> tuple[Status, str]:
        if self._has_model_user:
            return "skipped", "episodes repeat only as far as the user's server honours a seed"
        seeds = range(_FIRST_SEED, _FIRST_SEED + min(self._episodes, 5))
        fingerprints = [_fingerprint(game, seed) for seed in seeds]
        backwards = [_fingerprint(game, seed) for seed in reversed(seeds)]
        if fingerprints != backwards[::-1]:
            raise _Unfit("a seed gives another episode the second time; use only self.np_random")
        custom = json.dumps(current_user_code().custom, default=dict)
        settings = [self._settings.model_dump_json(), self._turn.model_dump_json(), custom]
        arguments = [self._tag, *settings, *map(str, seeds)]
        command = [sys.executable, "-c", _CHILD_PROGRAM, *arguments]
        variables = {"PYTHONHASHSEED": str(len(seeds) + 7), "PYTHONPATH": os.pathsep.join(sys.path)}
        child = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        if child.returncode:
            cause = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
            raise _Unfit(f"it fails in a new process: {cause}")
        if child.stdout.split()[-len(seeds) :] != fingerprints:  # The environment may print too.
            raise _Unfit("a seed gives another episode in a new process; avoid hash() and sets")
        return "ok", f"{len(seeds)} seeds repeat, here and in a new process"

    def junk(self, game: Game) -> tuple[Status, str]:
        wins = 0
        # A request that must be refused is won by doing nothing, so one task would say little.
        has_user = bool(self._settings.simulated_user)
        for number, action in enumerate(JUNK):
            game.reset(_FIRST_SEED + number * has_user)
            try:
                game.step(action)
            except BadResult:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise _Unfit(f"step({action[:20]!a}) raises {cause}") from error
            wins += game.success
        if has_user and len(JUNK) // 4 < wins <= len(JUNK) // 2:
            return "warning", f"{wins} of {len(JUNK)} tasks are won by doing nothing"
        if wins > len(JUNK) // 4:
            detail = f"{wins} of {len(JUNK)} odd actions win at once"
            if any(map(self._settings.options.get, ("reward_function", "rewards"))):
                detail += (
                    ". Any score above 0 counts as a win, unless a reward function returns a dict "
                    "with 'acc' beside 'score'"
                )
            raise _Unfit(detail)
        return "ok", f"{len(JUNK)} odd actions are ordinary steps"

    def rewards(self, game: Game) -> tuple[Status, str]:
        returns, of_ordinary_moves = [], []
        for seed in self._seeds():
            game.reset(seed)
            returns.append(0.0)
            while not game.ending:
                returns[-1] += game.act(self._any_action(game))
                if game.outcome.valid and game.ending is not Ending.TERMINATED:
                    of_ordinary_moves.append(game.outcome.reward)
        detail = f"finite; random play returns {min(returns):g} to {max(returns):g}"
        cost = -median(of_ordinary_moves or [0])
        if cost > game.env.move_cost + _ROUNDING and game.rules.idle_penalty is None:
            return "warning", (
                f"{detail}. An ordinary move costs {cost:g}, so a model may learn to make none. "
                f"Declare move_cost = {cost:g} in the environment"
            )
        return "ok", detail

    def tools(self, game: Game) -> tuple[Status, str]:
        game.reset(_FIRST_SEED)
        functions = [tool["function"] for tool in game.env.tools or ()]
        for function in functions:
            name, arguments = function["name"], _example_arguments(function.get("parameters") or {})
            game.reset(_FIRST_SEED)
            game.step(write_call(name, arguments))
            if not game.info.get("effective", True):
                result = game.observation[:200]
                return "warning", f"{name} answers {json.dumps(arguments)} with {result!r}"
        return ("ok", "each answers a simple call") if functions else ("skipped", "it has none")

    def oracle(self, _: Game) -> tuple[Status, str]:
        wins, too_long, returns = 0, 0, []
        with closing(Game(self._pool, self._turn.updated(self._settings.turn))) as game:
            for seed in self._seeds():
                game.reset(seed)
                if (plan := game.solve()) is None:
                    continue
                returns.append(_play_oracle(game, plan))
                if game.ending in (Ending.ACTION_LIMIT, Ending.TURN_LIMIT):
                    game.reset(seed)  # Does it win if it has room for its whole plan?
                    game.actions_left = game.turns_left = len(plan)
                    _play_oracle(game, plan)
                    too_long += game.success
                if not game.success and game.env.deterministic:
                    raise _Unfit(_why_the_oracle_lost(game.env, seed))
                wins += game.success
        if not returns:
            return "skipped", "there is no solve(), so no warm start and no oracle baseline"
        detail = f"it wins {wins} of {len(returns)}, with a mean return of {fmean(returns):g}"
        if too_long:
            limits = (
                f"max_actions={self._settings.max_actions} and max_turns={game.rules.max_turns}"
            )
            return "warning", f"{detail}, but {too_long} need more than {limits}"
        return "ok", detail

    def tests(self, game: Game) -> tuple[Status, str]:
        tasks = set()
        for seed in self._seeds():
            game.reset(seed)
            env = game.env
            assert grades_programs(env)
            tasks.add(game.task_id)
            for name, program in IDLE_PROGRAMS.items():
                if env.test(program).share == 1:
                    raise _Unfit(f"{name} passes the tests of {env.task.place or f'seed {seed}'}")
        return "ok", f"an empty program fails each of {len(tasks)} tasks"

    def tasks(self, game: Game) -> tuple[Status, str]:
        count = 0
        for seed in self._seeds():
            if _is_failure(trial := try_task(game, seed)):
                raise _Unfit(f"{trial.name}, with seed {seed}, {trial.verdict}: {trial.detail}")
            count += 1
        return "ok", f"{_PROVEN} in each of {count} tasks"

    def splits(self, _: Game) -> tuple[Status, str]:
        if not self._pool.has_splits:
            return "skipped", "it has too few tasks to hold any out"
        train = self._task_names("train")
        held_out = self._task_names("val") | self._task_names("test")
        shared = len(train & held_out)
        detail = f"{shared} of {len(held_out)} held-out tasks are among {len(train)} for training"
        if self._pool.takes_split:
            return "failed" if shared else "ok", detail
        return "warning", f"it takes no split argument; {detail}"

    def speed(self, game: Game) -> tuple[Status, str]:
        resets, steps = [], []
        for seed in self._seeds():
            start = time.perf_counter()
            game.reset(seed + 10**6)  # One that no earlier check has left in a cache.
            resets.append(time.perf_counter() - start)
            action = self._any_action(game)
            start = time.perf_counter()
            game.step(action)
            steps.append(time.perf_counter() - start)
        detail = f"reset {median(resets) * 1e3:.3g} ms, step {median(steps) * 1e3:.3g} ms"
        if median(steps) > _SLOW_STEP_SECONDS and not self._pool.threaded:
            return "warning", f"{detail}; set blocking = True if it waits for something"
        return "ok", detail

    def _task_names(self, split: Split) -> set[object]:
        # If the environment takes no split, only the seeds keep the splits apart.
        offset = 0 if self._pool.takes_split else SPLITS.index(split) * 10**6
        names: set[object] = set()
        pool = EnvPool(self._tag, self._settings, split)
        with closing(pool), closing(Game.stepwise(pool, self._turn)) as game:
            for seed in self._seeds(times=4):
                game.reset(seed + offset)
                names.add(game.task_id or game.observation)
        return names

    def _seeds(self, times: int = 1) -> Iterator[int]:
        deadline = time.monotonic() + _SAMPLING_SECONDS
        for number in range(times * self._episodes):
            if number and time.monotonic() > deadline:
                return
            yield _FIRST_SEED + number

    def _any_action(self, game: Game) -> str:
        return self._rng.choice(game.actions or ("look", "1"))


def _play_oracle(game: Game, plan: Sequence[str] | None) -> float:
    """The oracle's return. As in training, it is asked anew in each turn."""
    total = 0.0
    while plan:
        actions = game.portion(plan)
        outcome = game.play(actions, text="\n".join(actions))
        total += outcome.reward + outcome.penalty
        plan = None if game.ending else game.solve()
    return total + game.finish()


def _why_the_oracle_lost(env: TextEnv, seed: int) -> str:
    if grades_programs(env):
        failure = env.test(env.reference_program()).failure
        return f"the reference solution of {env.task.place} fails its tests: {failure}"
    return (
        f"solve() does not end in info['success'] with seed {seed}. It is called anew in each turn, "
        "so it must plan from the current state"
    )


def _example_arguments(parameters: dict[str, Any]) -> dict[str, Any]:
    types = {name: entry.get("type") for name, entry in parameters.get("properties", {}).items()}
    required = parameters.get("required") or ()
    return {name: _EXAMPLE_VALUES.get(str(types.get(name)), "1") for name in required}


def _fingerprint(game: Game, seed: int) -> str:
    """A hash of the task and of its first three steps."""
    game.reset(seed)
    seen: list[Any] = [game.observation, game.task_id]
    for _ in range(3):
        seen += [game.step((game.actions or ["look"])[0]), game.observation, game.ending]
        if game.ending:
            break
    return task_id(ascii(seen))


def _print_fingerprints() -> None:
    """The part of the seeding check that runs in a new process."""
    tag, settings, turn, custom, *seeds = sys.argv[1:]
    with UserCode().active() as user_code:
        user_code.set_custom(json.loads(custom))
        pool = EnvPool(tag, EnvSettings.model_validate_json(settings), "train")
        game = Game.stepwise(pool, TurnSettings.model_validate_json(turn))
        print(*[_fingerprint(game, int(seed)) for seed in seeds])
