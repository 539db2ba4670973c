"""`ragenv play`"""

import argparse
import functools
import json
import random
import tempfile
from contextlib import closing
from pathlib import Path

from ragenv.cli.arguments import add_env, at_least, settings_of
from ragenv.console.progress import progress
from ragenv.errors import printable
from ragenv.rollout.episode import Ending
from ragenv.rollout.game import Game
from ragenv.rollout.pool import EnvPool

_HELP = "Type an action. :hint shows the oracle's, \\n is a line break, and :quit or Ctrl-D leaves."
_LIMITS = {
    Ending.ACTION_LIMIT: " within envs.TAG.max_actions",
    Ending.TURN_LIMIT: " within turn.max_turns",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_env(parser)
    parser.add_argument("--seed", type=at_least(0), help="the task (default: any)")
    parser.add_argument("--split", choices=["train", "val", "test"], default="train")


def run(args: argparse.Namespace) -> int:
    settings = settings_of(args)
    tag = settings.only_tag()
    seed = random.randrange(10**6) if args.seed is None else args.seed
    with progress("Making the environment"):
        pool = EnvPool(tag, settings.envs[tag], args.split)
    with closing(pool), closing(Game.stepwise(pool, settings.turn)) as game:
        with progress("Preparing the task"):
            game.reset(seed)
        print(printable(f"{tag}, seed {seed}. {_HELP}\n\n{game.instructions}"))
        for tool in game.env.tools or ():
            names = (tool["function"].get("parameters") or {}).get("required") or ()
            call = {"name": tool["function"]["name"], "arguments": dict.fromkeys(names, "...")}
            print(f"Tool: {json.dumps(call)}")
        _play(game)
    return 0


class _Pictures:
    """Writes an episode's images to a temporary folder, which is left for the user to look at."""

    def __init__(self) -> None:
        self._count = 0

    @functools.cached_property
    def _folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="ragenv-play-"))

    def saved(self, text: str, game: Game) -> str:
        """`text`, with the path of a new file in place of each image's name."""
        for image in (*game.new_images, *game.images):
            if repr(image) in text:
                self._count += 1
                image.to_pillow().save(path := self._folder / f"{self._count:03d}.png")
                text = text.replace(repr(image), f"[The picture is in {path}]")
        return text


def _play(game: Game) -> None:
    pictures = _Pictures()
    print(printable(f"\n{pictures.saved(game.opening, game)}"))
    total = 0.0
    while not game.ending:
        if game.actions:
            print(printable(f"Actions: {', '.join(game.actions)}"))
        if (action := _ask(game)) is None:
            return
        total += (reward := game.act(action))
        note = "" if game.outcome.valid else " (not understood)"
        print(printable(f"Reward {reward:g}{note}\n\n{pictures.saved(game.observation, game)}"))
    result = "Won" if game.success else f"Not won{_LIMITS.get(game.ending, '')}"
    print(f"{result}. Return {round(total, 6):g}.")


def _ask(game: Game) -> str | None:
    try:
        while (typed := input("> ")) == ":hint":
            print(
                printable("\n".join(game.solve() or ["The oracle knows no way to win from here."]))
            )
    except EOFError:
        return None
    if typed == ":quit":
        return None
    return typed if typed.startswith("{") else typed.replace("\\n", "\n")
