"""`ragenv serve`"""

import argparse
import os

from ragenv.cli.arguments import at_least
from ragenv.config.loader import parse_overrides
from ragenv.errors import require
from ragenv.sandbox import SandboxSettings
from ragenv.server.episodes import EpisodeStore
from ragenv.tools.loading import load_tools
from ragenv.tools.remote import ROUTE, TOKEN_VARIABLE
from ragenv.validation import Settings


class _Overrides(Settings):
    sandbox: SandboxSettings = SandboxSettings()


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    tools = "a built-in name, import path or YAML file; repeatable (default: python and calculator)"
    add("--tool", action="append", metavar="TOOL", help=tools)
    add("--host", default="127.0.0.1", help=f"any but loopback needs {TOKEN_VARIABLE}")
    add("--port", type=at_least(0), default=5000, help="0 takes a free one (default: 5000)")
    add("--expire", metavar="SECONDS", type=at_least(1), default=600, help="of an idle episode")
    add("overrides", nargs="*", default=[], metavar="key=value", help="such as sandbox.seconds=5")


def run(args: argparse.Namespace) -> int:
    server = require("ragenv.server.app", "server")
    sandbox = _Overrides.parse(parse_overrides(args.overrides)).sandbox
    token = os.environ.get(TOKEN_VARIABLE)
    with server.listen(args.host, args.port, token) as listener:
        tools = load_tools(args.tool or ["python", "calculator"], sandbox)
        host, port, *_ = listener.getsockname()
        if ":" in host:  # IPv6
            host = f"[{host}]"
        url = f"http://{host}:{port}{ROUTE}"
        print(f"Serving {', '.join(tool.name for tool in tools)} at {url}", flush=True)
        app = server.make_app(EpisodeStore(tools, args.expire), token, sandbox.persistent)
        server.serve(app, listener)
    return 0
