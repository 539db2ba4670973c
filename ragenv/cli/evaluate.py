"""`ragenv eval`"""

import argparse
import contextlib
import json
import sys
from pathlib import Path

from ragenv.cli.arguments import ENV_HELP, add_own_task, add_settings, at_least
from ragenv.config.api_model import OPENAI_KEY
from ragenv.config.loader import parse_overrides
from ragenv.console.command import interrupted_by_sigterm
from ragenv.errors import UsageError
from ragenv.evaluation import printing, scores
from ragenv.evaluation.baselines import POLICIES
from ragenv.evaluation.entry import UNTRAINED, evaluate
from ragenv.evaluation.results import read_played


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--env", metavar="NAME", help=f"{ENV_HELP} (default: what the model was trained on)")
    add_own_task(parser)
    add(
        "--model",
        metavar="M",
        help="a run's, checkpoint's or model's folder, a hub name, or a name at the API",
    )
    _add_api_flags(parser)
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
        help=f"compare in pairs with a result's folder, a model, or {UNTRAINED}",
    )
    add("--compare", metavar="DIR", type=Path, nargs=2, help="only compare two earlier results")
    add("--no-baselines", action="store_true", help="leave out random, blind, lookup and oracle")
    add(
        "--lookup-tasks",
        metavar="N",
        type=at_least(1),
        help="training tasks in the lookup table (default: 2000, or 12 if they are slow)",
    )
    add("--json", action="store_true", help="print one JSON object")
    add("--engine", choices=["auto", "torch", "vllm"], default="auto", help="for a local model")
    add(
        "--dtype", choices=["auto", "float32", "bfloat16"], default="auto", help="for a local model"
    )
    add_settings(parser)


def _add_api_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a model behind an API").add_argument
    add("--api-base", metavar="URL", help="an OpenAI-compatible endpoint")
    add(
        "--key-variable",
        metavar="NAME",
        default=OPENAI_KEY,
        help=f"the environment variable that holds its key (default: {OPENAI_KEY}, which is sent "
        "only to OpenAI or to OPENAI_BASE_URL)",
    )
    add(
        "--request",
        metavar="FIELD=VALUE",
        action="append",
        default=[],
        help="set a field of each request, or remove it with null; may be repeated",
    )
    add(
        "--concurrency",
        metavar="N",
        type=at_least(1),
        default=8,
        help="requests at once (default: 8)",
    )
    add("--timeout", metavar="S", type=at_least(1), default=120, help="per request (default: 120)")
    add("--retries", metavar="N", type=at_least(0), default=5, help="per request (default: 5)")


def run(args: argparse.Namespace) -> int:
    # An environment or an engine may print.
    with interrupted_by_sigterm(), contextlib.redirect_stdout(sys.stderr):
        figures, text = _compare(*args.compare) if args.compare else _evaluate(args)
    print(json.dumps(figures) if args.json else text)
    return 0


def _compare(first: Path, second: Path) -> tuple[scores.Figures, str]:
    if any((folder / "metrics.jsonl").is_file() for folder in (first, second)):
        raise UsageError(
            "--compare takes the folders of two evaluations, not of runs. To compare two runs' "
            f"models, use: ragenv eval --model {first} --against {second}"
        )
    paired = scores.paired(list(read_played(first).values()), list(read_played(second).values()))
    return paired, printing.comparison(paired, str(first), str(second))


def _evaluate(args: argparse.Namespace) -> tuple[scores.Figures, str]:
    keywords = dict(vars(args))
    del keywords["compare"], keywords["json"]
    keywords["baselines"] = not keywords.pop("no_baselines")
    keywords["settings"] = parse_overrides(keywords.pop("overrides"))
    keywords["request"] = parse_overrides(args.request)
    result = evaluate(**keywords)
    return result.metrics, result.summary
