"""`ragenv eval`"""

import argparse
import contextlib
import dataclasses
import json
import re
import sys
from pathlib import Path

from ragenv.cli.arguments import ENV_HELP, add_settings, at_least
from ragenv.errors import UsageError
from ragenv.evaluation import printing, scores
from ragenv.evaluation.api import public_url
from ragenv.evaluation.baselines import POLICIES
from ragenv.evaluation.evaluate import Contestant, Evaluation, local_models
from ragenv.evaluation.formats import settings_beside, settings_for
from ragenv.evaluation.report import write_report
from ragenv.evaluation.results import PLAN, read_played
from ragenv.rollout import Episode
from ragenv.splits import task_id

_UNTRAINED = "untrained"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--env", metavar="NAME", help=f"{ENV_HELP} (default: what the model was trained on)")
    add(
        "--model",
        metavar="M",
        help="a run folder, a model's folder or hub name, or its name at the API",
    )
    add(
        "--api-base", metavar="URL", help="an OpenAI-compatible endpoint; its key is OPENAI_API_KEY"
    )
    add("--policy", choices=POLICIES, help="play without a model")
    add(
        "--episodes",
        metavar="N",
        type=at_least(1),
        default=256,
        help="tasks to play (default: 256)",
    )
    add(
        "--samples", metavar="K", type=at_least(1), default=1, help="episodes per task (default: 1)"
    )
    add("--split", choices=["train", "val", "test"], default="test", help="(default: test)")
    add("--temperature", metavar="T", type=float, default=0.5, help="0 is greedy (default: 0.5)")
    add("--seed", metavar="N", type=at_least(0), default=0, help="of the sampling (default: 0)")
    add("--out", metavar="DIR", type=Path, help="where episodes are kept (default: under runs/)")
    add(
        "--against",
        metavar="X",
        help=f"compare in pairs with a result's folder, a model, or {_UNTRAINED}",
    )
    add("--compare", metavar="DIR", type=Path, nargs=2, help="only compare two earlier results")
    add("--no-baselines", action="store_true", help="leave out random, blind and oracle")
    add("--json", action="store_true", help="print one JSON object")
    add("--engine", choices=["auto", "torch", "vllm"], default="auto", help="for a local model")
    add(
        "--dtype", choices=["auto", "float32", "bfloat16"], default="auto", help="for a local model"
    )
    add(
        "--concurrency",
        metavar="N",
        type=at_least(1),
        default=8,
        help="API requests at once (default: 8)",
    )
    add(
        "--timeout",
        metavar="S",
        type=at_least(1),
        default=120,
        help="per API request (default: 120)",
    )
    add("--retries", metavar="N", type=at_least(0), default=5, help="per API request (default: 5)")
    add_settings(parser)


def run(args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # An environment or an engine may print.
        result, text = _compare(*args.compare) if args.compare else _evaluate(args)
    print(json.dumps(result) if args.json else "\n".join(text))
    return 0


def _compare(first: Path, second: Path) -> tuple[scores.Figures, list[str]]:
    paired = scores.paired(*(list(read_played(folder).values()) for folder in (first, second)))
    return paired, [printing.comparison(paired, str(first), str(second))]


def _evaluate(args: argparse.Namespace) -> tuple[scores.Figures, list[str]]:
    player = _player(args)
    settings = settings_for(player, args.env, args.overrides, args.config, args.profile)
    api = {"concurrency": args.concurrency, "seconds": args.timeout, "retries": args.retries}
    evaluation = Evaluation(
        settings,
        player,
        args.split,
        args.episodes,
        args.samples,
        args.seed,
        not args.no_baselines,
        api,
    )
    rival = _rival(args.against, player) if args.against else None
    folders = [args.out.expanduser() if args.out else _default_out(evaluation)]
    result, episodes = evaluation.run(folders[0])
    text = list(printing.lines(result))
    if rival is not None:
        others: list[Episode]
        if isinstance(rival, Path):
            folders.append(rival)
            others = list(read_played(rival).values())
        else:
            if not args.profile:
                settings = settings_beside(settings, rival, args.overrides, args.config)
            second = dataclasses.replace(
                evaluation, settings=settings, player=rival, baselines=False
            )
            folders.append(_default_out(second))
            result["against"], others = second.run(folders[1])
            text += printing.lines(result["against"])
        result["paired"] = scores.paired(episodes, others)
        text.append(printing.comparison(result["paired"], player.name, args.against))
    if folders[0] is not None:
        text.append(f"The episodes are in {write_report([folder for folder in folders if folder])}")
    return result, text


def _player(args: argparse.Namespace) -> Contestant:
    if bool(args.policy) == bool(args.model) or (args.api_base and not args.model):
        raise UsageError("Say who plays: --model M, --api-base URL --model NAME, or --policy.")
    if not 0 <= args.temperature < float("inf"):
        raise UsageError("--temperature must be 0 or more.")
    if args.policy:
        return Contestant(policy=args.policy)
    if args.api_base:
        return Contestant(None, args.model, public_url(args.api_base), args.temperature)
    return Contestant(
        None, args.model, None, args.temperature, {"engine": args.engine, "dtype": args.dtype}
    )


def _rival(name: str, player: Contestant) -> Contestant | Path:
    if (Path(name).expanduser() / PLAN).is_file():
        return Path(name).expanduser()
    if name in POLICIES:
        return Contestant(policy=name)
    if name != _UNTRAINED:
        return dataclasses.replace(player, policy=None, model=name)
    if not player.local or (stored := local_models().prompt_format(player.model)) is None:
        raise UsageError(f"--against {_UNTRAINED} needs a --model that ragenv trained.")
    base = dict(stored["base"])
    return dataclasses.replace(player, model=base.pop("name"), local={**player.local, **base})


def _default_out(evaluation: Evaluation) -> Path | None:
    """The same evaluation finds the same folder. A policy costs nothing to play again."""
    if evaluation.player.policy:
        return None
    words = (
        "+".join(evaluation.settings.envs),
        Path(evaluation.player.name).name,
        task_id(json.dumps(evaluation.plan()))[:6],
    )
    return Path("runs", "eval-" + "-".join(re.sub(r"[^\w.+-]", "_", word) for word in words))
