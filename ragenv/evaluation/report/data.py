"""What the page shows of one folder. Its size is bounded, however long the run."""

import codecs
import functools
import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from ragenv.errors import UsageError
from ragenv.evaluation import results, scores
from ragenv.files.runs import (
    BASELINES_FILE,
    VOCABULARY_FILE,
    read_lines,
    read_metrics,
    read_versioned,
    tasks_have_changed,
)
from ragenv.files.text import read_text
from ragenv.rollout import Episode, Turn
from ragenv.rollout.storage import from_record

T = TypeVar("T")

MAX_POINTS = 250
MAX_BATCHES = 8
MAX_EPISODES = 32
MAX_EVALUATED = 300
MAX_OWN_CURVES = 24

_MAX_TEXT = 4000
_BATCH_BYTES = 400_000
_CURVES = (
    "train/success", "train/score", "val/score", "filter/spread", "policy/entropy", "kl/reward", "kl/loss",
    "logprob_gap", "train/reply_tokens", "time/sample", "time/learn", "time/validate",
    "value/explained_variance", "imitation/loss", "distill/kl",
)  # fmt: skip
_OWN_METRICS = ("custom/", "train/env/", "val/env/")
_KINDS = {
    "val": "validation",
    "warm": "after the warm start",
    "train": "training",
    "skipped": "skipped",
}


def collect(folder: Path) -> dict[str, Any]:
    name = folder.resolve().name
    if (folder / results.PLAN).is_file():
        return {"name": name, **_evaluation(folder)}
    if (folder / "metrics.jsonl").is_file():
        return {"name": name, **_run(folder)}
    raise UsageError(f"{folder} is neither a run's folder nor an evaluation's.")


def _evaluation(folder: Path) -> dict[str, Any]:
    episodes = sorted(
        results.read_played(folder).values(), key=lambda e: (e.tag, e.env_seed, e.member)
    )
    path = folder / results.RESULT
    result = read_versioned(path, results.FORMAT_VERSION) if path.exists() else None
    if result is None and scores.by_task(episodes):
        result = {**scores.figures(episodes), "baselines": {}, "unfinished": True}
    batch = _batch(
        "evaluation", episodes, len(episodes), _vocabulary(folder), MAX_EVALUATED, 8 * _BATCH_BYTES
    )
    return {"kind": "evaluation", "result": result, "batches": [batch], "allBatches": 1}


def _run(folder: Path) -> dict[str, Any]:
    lines = read_metrics(folder)
    validations = [
        (line["step"], figures)
        for line in lines
        for prefix in ("val", "warm_start/val")
        if (figures := scores.logged_validation(line, prefix))
    ]
    files = {kind: sorted((folder / "episodes").glob(f"{kind}-*.jsonl")) for kind in _KINDS}
    shown = [path for paths in files.values() for path in _spread_out(paths, MAX_BATCHES)]
    shown.sort(key=lambda path: -int(path.stem.partition("-")[2]))  # The latest step comes first.
    baselines = folder / BASELINES_FILE
    logged = {name for line in lines for name in line if name.startswith(_OWN_METRICS)}
    own = sorted(logged)[:MAX_OWN_CURVES]
    return {
        "kind": "run",
        "steps": lines[-1]["step"] if lines else 0,
        "warmed": bool(lines) and "warm_start/val/success" in lines[0],
        "tasksChanged": tasks_have_changed(folder),
        "curves": {name: points for name in (*_CURVES, *own) if (points := _curve(lines, name))},
        "own": own,
        "averaged": math.ceil(len(lines) / MAX_POINTS),
        "validations": [
            [step, figures["success"], figures["ci_low"], figures["ci_high"]]
            for step, figures in _spread_out(validations, MAX_POINTS)
        ],
        "seen": validations[-1][1]["seen"] if validations else None,
        "seconds": {
            name: sum(line.get(f"time/{name}") or 0 for line in lines)
            for name in ("warm_start", "sample", "learn", "validate")
        },
        "baselines": read_versioned(baselines, 1)["baselines"] if baselines.exists() else {},
        "warnings": read_lines(folder / "warnings.jsonl"),
        "batches": [_stored_batch(path, path.stat().st_mtime_ns) for path in shown],
        "allBatches": sum(map(len, files.values())),
    }


