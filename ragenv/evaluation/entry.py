"""`ragenv.evaluate`, on which the command `ragenv eval` is a thin layer."""

import dataclasses
import json
import math
import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ragenv.config.api_model import OPENAI_KEY
from ragenv.config.loader import Layer, merge
from ragenv.config.presets import path_argument, python_settings, task_arguments
from ragenv.config.validation import Settings
from ragenv.errors import UsageError
from ragenv.evaluation import printing, scores
from ragenv.evaluation.api import public_url
from ragenv.evaluation.baselines import POLICIES
from ragenv.evaluation.evaluate import Evaluation, PlayerSettings, local_models
from ragenv.evaluation.formats import settings_beside, settings_for
from ragenv.evaluation.report import write_report
from ragenv.evaluation.results import PLAN, read_played
from ragenv.rollout import Episode
from ragenv.runtime.threads import outside_event_loop
from ragenv.splits import Split, task_id
from ragenv.user.code import UserCode, current_user_code

UNTRAINED = "untrained"

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class EvaluationResult:
    """What `evaluate` returns."""

    metrics: dict[str, Any]
    """The object that `ragenv eval --json` prints."""
    episodes: list[Episode] = dataclasses.field(repr=False)
    report: Path | None
    """The HTML report. A `policy` has one only if `out` was given."""
    summary: str = dataclasses.field(repr=False)
    """The text that `ragenv eval` prints."""


class _Arguments(Settings):
    """The arguments of `evaluate` that have limits."""

    episodes: PositiveInt
    samples: PositiveInt
    split: Split
    seed: NonNegativeInt
    concurrency: PositiveInt
    timeout: PositiveFloat
    retries: NonNegativeInt
    lookup_tasks: int | None = Field(ge=1, le=1_000_000)


