"""Requests that hold images, and the proof that a sampler answers them as plain transformers does."""

import numpy as np
import torch

from ragenv.chat.message import PlacedImage
from ragenv.rollout import Request, Sampling
from tests.pictures import noise
from tests.vision_models import plain_logprobs

# In the small Qwen-VL, the first and the last have 24 tokens, which is more than a page.
WIDE, TALL, OTHER_WIDE = noise(0, 64, 96), noise(1, 50, 20), noise(2, 64, 96)


def request_of(processor, *pieces, max_tokens=3, seed=0):
    """Each piece is an image, or a range of ids."""
    ids, images = (), ()
    for piece in pieces:
        own = tuple(piece) if isinstance(piece, range) else processor.expand(piece)
        if not isinstance(piece, range):
            images += (PlacedImage(piece, len(ids), len(ids) + len(own)),)
        ids += own
    return Request(ids, max_tokens, Sampling(), seed, frozenset(), images=images)


def image_requests(processor, max_tokens=3):
    """They share a start, and then differ in the seed, in an image alone, or in the images' places."""
    start, text = range(40, 57), range(60, 80)
    prompts = [
        (start, WIDE, text, TALL, text),
        (start, WIDE, text, TALL, text),
        (start, OTHER_WIDE, text, TALL, text),
        (start, WIDE, range(4, 5), WIDE, range(5, 7)),
        (start, TALL),
        (start, text),
    ]
    return [
        request_of(processor, *pieces, max_tokens=max_tokens, seed=seed)
        for seed, pieces in enumerate(prompts)
    ]


@torch.no_grad()
def gap_to_plain(model, processor, requests, replies):
    """The largest difference between the replies' log-probs and those of plain transformers."""
    gaps = []
    for request, reply in zip(requests, replies, strict=True):
        ids = request.prompt_ids + reply.ids
        expected = plain_logprobs(model, processor._processor, ids, request.images)
        gaps.append(np.abs(expected[-len(reply.ids) :].numpy() - reply.logprobs).max())
    return max(gaps)
