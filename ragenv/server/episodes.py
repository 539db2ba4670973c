"""The server's episodes: which tool an action is for, and the state that each keeps."""

import re
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ragenv.errors import first_line
from ragenv.tasks.problems import without_nulls
from ragenv.tools.calls import TAGGED, is_call, read_call
from ragenv.tools.fences import find_code, wrap_output
from ragenv.tools.protocol import CallError, Tool
from ragenv.tools.remote import CALL_NUMBER
from ragenv.tools.toolbox import Toolbox

MAX_EPISODES = 4096

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


class Answer(NamedTuple):
    observation: str | dict[str, Any]
    done: bool
    valid: bool


@dataclass
class _Episode:
    lock: threading.Lock = field(default_factory=threading.Lock)
    used: float = field(default_factory=time.monotonic)
    toolbox: Toolbox | None = None
    calls: int = 0
    last: Answer | None = None
    closed: bool = False


class Episodes:
    def __init__(self, tools: Sequence[Tool], expire_seconds: float) -> None:
        self.tools, self.expire_seconds = tools, expire_seconds
        self.counts = dict.fromkeys(("actions", "invalid", "errors", "expired"), 0)
        self._episodes: dict[str, _Episode] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._episodes)

    def answer(
        self, name: str, action: str, extra: Mapping[str, Any], finish: bool, last: bool
    ) -> Answer:
        if finish:
            self.end(name)
            return Answer("", True, True)
        try:
            answer = self._once(name, action, extra)
        except Exception as error:  # One episode's failure must not take its batch along.
            answer, last = Answer({"obs": "", "error": first_line(error)}, True, False), True
        with self._lock:
            self.counts["actions"] += 1
            self.counts["errors" if answer.done else "invalid"] += not answer.valid
        if last:
            self.end(name)
        return answer

    def end(self, name: str) -> None:
        with self._lock:
            episode = self._episodes.pop(name, None)
        if episode is not None:
            with episode.lock:
                episode.closed = True
                if episode.toolbox is not None:
                    episode.toolbox.close()

    def expire(self, idle_seconds: float) -> None:
        for name, episode in list(self._episodes.items()):
            if time.monotonic() - episode.used >= idle_seconds and not episode.lock.locked():
                self.end(name)
                self.counts["expired"] += 1

    def _once(self, name: str, action: str, extra: Mapping[str, Any]) -> Answer:
        """A client that numbers its calls gets the same answer for a repeat, and no second effect."""
        with self._lock:
            if name not in self._episodes and len(self._episodes) >= MAX_EPISODES:
                raise RuntimeError(f"the server already holds {MAX_EPISODES} episodes")
            episode = self._episodes.setdefault(name, _Episode())
        with episode.lock:
            number = extra.get(CALL_NUMBER, episode.calls)
            if episode.last is not None and number == episode.calls - 1:
                return episode.last
            if number != episode.calls or episode.closed:
                raise RuntimeError(
                    "the episode's state is gone: it expired, or the server restarted"
                )
            if episode.toolbox is None:
                episode.toolbox = Toolbox(self.tools, without_nulls(extra.get("tools_kwargs")))
            episode.last = _act(episode.toolbox, action, extra)
            episode.calls, episode.used = episode.calls + 1, time.monotonic()
            return episode.last


def _act(toolbox: Toolbox, action: str, extra: Mapping[str, Any]) -> Answer:
    try:
        # A whole action that is one call comes first, as its arguments may hold tags or fences.
        tagged = TAGGED.search(action)
        if is_call(action) or tagged:
            try:
                call = read_call(action)
            except CallError:
                if tagged is None:
                    raise
                call = read_call(tagged[1])
            result = toolbox.call(*call)
            text = result.text
        elif code := find_code(action):
            given = {"stdin": str(extra["stdin"])} if extra.get("stdin") else {}
            result = toolbox.call("python", code.arguments | given)
            text = wrap_output(action, result.text)
        else:
            raise CallError("the action holds neither a tool call nor Python code")
    except CallError as error:
        reason = _CONTROL.sub("", str(error))
        refusal = {"obs": "", "invalid_reason": reason, "available_tools": list(toolbox.tools)}
        return Answer(refusal, False, False)
    text = _CONTROL.sub("", text)
    if not (result.reward or result.failed):
        return Answer(text, False, True)
    fields = {"obs": text, "reward": result.reward, "metrics": {"failed": result.failed}}
    return Answer(fields, False, True)
