"""Arguments that several commands take."""

import argparse
from collections.abc import Callable

from ragenv.config import flags
from ragenv.config.loader import parse_overrides
from ragenv.config.play import PlaySettings
from ragenv.config.resolve import play_settings
from ragenv.user.code import current_user_code


def add_env(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help=flags.ENV_HELP)
    add_settings(parser)


def add_settings(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser, play_settings)


def settings_of(args: argparse.Namespace) -> PlaySettings:
    """The settings that the arguments stand for. The user's code gets their `custom` part."""
    given = parse_overrides(args.overrides)
    settings = play_settings(
        args.env, given, config=args.config, profile=args.profile, recipe=args.recipe
    )
    current_user_code().set_custom(settings.custom)
    return settings


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return integer