def evaluate(
    *,
    model: PathLike | None = None,
    env: str | type | None = None,
    agent: str | Callable[..., Any] | None = None,
    agent_command: str | Sequence[str] | None = None,
    dataset: PathLike | Mapping[str, Any] | None = None,
    api_base: str | None = None,
    key_variable: str | None = OPENAI_KEY,
    request: Mapping[str, Any] | None = None,
    policy: str | None = None,
    episodes: int = 256,
    samples: int = 1,
    split: Split = "test",
    temperature: float = 0.5,
    seed: int = 0,
    out: PathLike | None = None,
    against: PathLike | None = None,
    baselines: bool = True,
    lookup_tasks: int | None = None,
    engine: Literal["auto", "torch", "vllm"] = "auto",
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
    concurrency: int = 8,
    timeout: float = 120,
    retries: int = 5,
    config: PathLike | None = None,
    profile: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> EvaluationResult:
    """Score a model or a baseline on held-out tasks. The keywords are the flags of `ragenv eval`.

    `settings` takes dotted or nested keys. `env` may be an environment class.
    """
    limits = _Arguments.parse(
        {
            "episodes": episodes,
            "samples": samples,
            "split": split,
            "seed": seed,
            "concurrency": concurrency,
            "timeout": timeout,
            "retries": retries,
            "lookup_tasks": lookup_tasks,
        }
    )
    player = _player(model, api_base, policy, temperature, {"engine": engine, "dtype": dtype})
    if not api_base and (request or key_variable != OPENAI_KEY):
        raise UsageError("--key-variable and --request need --api-base.")
    api = {"concurrency": limits.concurrency, "seconds": timeout, "retries": limits.retries}
    config_file = Path(path_argument("config", config)) if config else None
    with UserCode().active() as user_code, outside_event_loop():
        env, task = task_arguments(env, agent, agent_command, dataset)
        env_name = None if env is None else str(user_code.as_data(env, "env"))
        given = merge([task, python_settings(settings)])
        evaluation = Evaluation(
            settings=settings_for(player, env_name, given, config_file, profile),
            player=player,
            split=limits.split,
            tasks=limits.episodes,
            samples=limits.samples,
            seed=limits.seed,
            baselines=baselines,
            lookup_tasks=limits.lookup_tasks,
            api={**api, "key_variable": key_variable, "request": dict(request or {})},
        )
        rival = None
        if against:
            rival = _rival(
                path_argument("against", against), evaluation, given, config_file, profile
            )
        folder = Path(path_argument("out", out)).expanduser() if out else _default_out(evaluation)
        return _play(evaluation, folder, rival, str(against))


def _play(
    evaluation: Evaluation, folder: Path | None, rival: Evaluation | Path | None, rival_name: str
) -> EvaluationResult:
    metrics, episodes = evaluation.run(folder)
    lines = list(printing.lines(metrics))
    rival_folder = None
    if isinstance(rival, Path):
        rival_folder = rival
        rival_episodes = list(read_played(rival).values())
    elif rival is not None:
        rival_folder = _default_out(rival)
        metrics["against"], rival_episodes = rival.run(rival_folder)
        lines += printing.lines(metrics["against"])
    if rival is not None:
        metrics["paired"] = scores.paired(episodes, rival_episodes)
        lines.append(printing.comparison(metrics["paired"], evaluation.player.name, rival_name))
    report = None
    if folder is not None:
        report = write_report([folder, rival_folder] if rival_folder else [folder])
        lines.append(f"The episodes are in {report}")
    return EvaluationResult(metrics, episodes, report, "\n".join(lines))


def _player(
    model: PathLike | None,
    api_base: str | None,
    policy: str | None,
    temperature: float,
    local: Mapping[str, str],
) -> PlayerSettings:
    if bool(policy) == bool(model) or (api_base and not model):
        raise UsageError("Say who plays: --model M, --api-base URL --model NAME, or --policy.")
    if not 0 <= temperature < math.inf:
        raise UsageError("--temperature must be 0 or more.")
    if not model:
        if policy not in POLICIES:
            raise UsageError(f"policy must be one of {', '.join(POLICIES)}, not {policy!r}.")
        return PlayerSettings(policy=policy)
    player = PlayerSettings(model=path_argument("model", model), temperature=temperature)
    if api_base:
        return dataclasses.replace(player, api_base=public_url(api_base))
    return dataclasses.replace(player, local=local)


def _rival(
    name: str, first: Evaluation, given: Layer, config: Path | None, profile: str | None
) -> Evaluation | Path:
    """What `against` names: the folder of an earlier evaluation, or a second one to play."""
    if (Path(name).expanduser() / PLAN).is_file():
        return Path(name).expanduser()
    if name in POLICIES:
        player = PlayerSettings(policy=name)
    elif name == UNTRAINED:
        player = _untrained(first.player)
    else:
        player = dataclasses.replace(first.player, policy=None, model=name)
    settings = first.settings if profile else settings_beside(first.settings, player, given, config)
    return dataclasses.replace(first, settings=settings, player=player, baselines=False)


def _untrained(player: PlayerSettings) -> PlayerSettings:
    stored = local_models().prompt_format(player.model) if player.local else None
    if stored is None:
        raise UsageError(f"--against {UNTRAINED} needs a --model that ragenv trained.")
    base = dict(stored["base"])
    return dataclasses.replace(player, model=base.pop("name"), local={**player.local, **base})


def _default_out(evaluation: Evaluation) -> Path | None:
    """The same evaluation finds the same folder. A policy costs nothing to play again."""
    if evaluation.player.policy:
        return None
    plan = json.dumps(evaluation.plan())
    # Nothing shows whether an object's or an agent's code has changed, so its episodes are not reused.
    has_objects = current_user_code().objects or '"__main__:' in plan
    may_have_changed = has_objects or evaluation.settings.has_own_agent
    digest = uuid.uuid4().hex if may_have_changed else task_id(plan)
    words = ("+".join(evaluation.settings.envs), Path(evaluation.player.name).name, digest[:6])
    return Path("runs", "eval-" + "-".join(re.sub(r"[^\w.+-]", "_", word) for word in words))
