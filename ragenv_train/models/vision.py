"""Puts images into a language model's input. The sampler, the learner, the critic and the reference all
get theirs from `Vision.decoder_inputs`.

The vision tower turns an image into features, one for each of its placeholders, and they replace those
tokens' embeddings. In Qwen-VL a token also has three positions. Text advances all three together. An
image's tokens get a row and a column, and the next text goes on from the largest. Here is an image of
two rows and two columns between the tokens a and b:

    token     a  .  .  .  .  b
    index     0  1  2  3  4  5
    time      0  1  1  1  1  3
    row       0  1  1  2  2  3
    column    0  1  2  1  2  3
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from torch import Tensor, nn

from ragenv.chat.message import PlacedImages
from ragenv.errors import UsageError
from ragenv.images import Image
from ragenv_train.models.image_processor import ImageProcessor

CACHE_BYTES = 1 << 30
_VALUES_PER_PASS = 1 << 23  # Of the tower's input. That is about ten images of 512 x 512 pixels.
_BLANK = Image.of(np.zeros((64, 64, 3), dtype=np.uint8))

Tensors = dict[str, Tensor]


class Tokens(NamedTuple):
    """Some tokens of one sequence."""

    images: PlacedImages
    """All the images of the sequence."""
    indices: NDArray[np.int64]
    """Where the tokens are in the sequence, in ascending order."""


class _Cache:
    """What was computed from the latest images, in the host's memory. Copies of a model share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # A sampler may run beside the learner.
        self._held: LRUCache[object, Tensors] = LRUCache(CACHE_BYTES, getsizeof=_bytes)

    def __deepcopy__(self, memo: object) -> "_Cache":
        return self

    def get(self, key: object) -> Tensors | None:
        with self._lock:
            return self._held.get(key)

    def put(self, key: object, tensors: Tensors) -> Tensors:
        if _bytes(tensors) <= CACHE_BYTES:
            with self._lock:
                self._held[key] = tensors
        return tensors


