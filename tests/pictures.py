"""Images for tests."""

import base64
import json

import numpy as np

from ragenv.images import Image


def noise(seed, height=32, width=32):
    rng = np.random.default_rng(seed)
    return Image.of(rng.integers(0, 256, (height, width, 3), dtype=np.uint8))


def png(seed):
    """The file of a small `noise`."""
    return base64.b64decode(noise(seed, 4, 4).to_base64())


def write_pictured(folder, count, question="What is this?"):
    """A dataset in which row n shows `png(n)`, and has the answer n. Returns its path."""
    for n in range(count):
        (folder / f"{n}.png").write_bytes(png(n))
    rows = [{"question": question, "image": f"{n}.png", "answer": n} for n in range(count)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / "rows.jsonl")