def _curve(lines: Sequence[dict[str, Any]], name: str) -> list[list[float]]:
    points = [(line["step"], line[name]) for line in lines if line.get(name) is not None]
    width = max(1, math.ceil(len(points) / MAX_POINTS))
    buckets = (points[at : at + width] for at in range(0, len(points), width))
    return [
        [bucket[-1][0], float(f"{fmean(value for _, value in bucket):.4g}")] for bucket in buckets
    ]


def _spread_out(items: Sequence[T], most: int) -> list[T]:
    """At most so many of the items, evenly spaced, with the first and the last among them."""
    if len(items) <= most:
        return list(items)
    return [items[round(n * (len(items) - 1) / (most - 1))] for n in range(most)]


@functools.lru_cache(maxsize=64)  # A run rewrites its report many times.
def _stored_batch(path: Path, _: int) -> dict[str, Any]:
    kind, _dash, step = path.stem.partition("-")
    with path.open("rb") as file:
        lines = [line for line in file if line.endswith(b"\n")]
    episodes = [from_record(line, str(path)) for line in lines[:MAX_EPISODES]]
    label = f"Step {int(step)}, {_KINDS[kind]}"
    return _batch(label, episodes, len(lines), _vocabulary(path.parent), MAX_EPISODES, _BATCH_BYTES)


def _batch(
    label: str,
    episodes: Sequence[Episode],
    total: int,
    vocabulary: Sequence[str],
    most: int,
    size: int,
) -> dict[str, Any]:
    shown = [_episode(episode, vocabulary) for episode in episodes[:most]]
    sizes = itertools.accumulate(len(json.dumps(episode)) for episode in shown)
    return {
        "label": label,
        "total": total,
        "episodes": shown[: max(1, sum(n <= size for n in sizes))],
    }


def _episode(episode: Episode, vocabulary: Sequence[str]) -> dict[str, Any]:
    return {
        "tag": episode.tag,
        "task": episode.task_id or f"seed {episode.env_seed}",
        "group": episode.group,
        "seat": episode.seat,
        "member": episode.member,
        "outcome": scores.outcome_of(episode),
        "score": round(episode.score, 3),
        "ending": episode.ending,
        "error": episode.error,
        "metrics": {name: f"{value:.4g}" for name, value in episode.metrics.items()},
        "reference": _clipped(episode.reference_answer),
        "instructions": _clipped(episode.instructions),
        "turns": [_turn(turn, vocabulary) for turn in episode.turns],
        "last": {
            "observation": _clipped(episode.final_observation),
            "picture": episode.final_picture,
        },
    }


def _turn(turn: Turn, vocabulary: Sequence[str]) -> dict[str, Any]:
    def texts(ids: Sequence[int]) -> list[str]:
        """A character that spans several tokens is shown on the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        parts = (vocabulary[id] if id < len(vocabulary) else f"[{id}]" for id in ids)
        return [decoder.decode(part.encode(errors="surrogateescape")) for part in parts]

    outcome = turn.outcome
    return {
        "observation": _clipped(turn.observation),
        "picture": turn.picture,
        "text": _clipped(turn.text),
        "prompt": _clipped("".join(texts(turn.prompt.ids))),
        "tokens": texts(turn.reply.ids),
        "logprobs": [round(logprob, 3) for logprob in turn.reply.logprobs],
        "advantages": turn.advantages,
        "actions": list(map(_clipped, outcome.executed)),
        "results": list(map(_clipped, outcome.results)),
        "reward": round(outcome.reward, 3),
        "penalty": round(outcome.penalty, 3),
    }


def _clipped(text: str) -> str:
    if len(text) <= _MAX_TEXT:
        return text
    half = _MAX_TEXT // 2
    return f"{text[:half]}\n[{len(text) - _MAX_TEXT:,} characters are not shown]\n{text[-half:]}"


def _vocabulary(folder: Path) -> Sequence[str]:
    path = folder / VOCABULARY_FILE
    return _read_vocabulary(path, path.stat().st_mtime_ns) if path.exists() else ()


@functools.lru_cache(maxsize=2)
def _read_vocabulary(path: Path, _: int) -> Sequence[str]:
    return list(json.loads(read_text(path)))
