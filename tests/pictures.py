"""Images for tests."""

import numpy as np

from ragenv.images import Image


def noise(seed, height=32, width=32):
    rng = np.random.default_rng(seed)
    return Image.of(rng.integers(0, 256, (height, width, 3), dtype=np.uint8))
