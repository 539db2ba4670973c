"""The episodes that the page shows: a sample of a folder's batches, within a number of bytes."""

import codecs
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ragenv.evaluation import scores
from ragenv.evaluation.report.caching import cached_until_changed
from ragenv.files.runs import VOCABULARY_FILE
from ragenv.files.text import read_text
from ragenv.rollout import Episode, Stop, Summary, Turn
from ragenv.rollout.storage import RecordReader

MAX_BATCHES = 8
MAX_EPISODES = 32
MAX_EVALUATED = 300
BATCH_BYTES = 400_000

_MAX_TEXT = 4000
_KINDS = {
    "val": "validation",
    "warm": "after the warm start",
    "train": "training",
    "skipped": "skipped",
}


def of_evaluation(folder: Path, episodes: Sequence[Episode], size: int) -> dict[str, Any]:
    in_order = sorted(episodes, key=lambda each: (each.tag, each.env_seed, each.member))
    vocabulary = _vocabulary(folder)
    shown = _fitting((_episode(each, vocabulary) for each in in_order[:MAX_EVALUATED]), size)
    batch = {"label": "evaluation", "total": len(episodes), "episodes": shown}
    return {"batches": [batch], "allBatches": 1}


def of_run(folder: Path, most: int, size: int) -> dict[str, Any]:
    """At most so many batches of each kind, each of about `size` bytes. The latest come first."""
    files = [sorted((folder / "episodes").glob(f"{kind}-*.jsonl")) for kind in _KINDS]
    shown = [path for paths in files for path in _spread_out(paths, most)]
    shown.sort(key=lambda path: -int(path.stem.partition("-")[2]))
    # A batch is larger than `size` if its first episode is, and then fewer batches are shown.
    batches = _fitting((_stored_batch(path, size) for path in shown), 2 * size * len(shown))
    return {"batches": batches, "allBatches": sum(map(len, files))}


def _spread_out(paths: Sequence[Path], most: int) -> list[Path]:
    """The last, and every 2nd, 4th or 8th before it, so that most stay the same as a run goes on."""
    if most == 1:
        return list(paths[-1:])
    stride = 1
    while len(paths[:-1:stride]) >= most:
        stride *= 2
    return [*paths[:-1:stride], *paths[-1:]]


@cached_until_changed(files=64)
def _stored_batch(path: Path, size: int) -> dict[str, Any]:
    kind, _, step = path.stem.partition("-")
    with path.open("rb") as file:
        lines = [line for line in file if line.endswith(b"\n")]
    reader = RecordReader()
    episodes = (reader.episode(line, str(path)) for line in lines[:MAX_EPISODES])
    vocabulary = _vocabulary(path.parent)
    return {
        "label": f"Step {int(step)}, {_KINDS[kind]}",
        "total": len(lines),
        "episodes": _fitting((_episode(each, vocabulary) for each in episodes), size),
    }


def _fitting(items: Iterable[dict[str, Any]], size: int) -> list[dict[str, Any]]:
    """The first items that fit in `size` bytes of JSON, and at least one."""
    shown: list[dict[str, Any]] = []
    for item in items:
        size -= len(json.dumps(item))
        if size < 0 and shown:
            break
        shown.append(item)
    return shown


def _episode(episode: Episode, vocabulary: Sequence[bytes]) -> dict[str, Any]:
    turns = zip(episode.turns, _prompts(episode, vocabulary), strict=True)
    return {
        "tag": episode.tag,
        "task": episode.task_id or f"seed {episode.env_seed}",
        "group": episode.group,
        "seat": episode.seat,
        "outcome": scores.outcome_of(episode),
        "score": round(episode.score, 3),
        "ending": episode.ending,
        "error": episode.error,
        "metrics": {name: f"{value:.4g}" for name, value in episode.metrics.items()},
        "reference": _clipped(episode.reference_answer),
        "instructions": _clipped(episode.instructions),
        "turns": [_turn(turn, vocabulary) | {"prompt": prompt} for turn, prompt in turns],
        "last": {
            "observation": _clipped(episode.final_observation),
            "picture": episode.final_picture,
        },
    }


def _prompts(episode: Episode, vocabulary: Sequence[bytes]) -> Iterator[dict[str, Any]]:
    """Each turn's whole prompt, as the `lines` that it shares with the one before and the `rest`."""
    before: list[str] = []
    for number in range(len(episode.turns)):
        ids = episode.prompt_ids(number)
        lines = b"".join(_bytes_of(ids, vocabulary)).decode(errors="replace").split("\n")
        same = itertools.takewhile(
            lambda pair: pair[0] == pair[1], zip(before, lines, strict=False)
        )
        shared = len(list(same))
        yield {"tokens": len(ids), "lines": shared, "rest": lines[shared:]}
        before = lines


def _turn(turn: Turn, vocabulary: Sequence[bytes]) -> dict[str, Any]:
    outcome = turn.outcome
    return _written(turn, vocabulary) | {
        "observation": _clipped(turn.observation),
        "picture": turn.picture,
        "followsCut": turn.follows_cut,
        "summary": turn.summary and _written(turn.summary, vocabulary),
        "actions": list(map(_clipped, outcome.executed)),
        "results": list(map(_clipped, outcome.results)),
        "reward": round(outcome.reward, 3),
        "penalty": round(outcome.penalty, 3),
    }


def _written(written: Turn | Summary, vocabulary: Sequence[bytes]) -> dict[str, Any]:
    reply = written.reply
    # A character that spans several tokens is shown on the last of them.
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return {
        "text": _clipped(written.text),
        "tokens": [decoder.decode(part) for part in _bytes_of(reply.ids, vocabulary)],
        "isCutOff": reply.stop is Stop.LENGTH,
        "logprobs": [round(logprob, 3) for logprob in reply.logprobs],
        "advantages": written.advantages,
    }


def _bytes_of(ids: Sequence[int], vocabulary: Sequence[bytes]) -> list[bytes]:
    return [vocabulary[id] if id < len(vocabulary) else b"[%d]" % id for id in ids]


def _clipped(text: str) -> str:
    if len(text) <= _MAX_TEXT:
        return text
    half = _MAX_TEXT // 2
    return f"{text[:half]}\n[{len(text) - _MAX_TEXT:,} characters are not shown]\n{text[-half:]}"


def _vocabulary(folder: Path) -> Sequence[bytes]:
    path = folder / VOCABULARY_FILE
    return _read_vocabulary(path) if path.exists() else ()


@cached_until_changed(files=2)
def _read_vocabulary(path: Path) -> Sequence[bytes]:
    return [text.encode(errors="surrogateescape") for text in json.loads(read_text(path))]
