"""The episodes that the page shows: a sample of a folder's batches, within a number of bytes."""

import codecs
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ragenv.chat.message import Content, Prompt
from ragenv.evaluation import scores
from ragenv.evaluation.report.caching import cached_until_changed
from ragenv.evaluation.report.images import embedded, observations_and_results
from ragenv.files.runs import VOCABULARY_FILE
from ragenv.files.text import read_text
from ragenv.images import Image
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
    sample = _sample(in_order[:MAX_EVALUATED], _vocabulary(folder), size)
    batch = {"label": "evaluation", "total": len(episodes), **sample}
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
    return {
        "label": f"Step {int(step)}, {_KINDS[kind]}",
        "total": len(lines),
        **_sample(episodes, _vocabulary(path.parent), size),
    }


def _sample(episodes: Iterable[Episode], vocabulary: Sequence[bytes], size: int) -> dict[str, Any]:
    """The first `episodes` that fit in `size` bytes together with their `images`, which are by id."""

    def with_new_images() -> Iterator[dict[str, Any]]:
        known: set[Image] = set()
        for episode in episodes:
            own = {image for turn in episode.turns for image in turn.images}
            own.update(episode.final_images)
            share = size // 2 // max(len(own), 1)  # Even a long episode has to fit.
            new = {image.id: embedded(image, share) for image in sorted(own - known, key=repr)}
            known |= own
            yield {"episode": _episode(episode, vocabulary), "images": new}

    shown = _fitting(with_new_images(), size)
    return {
        "episodes": [each["episode"] for each in shown],
        "images": {id: image for each in shown for id, image in each["images"].items()},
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
    (*observations, last), results = observations_and_results(episode)
    turns = zip(episode.turns, observations, results, _prompts(episode, vocabulary), strict=True)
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
        "turns": [
            _turn(turn, vocabulary)
            | {"observation": _parts(shown), "results": list(map(_parts, given)), "prompt": prompt}
            for turn, shown, given, prompt in turns
        ],
        "last": {"observation": _parts(last), "picture": episode.final_picture},
    }


def _prompts(episode: Episode, vocabulary: Sequence[bytes]) -> Iterator[dict[str, Any]]:
    """Each turn's whole prompt, as the `lines` that it shares with the one before and the `rest`."""
    before: list[str] = []
    text = b""
    for number, turn in enumerate(episode.turns):
        text = (text if turn.prompt.continues else b"") + _prompt_bytes(turn.prompt, vocabulary)
        lines = text.decode(errors="replace").split("\n")
        same = itertools.takewhile(
            lambda pair: pair[0] == pair[1], zip(before, lines, strict=False)
        )
        shared = len(list(same))
        yield {"tokens": len(episode.prompt_ids(number)), "lines": shared, "rest": lines[shared:]}
        before = lines
        text += b"".join(_bytes_of(turn.reply.ids, vocabulary))


def _prompt_bytes(prompt: Prompt, vocabulary: Sequence[bytes]) -> bytes:
    """An image's tokens, of which there may be a thousand, are shown as their number."""
    tokens = _bytes_of(prompt.ids, vocabulary)
    for _, start, stop in reversed(prompt.images):
        tokens[start:stop] = [b"[an image of %d tokens]" % (stop - start)]
    return b"".join(tokens)


def _turn(turn: Turn, vocabulary: Sequence[bytes]) -> dict[str, Any]:
    outcome = turn.outcome
    return _written(turn, vocabulary) | {
        "picture": turn.picture,
        "followsCut": turn.follows_cut,
        "summary": turn.summary and _written(turn.summary, vocabulary),
        "actions": list(map(_clipped, outcome.executed)),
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


def _parts(content: Content) -> list[str | dict[str, str]]:
    return [
        _clipped(part) if isinstance(part, str) else {"image": part.id} for part in content if part
    ]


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
