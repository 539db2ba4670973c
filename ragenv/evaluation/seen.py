"""Which observations a model met in training. Success on those may be mere memory."""

import hashlib
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ragenv.errors import UsageError, check_format_version
from ragenv.evaluation import scores
from ragenv.rollout import Episode
from ragenv.splits import normal_form

SEEN_FILE = "seen_observations.npz"
FORMAT_VERSION = 2


class Seen:
    """A set of observations. It keeps an eight-byte hash of each."""

    def __init__(self, hashes: Iterable[NDArray[np.uint64]] = ()) -> None:
        self._parts = [np.zeros(0, dtype=np.uint64), *hashes]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """The set in the folder of a model or of a checkpoint, or None if it has none."""
        path = folder / SEEN_FILE
        if not path.is_file():
            return None
        try:
            with np.load(path) as stored:
                version, hashes = int(stored["format_version"]), stored["hashes"]
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"{path} is damaged: {error}. Delete it to go on without.") from None
        check_format_version(version, FORMAT_VERSION, path)
        return cls([hashes])

    def write(self, folder: Path) -> None:
        np.savez(folder / SEEN_FILE, format_version=FORMAT_VERSION, hashes=self._merged())

    def add(self, episodes: Iterable[Episode]) -> None:
        """Add the observation of every turn, as a held-out task may start where another was midway."""
        observations = {turn.observation for each in episodes for turn in each.turns}
        self._parts.append(_hashes(map(_normal, observations)))

    def figures(self, episodes: Sequence[Episode]) -> scores.Figures:
        """The `share` of the tasks whose first observation is in the set, and success on the `others`."""
        groups = list(scores.by_task(episodes).values())
        firsts = [first_observation(group[0]) for group in groups]
        is_seen = np.isin(_hashes(map(_normal, firsts)), self._merged())
        is_seen |= np.isin(_hashes(firsts), self._merged())  # As a set of format 1 holds them.
        others = [each for n in np.flatnonzero(~is_seen) for each in groups[n]]
        return {
            "share": float(is_seen.mean()),
            "others": scores.success(others) if others else None,
        }

    def _merged(self) -> NDArray[np.uint64]:
        if len(self._parts) > 1:
            self._parts = [np.unique(np.concatenate(self._parts))]
        return self._parts[0]


def first_observation(episode: Episode) -> str:
    return episode.turns[0].observation if episode.turns else episode.final_observation


def _normal(observation: str) -> str:
    return normal_form(observation).strip()


def _hashes(texts: Iterable[str]) -> NDArray[np.uint64]:
    encoded = (text.encode(errors="surrogatepass") for text in texts)
    digests = b"".join(hashlib.blake2b(each, digest_size=8).digest() for each in encoded)
    return np.frombuffer(digests, dtype="<u8")
