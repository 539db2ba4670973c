"""Servers on loopback for the tests to talk to."""

import contextlib
import hashlib
import http.client
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextlib.contextmanager
def stand_in(answer):
    """`answer(method, path, headers, body)` gives (status, body[, headers]), or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
            if (reply := answer(self.command, self.path, self.headers, body)) is None:
                return
            status, content, headers = (*reply, {})[:3]
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                own = {"Content-Type": "application/json", "Content-Length": len(content)}
                for name, value in (own | headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content * (self.command != "HEAD"))

        do_GET = do_POST = do_HEAD = do_PUT = handle_any

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def tool_server(*arguments, port=0, **environment):
    """A real `ragenv serve`. Gives its URL and its process."""
    command = [sys.executable, "-m", "ragenv", "serve", "--port", str(port), *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            yield process.stdout.readline().split()[-1], process
        finally:
            process.terminate()


def ask(url, body=None, route="/get_observation", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    data = body if isinstance(body, bytes | None) else json.dumps(body)
    connection.request("POST" if data else "GET", route, data, headers)
    with connection.getresponse() as response:
        return response.status, json.load(response)


def hub_files(folder):
    """Answers as the Hugging Face hub does for a repository that holds `folder`."""

    def answer(method, path, headers, body):
        path, commit = unquote(urlsplit(path).path), {"X-Repo-Commit": "c" * 40}
        if "/tree/main" in path:
            inside = path.partition("/tree/main")[2].strip("/")
            entries = [f"{inside}/{file.name}" for file in (folder / inside).iterdir()]
            return 200, [{"type": "file", "path": e, "size": 1, "oid": "0"} for e in entries]
        file = folder / path.partition("/resolve/")[2].partition("/")[2]
        if not file.is_file():
            return 404, {}, commit | {"X-Error-Code": "EntryNotFound"}
        data = file.read_bytes()
        return 200, data, commit | {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'}

    return answer


def dataset_hub(folder):
    return stand_in(hub_files(folder))


def python_on_hub(url, home, *arguments):
    """The hub client reads its address at import, so it gets a process of its own."""
    own = {"HF_ENDPOINT": url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
    own |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": "hf_test"}
    return subprocess.run(
        [sys.executable, *map(str, arguments)], env=os.environ | own, capture_output=True, text=True
    )
