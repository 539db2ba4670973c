"""`ragenv report`"""

import argparse
from pathlib import Path

from ragenv.evaluation.report import write_report


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", metavar="DIR", type=Path, nargs="+", help="runs or evaluations")
    add("--out", metavar="FILE", type=Path, help="(default: report.html in the first)")


def run(args: argparse.Namespace) -> int:
    print(write_report([folder.expanduser() for folder in args.folders], args.out))
    return 0
