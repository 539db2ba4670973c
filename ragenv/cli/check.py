"""`ragenv check`"""

import argparse
import contextlib
import json
import sys

from ragenv.authoring.checks import check
from ragenv.cli.arguments import add_env, at_least, settings_of
from ragenv.errors import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add_env(parser)
    add = parser.add_argument
    add("--episodes", metavar="N", type=at_least(1), default=50, help="per check (default: 50)")
    add("--seconds", metavar="N", type=at_least(1), default=120, help="per check (default: 120)")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    findings = []
    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        play = settings_of(args)
        for tag, settings in play.envs.items():
            print(f"{tag} ({settings.id})")
            for finding in check(tag, settings, args.episodes, args.seconds, play.turn):
                print(printable(f"  {finding.status:<8} {finding.check:<10} {finding.detail}"))
                findings.append({"tag": tag, **finding._asdict()})
    fit = all(finding["status"] != "failed" for finding in findings)
    verdict = "Fit to train on." if fit else "Not fit to train on."
    print(json.dumps({"fit": fit, "findings": findings}) if args.json else verdict)
    return 0 if fit else 1
