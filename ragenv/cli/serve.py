"""`ragenv serve`"""

import argparse
import os

from ragenv.cli.arguments import at_least
from ragenv.config.loader import parse_overrides
from ragenv.errors import require
from ragenv.sandbox import SandboxSettings
from ragenv.server.episodes import Episodes
from ragenv.tools.loading import load_tools
from ragenv.tools.remote import ROUTE, TOKEN_VARIABLE
from ragenv.validation import Settings


class _Overrides(Settings):
    sandbox: SandboxSettings = SandboxSettings()


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "a built-in name, import path or YAML file; repeatable (default: python and calculator)"
    add("--tool", action="append", metavar="TOOL", help=about)
    add("--host", default="127.0.0.1", help=f"any but loopback needs {TOKEN_VARIABLE}")
    add("--port", type=at_least(0), default=5000, help="0 takes a free one (default: 5000)")
    add("--expire", metavar="SECONDS", type=at_least(1), default=600, help="of an idle episode")
    add("overrides", nargs="*", default=[], metavar="key=value", help="such as sandbox.seconds=5")


def run(args: argparse.Namespace) -> int:
    app = require("ragenv.server.app", "server")
    sandbox = _Overrides.parse(parse_overrides(args.overrides)).sandbox
    token = os.environ.get(TOKEN_VARIABLE)
    with app.listen(args.host, args.port, token) as listener:
        tools = load_tools(args.tool or ["python", "calculator"], sandbox)
        host, port, *_ = listener.getsockname()
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}{ROUTE}"
        print(f"Serving {', '.join(tool.name for tool in tools)} at {url}", flush=True)
        app.serve(app.make_app(Episodes(tools, args.expire), token, sandbox.persistent), listener)
    return 0
