"""Runs `ragenv check` on every task, game and level of the libraries that ragenv wraps.

    python -m benchmarks.families [FAMILY | FAMILY/MEMBER ...] [--episodes N]

Of TextArena's variants of one game, it checks the plainest.
"""

import argparse
from collections import Counter

from benchmarks.suite import plain_members
from ragenv.authoring.checks import check
from ragenv.config.families import FAMILIES
from ragenv.config.resolve import play_settings
from ragenv.errors import UsageError


def verdict(name: str, episodes: int) -> tuple[str, str]:
    """`fit`, `unfit` or `refused`, and the cause, or what there is to add."""
    [(tag, settings)] = play_settings(name).envs.items()
    try:
        findings = list(check(tag, settings, episodes))
    except UsageError as error:
        return "refused", str(error)
    if failed := [each for each in findings if each.status == "failed"]:
        return "unfit", "; ".join(f"{each.check}: {each.detail}" for each in failed)
    lacks = [each.check for each in findings if each.status == "skipped" and each.check != "tools"]
    return "fit", f"no {', no '.join(lacks)}" if lacks else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FAMILIES))
    parser.add_argument("--episodes", type=int, default=3)
    args = parser.parse_args()
    for given in args.names or FAMILIES:
        counts: Counter[str] = Counter()
        names = (
            [f"{given}/{each}" for each in plain_members(given)] if given in FAMILIES else [given]
        )
        for name in names:
            result, remark = verdict(name, args.episodes)
            counts[result] += 1
            print(f"{result:<8}{name:<48}{remark[:300]}", flush=True)
        if given in FAMILIES:
            print(
                f"{given}: {counts['fit']} of {counts.total()} are fit to train on.\n", flush=True
            )


if __name__ == "__main__":
    main()
