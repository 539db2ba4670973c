"""Arguments that several commands take."""

import argparse
from collections.abc import Callable
from pathlib import Path

from ragenv.config.loader import parse_overrides
from ragenv.config.presets import PlaySettings, play_settings
from ragenv.user.code import current_user_code

ENV_HELP = "a preset, a standard tag, a Gymnasium id, or a class such as file.py:MyEnv"


def add_env(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help=ENV_HELP)
    add_settings(parser)


def add_own_task(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--agent", metavar="FILE.py:NAME", help="your own agent: a function of a task and a client")
    add("--agent-command", metavar="COMMAND", help="your own agent: a program in any language")
    add("--dataset", metavar="FILE", help="the tasks, for an agent or for --env qa")


def add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", type=Path, help="a YAML file of settings")
    add("--profile", metavar="NAME", help="take the prompt format of gpu (default) or laptop")
    add("overrides", nargs="*", default=[], metavar="key=value", help="such as options.size=8")


def settings_of(args: argparse.Namespace) -> PlaySettings:
    """The settings that the arguments stand for. The user's code gets their `custom` part."""
    given = parse_overrides(args.overrides)
    settings = play_settings(args.env, given, config=args.config, profile=args.profile or "gpu")
    current_user_code().set_custom(settings.custom)
    return settings


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return integer