class Vision(nn.Module):
    """`model` is a vision-language model without its output layer."""

    def __init__(self, model: Any, processor: ImageProcessor) -> None:
        super().__init__()
        self.model, self.processor = model, processor
        self.is_frozen = False
        """Whether the tower never changes, so that each image's features are computed only once."""
        self._cache = _Cache()

    @property
    def tower(self) -> dict[str, nn.Module]:
        """All that comes before the language model, by its name in `model`."""
        decoder = self.model.get_decoder()
        return {name: child for name, child in self.model.named_children() if child is not decoder}

    def freeze(self) -> None:
        self.is_frozen = True
        for module in self.tower.values():
            module.requires_grad_(False)

    def decoder_inputs(self, embeddings: Tensor, parts: Sequence[Tokens]) -> dict[str, Any]:
        """The language model's keyword arguments, for the tokens of all `parts` in one row.

        `embeddings` [tokens, H] are those of the tokens' ids.
        """
        inputs: dict[str, Any] = {}
        if self.processor.has_grid:
            positions = np.concatenate([self.positions(part) for part in parts], axis=1)
            inputs["position_ids"] = torch.from_numpy(positions).to(embeddings.device)[:, None]
        images, rows = self._feature_rows(parts)
        if images:
            places = torch.from_numpy(np.flatnonzero(rows >= 0)).to(embeddings.device)
            features = torch.cat(self._features(images, embeddings.device)).float()
            features = features.index_select(0, torch.from_numpy(rows[rows >= 0]).to(places.device))
            embeddings = embeddings.index_copy(0, places, features[:, 0].to(embeddings.dtype))
            if features.shape[1] > 1:  # Qwen3-VL adds more features after each of its first layers.
                inputs["visual_pos_masks"] = torch.from_numpy(rows >= 0).to(places.device)[None]
                inputs["deepstack_visual_embeds"] = features.unbind(1)[1:]
        elif torch.is_grad_enabled() and not self.is_frozen:
            # Under FSDP, every rank must have a gradient for each weight.
            embeddings = embeddings + 0 * self._features([_BLANK], embeddings.device)[0].sum()
        return inputs | {"inputs_embeds": embeddings[None]}

    def positions(self, part: Tokens) -> NDArray[np.int64]:
        """[3, tokens]: Qwen-VL's time, row and column for each token."""
        positions = np.tile(part.indices, (3, 1))
        for image, start, stop in part.images:
            rows, columns = self.processor.layout(image).grid or (1, stop - start)
            first, last = np.searchsorted(part.indices, [start, stop])
            within = part.indices[first:last] - start
            own = np.stack([0 * within, within // columns, within % columns])
            positions[:, first:last] += own - within
            positions[:, last:] -= rows * columns - max(rows, columns)
        return positions

    def _feature_rows(self, parts: Sequence[Tokens]) -> tuple[list[Image], NDArray[np.int64]]:
        """The images that the tokens read, and each token's row among all their features, or -1."""
        rows = np.full(sum(len(part.indices) for part in parts), -1)
        first_rows: dict[Image, int] = {}
        row_count = token_count = 0
        for images, indices in parts:
            for image, start, stop in images:
                if not len(indices) or stop <= indices[0] or start > indices[-1]:
                    continue
                own_rows = self.processor.layout(image).feature_rows
                if len(own_rows) != stop - start:
                    raise UsageError(
                        f"The policy has {stop - start} tokens for an image, and its critic or "
                        f"teacher has {len(own_rows)}. Choose models with one image processor."
                    )
                if image not in first_rows:
                    first_rows[image] = row_count
                    row_count += int(own_rows.max()) + 1
                first, last = np.searchsorted(indices, [start, stop])
                read = own_rows[indices[first:last] - start]
                read = np.where(read < 0, -1, first_rows[image] + read)
                rows[token_count + first : token_count + last] = read
            token_count += len(indices)
        return list(first_rows), rows

    def _features(self, images: list[Image], device: torch.device) -> list[Tensor]:
        """For each image, [placeholders, layers that take features, H]."""
        if not self.is_frozen:
            return self._encode(images, self._cached_input, device, _VALUES_PER_PASS)
        # A pass in bf16 may use features from one in fp32, but the export's check in fp32 needs its own.
        kind = "rounded" if torch.is_autocast_enabled(device.type) else "exact"
        get = self._cache.get
        found = {image: get(("exact", image.id)) or get((kind, image.id)) for image in images}
        missing = [image for image, features in found.items() if features is None]
        # A CPU is no slower with one image at a time, and its rounding is then always the same.
        most = _VALUES_PER_PASS if device.type == "cuda" else 0
        with torch.no_grad():
            computed = self._encode(missing, self.processor.tower_input, device, most)
        for image, features in zip(missing, computed, strict=True):
            held = {"features": features.to("cpu", copy=True)}
            found[image] = self._cache.put((kind, image.id), held)
        return [each["features"].to(device) for each in found.values() if each]

    def _cached_input(self, image: Image) -> Tensors:
        key = ("input", image.id)
        return self._cache.get(key) or self._cache.put(key, self.processor.tower_input(image))

    def _encode(
        self,
        images: list[Image],
        input_of: Callable[[Image], Tensors],
        device: torch.device,
        most_values: int,
    ) -> list[Tensor]:
        """Run the tower. Each of its passes ends with the image that takes it past `most_values`."""
        features: list[Tensor] = []
        inputs: list[Tensors] = []
        values = 0
        for number, image in enumerate(images, start=1):
            inputs.append(input_of(image))
            values += inputs[-1]["pixel_values"].numel()
            if values > most_values or number == len(images):
                joined = {key: torch.cat([each[key] for each in inputs]) for key in inputs[0]}
                layouts = map(self.processor.layout, images[number - len(inputs) : number])
                counts = [int(layout.feature_rows.max()) + 1 for layout in layouts]
                features += self._run_tower(joined, device).split(counts)
                inputs, values = [], 0
        return features

    def _run_tower(self, inputs: Tensors, device: torch.device) -> Tensor:
        on_device = {key: value.to(device) for key, value in inputs.items()}
        output = self.model.get_image_features(**on_device, return_dict=True)
        layers = [output.pooler_output, *getattr(output, "deepstack_features", ())]
        return torch.stack([_as_rows(layer) for layer in layers], dim=1)


def _as_rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """[placeholders, H]. Some families give one tensor for all images, and others one for each."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])


def _bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
