"""Compares a finished run on images with plain transformers.

    python -m benchmarks.vision_logprobs RUN [--episodes N]

The run's last validation was sampled from the weights that it exported. This loads those weights and
their image processor as any user would, and scores each sampled token again. As in training, no
placeholder counts among the tokens that could have been sampled.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from ragenv.config.loader import read_layer
from ragenv.rollout import Row, read_episodes
from ragenv.rollout.rows import join_episodes
from ragenv_train.models.families import QWEN_VL


@torch.no_grad()
def gaps(model: Any, processor: Any, row: Row, temperature: float) -> list[float]:
    """For each sampled token of the row, how far its stored log-prob is from the plain model's."""
    config, ids = model.config, torch.from_numpy(row.ids)[None]
    pictures = [each.image.to_pillow() for each in row.images]
    placeholders = [config.image_token_id]
    if config.model_type in QWEN_VL:
        inputs = dict(processor(images=pictures, return_tensors="pt"))
        inputs["mm_token_type_ids"] = (ids == config.image_token_id).int()
        placeholders.append(config.video_token_id)
    else:
        inputs = dict(processor(images=[pictures], return_tensors="pt"))
    logits = model(input_ids=ids, **inputs).logits[0] / temperature
    logits[:, placeholders] = -torch.inf
    found = []
    for position in np.flatnonzero(row.sampled).tolist():
        allowed = list(row.allowed.get(position, range(logits.shape[1])))
        plain = logits[position - 1, allowed].log_softmax(-1)[allowed.index(row.ids[position])]
        found.append(abs(plain.item() - row.logprobs[position]))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--episodes", type=int, default=4)
    args = parser.parse_args()
    model = AutoModelForImageTextToText.from_pretrained(args.run / "model", dtype=torch.float32)
    processor = AutoImageProcessor.from_pretrained(args.run / "model")
    temperature = read_layer(args.run / "config.yaml")["val"]["temperature"] or 1.0
    episodes = read_episodes(max(args.run.glob("episodes/val-*.jsonl")))[: args.episodes]
    no_rewards = [[0.0] * len(episode.turns) for episode in episodes]
    rows = join_episodes(dict(enumerate(episodes)), no_rewards, "replies").split()
    found = [gap for row in rows for gap in gaps(model, processor, row, temperature)]
    images = sum(len(row.images) for row in rows)
    print(f"{len(found)} sampled tokens, in {len(rows)} rows with {images} images.")
    print(f"Gap in nats: mean {np.mean(found):.1e}, largest {max(found):.1e}.")


if __name__ == "__main__":
    main()
