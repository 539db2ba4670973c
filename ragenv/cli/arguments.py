"""Arguments that several commands take."""

import argparse
from collections.abc import Callable
from pathlib import Path

from ragenv.config.presets import PlaySettings, play_settings

ENV_HELP = "a preset, a standard tag, or a Gymnasium id such as my_module:MyEnv-v0"


def add_env(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help=ENV_HELP)
    add_settings(parser)


def add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", type=Path, help="a YAML file of settings")
    add("--profile", metavar="NAME", help="take the prompt format of gpu (default) or laptop")
    add("overrides", nargs="*", default=[], metavar="key=value", help="such as options.size=8")


def settings_of(args: argparse.Namespace) -> PlaySettings:
    return play_settings(
        args.env, args.overrides, config=args.config, profile=args.profile or "gpu"
    )


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return integer
