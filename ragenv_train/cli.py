"""`python -m ragenv_train`, a thin layer over `ragenv_train.train`."""

import argparse
from collections.abc import Sequence

from ragenv.config.flags import add_flags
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
        epilog="Later wins: profile, task, recipe, --config, flags, overrides.",
        allow_abbrev=False,
    )
    add_flags(parser, train)
    parser.add_argument(
        "--self-test",
        action="store_true",
        default=argparse.SUPPRESS,  # It is no keyword of `train`.
        help="check that training works on this machine, with no download",
    )
    return parser
