"""`ragenv list`"""

import argparse
import contextlib
import json
import textwrap
from pathlib import Path
from typing import Any

import gymnasium

from ragenv.config.families import FAMILIES, Family
from ragenv.config.loader import PRESETS, names_in
from ragenv.config.presets import RECIPES, read_task, standard_tags
from ragenv.envs.gym.games import games_with_words
from ragenv.errors import UsageError

_EXTRAS = {family.id: family.extra for family in FAMILIES.values()} | {
    "ragenv/ALFWorld-v0": "alfworld",
    "ragenv/OpenEnv-v0": "openenv",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("word", nargs="?", default="", metavar="WORD", help="show only what has it")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    def matches(*texts: str) -> bool:
        return any(_folded(args.word) in _folded(text) for text in texts)

    def described(folder: Path) -> dict[str, str]:
        summaries = {name: _summary(folder / f"{name}.yaml") for name in names_in(folder)}
        return {name: text for name, text in summaries.items() if matches(name, text)}

    presets, recipes = described(PRESETS), described(RECIPES)
    with_recipe = {name for name in presets if isinstance(read_task(name).get("recipe"), str)}
    tasks = {name: text for name, text in presets.items() if name not in with_recipe}
    tags = {tag: each["id"] for tag, each in standard_tags().items() if matches(tag, each["id"])}
    ids = [name for name in gymnasium.registry if name.startswith("ragenv/") and matches(name)]
    extras = {name: _EXTRAS[name] for name in ids if name in _EXTRAS}
    games = [name for name in games_with_words() if matches(f"gymnasium {name}")]
    families = {}
    for name, family in FAMILIES.items():
        members = _members(family)
        found = members and [each for each in members if matches(f"{name}/{each}")]
        if found != []:
            families[name] = {
                "id": family.id,
                "extra": family.extra,
                "members": found,
                "refused": list(filter(family.needs_network, found or ())),
            }
    if args.json:
        # `presets` has every name that --env takes from a file, and so also the tasks.
        listed = {"tasks": tasks, "recipes": recipes, "presets": presets, "tags": tags, "ids": ids}
        print(json.dumps(listed | {"extras": extras, "families": families, "gymnasium": games}))
        return 0
    _print_table("Tasks (--env)", tasks)
    _print_table("Recipes (--recipe)", recipes)
    _print_table(
        "Presets: a task with its recipe (--env)", {n: presets[n] for n in sorted(with_recipe)}
    )
    _print_table("Tags", tags)
    _print_table("Gymnasium ids", {n: f"extra: {extras[n]}" if n in extras else "" for n in ids})
    if games:
        print("Any Gymnasium id with discrete actions, such as")
        _print_paragraph(", ".join(games))
    for name, entry in families.items():
        _print_family(name, entry)
    if not (presets or recipes or tags or ids or games or families):
        print(f"Nothing has '{args.word}'.")
    return 0


def _members(family: Family) -> list[str] | None:
    """None if the library is not installed."""
    with contextlib.suppress(UsageError):
        return family.members()
    return None


def _print_table(title: str, entries: dict[str, str]) -> None:
    if entries:
        width = max(map(len, entries))
        print(title)
        for name, description in entries.items():
            print(f"  {name:<{width}}  {description}".rstrip())


def _print_family(name: str, entry: dict[str, Any]) -> None:
    print(f"{name}/NAME (extra: {entry['extra']})")
    if entry["members"] is None:
        _print_paragraph("Install the extra to see the names.")
    elif playable := [each for each in entry["members"] if each not in entry["refused"]]:
        _print_paragraph(", ".join(playable))
    if entry["refused"]:
        _print_paragraph(f"Refused, as they need the network: {', '.join(entry['refused'])}")


def _print_paragraph(text: str) -> None:
    print(textwrap.indent(textwrap.fill(text, 98, break_on_hyphens=False), "  "))


def _folded(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


def _summary(file: Path) -> str:
    """Each of ragenv's files opens with a comment that says what it is."""
    return file.read_text("utf-8").partition("\n")[0].removeprefix("# ")
