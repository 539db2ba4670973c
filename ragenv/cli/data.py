"""`ragenv data`"""

import argparse
from pathlib import Path

from ragenv.authoring.export import export
from ragenv.cli.arguments import add_env, at_least, settings_of
from ragenv.errors import UsageError
from ragenv.splits import Split

_SIZES: dict[Split, int] = {"train": 1000, "val": 100, "test": 100}


def configure(parser: argparse.ArgumentParser) -> None:
    add_env(parser)
    add = parser.add_argument
    add("--out", metavar="DIR", type=Path, required=True, help="a new or empty folder")
    for split, size in _SIZES.items():
        help_text = f"tasks (default: {size})"
        add(f"--{split}", metavar="N", type=at_least(0), default=size, help=help_text)
    add("--format", choices=["parquet", "jsonl"], help="for datasets (default: parquet)")
    add("--demonstrations", action="store_true", help="also the oracle's play on the train tasks")
    add("--seed", type=at_least(0), default=0, help="of the first task (default: 0)")


def run(args: argparse.Namespace) -> int:
    if args.demonstrations and not args.train:
        raise UsageError("--demonstrations are of the train tasks, so --train cannot be 0.")
    sizes = {split: getattr(args, split) for split in _SIZES}
    folder = args.out.expanduser()
    files = export(settings_of(args), folder, sizes, args.format, args.demonstrations, args.seed)
    for path, count in files:
        print(f"{path}: {count}")
    return 0
