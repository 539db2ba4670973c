"""`python -m ragenv_train`, a thin layer over `ragenv_train.train`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ragenv.cli.arguments import add_own_task
from ragenv.config.loader import parse_overrides
from ragenv.console.command import run_command
from ragenv_train import _require_packages, self_test, train


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags = vars(parser.parse_intermixed_args(argv))
    if flags.pop("self_test", False):
        if flags != vars(parser.parse_args([])):
            parser.error("--self-test takes no other arguments")
        return run_command(_self_test)

    def run() -> int:
        settings = parse_overrides(flags.pop("overrides"))
        print(train(**flags, settings=settings).summary)
        return 0

    return run_command(run)


def _self_test() -> int:
    _require_packages()
    return self_test.run_checks()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m ragenv_train",
        description="Train a language model as a multi-turn agent.",
        epilog="Later wins: profile, preset, --config, flags, overrides.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--env", metavar="NAME", help="a preset such as sokoban, a Gymnasium id, or file.py:MyEnv")
    add_own_task(parser)
    add("--model", metavar="M", help="a Hugging Face name, a local folder, or tiny")
    add(
        "--config", metavar="FILE", type=Path, help="settings: YAML, another trainer's too, or TOML"
    )
    add("--profile", metavar="NAME", help="gpu, laptop or tiny (default: by model and machine)")
    add("--steps", metavar="N", type=int, help="rounds of sampling and updating")
    add("--seed", metavar="N", type=int, help="the run's seed (default: 0)")
    add("--out", metavar="DIR", help="the run folder (default: runs/<env>-<model>-<seed>)")
    add("--save-every", metavar="N", type=int, help="steps between checkpoints")
    add("--workers", metavar="N", type=int, help="learner processes, one per GPU, on Ray")
    add("--dtype", choices=["auto", "float32", "bfloat16"], help="the type of matrix products")
    add("--dry-run", action="store_true", help="print the resolved settings and stop")
    add(
        "--self-test",
        action="store_true",
        default=argparse.SUPPRESS,  # It is no keyword of `train`.
        help="check that training works on this machine, with no download",
    )
    add("overrides", nargs="*", default=[], metavar="key=value", help="such as actor.lr=1e-5")
    return parser
