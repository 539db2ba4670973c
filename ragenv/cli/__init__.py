"""`python -m ragenv`. Each command is a module with `configure` and `run`."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence

from ragenv.console.command import run_command
from ragenv.user.code import UserCode

_COMMANDS = {
    "list": ("listing", "show or search the tasks, recipes, environments, games and levels"),
    "play": ("play", "play an environment in the terminal"),
    "check": ("check", "test whether an environment is fit to train on"),
    "eval": ("evaluate", "score a model or a baseline on held-out tasks"),
    "export": ("export", "write one of a run's checkpoints as a model"),
    "report": ("report", "write one HTML file about runs and evaluations"),
    "data": ("data", "write tasks and demonstrations to files"),
    "serve": ("serve", "offer tools, or an environment, over HTTP"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="ragenv",
        description="Text environments for language-model agents.",
        epilog="\n".join(f"  {name:<8}{about}" for name, (_, about) in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="one of those below")
    if arguments[:1] == ["--version"]:
        print(importlib.metadata.version("ragenv"))
        return 0
    name = parser.parse_args(arguments[:1] or ["--help"]).command
    module, about = _COMMANDS[name]
    command = importlib.import_module(f"ragenv.cli.{module}")
    parser = argparse.ArgumentParser(f"ragenv {name}", description=about, allow_abbrev=False)
    command.configure(parser)
    args = parser.parse_intermixed_args(arguments[1:])
    with UserCode().active():
        return run_command(lambda: int(command.run(args)))
