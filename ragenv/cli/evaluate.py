"""`ragenv eval`"""

import argparse
import contextlib
import json
import sys
from pathlib import Path

from ragenv.config.flags import add_flags
from ragenv.config.loader import parse_overrides
from ragenv.console.command import interrupted_by_sigterm
from ragenv.errors import UsageError
from ragenv.evaluation import printing, scores
from ragenv.evaluation.entry import evaluate
from ragenv.evaluation.results import read_played


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, evaluate)
    add = parser.add_argument
    about = "set a field of each request to the API, or remove it with null; may be repeated"
    add("--request", metavar="FIELD=VALUE", action="append", default=[], help=about)
    add("--compare", metavar="DIR", type=Path, nargs=2, help="only compare two earlier results")
    add("--json", action="store_true", help="print one JSON object")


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
    keywords["settings"] = parse_overrides(keywords.pop("overrides"))
    keywords["request"] = parse_overrides(args.request)
    result = evaluate(**keywords)
    return result.metrics, result.summary
