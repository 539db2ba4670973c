"""The server's episodes: which tool an action is for, and the state that each keeps."""

import re
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ragenv.chat.calls import TAGGED, CallError, is_call, read_call
from ragenv.chat.fences import find_code, wrap_output
from ragenv.errors import first_line
from ragenv.images import data_url
from ragenv.tasks.problems import without_nulls
from ragenv.tools.protocol import Tool
from ragenv.tools.remote import CALL_NUMBER
from ragenv.tools.toolbox import Toolbox
from ragenv.user.metrics import numbers_in

MAX_EPISODES = 4096

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


class ActionResult(NamedTuple):
    observation: str | dict[str, Any]
    done: bool = False
    valid: bool = True


@dataclass
class _EpisodeState:
    lock: threading.Lock = field(default_factory=threading.Lock)
    last_used: float = field(default_factory=time.monotonic)
    toolbox: Toolbox | None = None
    calls: int = 0
    last_answer: ActionResult | None = None
    closed: bool = False


class EpisodeStore:
    """Keeps the tools' state for each open episode. Many threads call it at once."""

    def __init__(self, tools: Sequence[Tool], expire_seconds: float) -> None:
        self.tools, self.expire_seconds = tools, expire_seconds
        self.counts = dict.fromkeys(("actions", "invalid", "errors", "expired"), 0)
        self._episodes: dict[str, _EpisodeState] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._episodes)

    def answer(self, episode_id: str, action: str, extra: Mapping[str, Any]) -> ActionResult:
        try:
            answer = self._act_once(episode_id, action, extra)
        except Exception as error:  # One episode's failure must not fail the rest of the request.
            answer = ActionResult({"obs": "", "error": first_line(error)}, done=True, valid=False)
        with self._lock:
            self.counts["actions"] += 1
            if not answer.valid:
                self.counts["errors" if answer.done else "invalid"] += 1
        if answer.done:
            self.end(episode_id)
        return answer

    def end(self, episode_id: str) -> None:
        with self._lock:
            episode = self._episodes.pop(episode_id, None)
        if episode is not None:
            with episode.lock:
                episode.closed = True
                if episode.toolbox is not None:
                    episode.toolbox.close()

    def expire(self, idle_seconds: float) -> None:
        for episode_id, episode in list(self._episodes.items()):
            if time.monotonic() - episode.last_used >= idle_seconds and not episode.lock.locked():
                self.end(episode_id)
                self.counts["expired"] += 1

    def _act_once(self, episode_id: str, action: str, extra: Mapping[str, Any]) -> ActionResult:
        """A client that numbers its calls gets the same answer for a repeat, and no second effect."""
        with self._lock:
            if episode_id not in self._episodes and len(self._episodes) >= MAX_EPISODES:
                raise RuntimeError(f"the server already holds {MAX_EPISODES} episodes")
            episode = self._episodes.setdefault(episode_id, _EpisodeState())
        with episode.lock:
            number = extra.get(CALL_NUMBER, episode.calls)
            if episode.last_answer is not None and number == episode.calls - 1:
                return episode.last_answer
            if number != episode.calls or episode.closed:
                raise RuntimeError(
                    "the episode's state is gone: it expired, or the server restarted"
                )
            if episode.toolbox is None:
                episode.toolbox = Toolbox(
                    self.tools, without_nulls(extra.get("tools_kwargs")), shows_images=True
                )
            episode.last_answer = _act(episode.toolbox, action, extra)
            episode.calls += 1
            episode.last_used = time.monotonic()
            return episode.last_answer


def _act(toolbox: Toolbox, action: str, extra: Mapping[str, Any]) -> ActionResult:
    try:
        if is_call(action) or TAGGED.search(action):
            result = toolbox.call(*_read_call_in(action))
            text = result.text
        elif code := find_code(action):
            stdin = {"stdin": str(extra["stdin"])} if extra.get("stdin") else {}
            result = toolbox.call("python", code.arguments | stdin)
            text = wrap_output(action, result.text)
        else:
            raise CallError("the action holds neither a tool call nor Python code")
    except CallError as error:
        reason = _CONTROL.sub("", str(error))
        refusal = {"obs": "", "invalid_reason": reason, "available_tools": list(toolbox.tools)}
        return ActionResult(refusal, valid=False)
    text = _CONTROL.sub("", text)
    if result.reward or result.failed or result.metrics or result.images:
        metrics = numbers_in(result.metrics) | {"failed": result.failed}
        fields = {"obs": text, "reward": result.reward, "metrics": metrics}
        if result.images:
            fields["image"] = [data_url(image.to_pillow(), "png") for image in result.images]
        return ActionResult(fields)
    return ActionResult(text)


def _read_call_in(action: str) -> tuple[str, dict[str, Any]]:
    """The whole action is tried before any tags in it, since a call's arguments may hold tags."""
    try:
        return read_call(action)
    except CallError:
        if tagged := TAGGED.search(action):
            return read_call(tagged[1])
        raise
