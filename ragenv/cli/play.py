"""`ragenv play`"""

import argparse
import json
import random
from contextlib import closing

from ragenv.cli.arguments import add_env, at_least, settings_of
from ragenv.errors import printable
from ragenv.rollout.actions import step_as_listed
from ragenv.rollout.pool import Env, EnvPool

_HELP = "Type an action. :hint shows the oracle's, \\n is a line break, and :quit or Ctrl-D leaves."


def configure(parser: argparse.ArgumentParser) -> None:
    add_env(parser)
    parser.add_argument("--seed", type=at_least(0), help="the task (default: any)")
    parser.add_argument("--split", choices=["train", "val", "test"], default="train")


def run(args: argparse.Namespace) -> int:
    settings = settings_of(args)
    tag = settings.only_tag()
    seed = random.randrange(10**6) if args.seed is None else args.seed
    with closing(EnvPool(tag, settings.envs[tag], args.split).acquire()) as env:
        observation, _ = env.reset(seed=seed)
        instructions = settings.envs[tag].instructions or getattr(env.unwrapped, "instructions", "")
        print(printable(f"{tag}, seed {seed}. {_HELP}\n\n{instructions}"))
        for tool in getattr(env.unwrapped, "tools", None) or ():
            names = (tool["function"].get("parameters") or {}).get("required") or ()
            call = {"name": tool["function"]["name"], "arguments": dict.fromkeys(names, "...")}
            print(f"Tool: {json.dumps(call)}")
        _play(env, observation)
    return 0


def _play(env: Env, observation: str) -> None:
    total = 0.0
    while True:
        print(printable(f"\n{observation}"))
        if actions := getattr(env.unwrapped, "actions", None):
            print(printable(f"Actions: {', '.join(actions)}"))
        if (action := _ask(env)) is None:
            return
        observation, reward, terminated, truncated, info = step_as_listed(env, action)
        total += float(reward)
        note = "" if info.get("valid", True) else " (not understood)"
        print(f"Reward {float(reward):g}{note}")
        if terminated or truncated:
            break
    result = "Won" if info.get("success") else "Not won"
    print(printable(f"\n{observation}\n{result}. Return {round(total, 6):g}."))


def _ask(env: Env) -> str | None:
    try:
        while (typed := input("> ")) == ":hint":
            plan = getattr(env.unwrapped, "solve", lambda: None)()
            print(printable("\n".join(plan or ["The oracle knows no way to win from here."])))
    except EOFError:
        return None
    if typed == ":quit":
        return None
    return typed if typed.startswith("{") else typed.replace("\\n", "\n")
