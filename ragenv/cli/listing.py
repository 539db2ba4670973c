"""`ragenv list`"""

import argparse
import json

import gymnasium

from ragenv.config.loader import PRESETS, names_in
from ragenv.config.presets import standard_tags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    presets = {name: _summary(name) for name in names_in(PRESETS)}
    tags = {tag: settings["id"] for tag, settings in standard_tags().items()}
    ids = [name for name in gymnasium.registry if name.startswith("ragenv/")]
    if args.json:
        print(json.dumps({"presets": presets, "tags": tags, "ids": ids}))
        return 0
    sections = {"Presets": presets, "Tags": tags, "Gymnasium ids": dict.fromkeys(ids, "")}
    for title, entries in sections.items():
        width = max(map(len, entries))
        print(title)
        for name, description in entries.items():
            print(f"  {name:<{width}}  {description}".rstrip())
    return 0


def _summary(preset: str) -> str:
    """Each preset opens with a comment that says what it is."""
    return (PRESETS / f"{preset}.yaml").read_text("utf-8").partition("\n")[0].removeprefix("# ")
