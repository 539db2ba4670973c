"""What a vision-language model makes of an image: its ids in a prompt, and its tower's input."""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import ProcessorMixin
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from ragenv.chat.image_tokens import ImageTokens, TextOnly
from ragenv.chat.message import Ids, ImageRefused
from ragenv.config.resolve import TINY_VISION, VISION_MODELS
from ragenv.errors import UsageError, first_line, suggest
from ragenv.files.text import write_text
from ragenv.images import Image
from ragenv.user.code import warn_once
from ragenv_train.config.models import ModelSettings
from ragenv_train.config.stored import find_prompt_format
from ragenv_train.models.families import QWEN_VL, takes_images
from ragenv_train.models.loading import explained, load_config, load_tokenizer, source_of
from ragenv_train.models.tiny import tiny_image_processor

# SmolVLM's own settings enlarge every image to 2,048 pixels, and cut it into 17 tiles.
_ONE_TILE = {"do_image_splitting": False, "do_resize": False}
# Qwen-VL's own let one photo take 16,384 tokens.
_MOST_QWEN_TOKENS = 1024


class ImageLayout(NamedTuple):
    """The tokens of an image of one size."""

    ids: Ids
    feature_rows: NDArray[np.int64]
    """For each id, the row of the image's features that it reads, or -1 if it is no placeholder."""
    grid: tuple[int, int] | None
    """In Qwen-VL, the rows and columns in which the tokens lie."""


@functools.cache  # A dataset's images may have thousands of sizes, which have few layouts.
def _layout(ids: Ids, grid: tuple[int, int] | None, placeholder: int) -> ImageLayout:
    is_placeholder = np.array(ids) == placeholder
    return ImageLayout(ids, np.where(is_placeholder, is_placeholder.cumsum() - 1, -1), grid)


class ImageProcessor:
    """A model's `ImageTokens`. `options` are those of `model.image_processor`.

    Its files are read at the first use, so that a run can be planned from the model's config alone.
    """

    def __init__(self, name: str, subfolder: str, config: Any, options: dict[str, Any]) -> None:
        self._name, self._subfolder, self._config, self._options = name, subfolder, config, options
        self.has_grid = config.model_type in QWEN_VL
        """Whether the model gives each token three positions: its time, its row and its column."""
        videos = [config.video_token_id] if self.has_grid else []
        self.reserved_ids: Ids = (config.image_token_id, *videos)
        self._layouts: dict[tuple[int, int], ImageLayout] = {}

    def __deepcopy__(self, memo: object) -> "ImageProcessor":
        return self

    def expand(self, image: Image) -> Ids:
        return self.layout(image).ids

    def layout(self, image: Image) -> ImageLayout:
        if image.size not in self._layouts:
            ids, grid = self._ids_in_a_grid(image) if self.has_grid else (self._tiles(image), None)
            self._layouts[image.size] = _layout(ids, grid, self.reserved_ids[0])
        return self._layouts[image.size]

    def model_inputs(self, image: Image, ids: Tensor) -> dict[str, Tensor]:
        """What plain transformers needs besides the `ids` [1, tokens] of a prompt with this image."""
        kinds = {"mm_token_type_ids": (ids == self.reserved_ids[0]).int()} if self.has_grid else {}
        return self._process(image) | kinds

    def tower_input(self, image: Image) -> dict[str, Tensor]:
        """The arguments of `get_image_features`. Those of several images can be concatenated."""
        if self.has_grid:
            return self._process(image)
        # Every tile is a full square, so each can be an image of its own and needs no mask.
        return {"pixel_values": self._process(image)["pixel_values"].transpose(0, 1)}

    def save(self, folder: Path) -> None:
        """Write the files from which `AutoProcessor` makes what this one does."""
        self._processor.save_pretrained(folder)
        stored: dict[str, Any] = {}
        if self._name != TINY_VISION:
            source = source_of(self._name)
            stored, _ = ProcessorMixin.get_processor_dict(source, subfolder=self._subfolder)
        stored.pop("chat_template", None)  # The tokenizer writes it.
        stored["image_processor"] = json.loads(self._processor.to_json_string())
        if not self.has_grid:
            stored["image_seq_len"] = self._tokens_per_tile
        write_text(folder / "processor_config.json", json.dumps(stored, indent=2) + "\n")

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """The changes to the model's own processor. A model that ragenv wrote has them already."""
        given = self._options
        if self._name == TINY_VISION or find_prompt_format(self._name, self._subfolder):
            return given
        if not self.has_grid:
            return given if given.get("do_image_splitting") else _ONE_TILE | given
        vision = self._config.vision_config
        most_pixels = _MOST_QWEN_TOKENS * (vision.patch_size * vision.spatial_merge_size) ** 2
        return given if "size" in given else {"max_pixels": most_pixels} | given

    @functools.cached_property
    def _processor(self) -> Any:
        # The keys are checked first, since `from_pretrained` would obey one such as `proxies`.
        known = self._load({}).valid_kwargs.__annotations__
        if unknown := next((key for key in self._options if key not in known), None):
            raise UsageError(
                f"model.image_processor has no key {unknown}. {suggest(unknown, known)}"
            )
        return self._load(self.options)

    def _load(self, options: dict[str, Any]) -> Any:
        with explained(self._name):
            if self._name == TINY_VISION:
                return tiny_image_processor(options)
            return AutoImageProcessor.from_pretrained(
                source_of(self._name), subfolder=self._subfolder, trust_remote_code=False, **options
            )

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._name, self._subfolder)

    @property
    def _tokens_per_tile(self) -> int:
        tile_side = self._processor.max_image_size["longest_edge"]
        token_side = self._config.vision_config.patch_size * self._config.scale_factor
        if tile_side % token_side:
            raise UsageError(
                f"model.image_processor.max_image_size must be a multiple of {token_side} pixels."
            )
        return int((tile_side // token_side) ** 2)

    def _process(self, image: Image, **more: Any) -> dict[str, Tensor]:
        processor = self._processor
        try:
            return dict(processor(images=[image.to_pillow()], return_tensors="pt", **more))
        except ValueError as error:
            width, height = image.size
            raise ImageRefused(
                f"{self._name} cannot take an image of {width} x {height} pixels: {first_line(error)}"
            ) from error

    def _ids_in_a_grid(self, image: Image) -> tuple[Ids, tuple[int, int]]:
        _, rows, columns = self._process(image)["image_grid_thw"][0].tolist()
        merged = self._config.vision_config.spatial_merge_size
        rows, columns = rows // merged, columns // merged
        return self.reserved_ids[:1] * (rows * columns), (rows, columns)

    def _tiles(self, image: Image) -> Ids:
        """SmolVLM reads any tiles row by row, and then the whole image as one more."""
        counts = self._process(image, return_row_col_info=True)
        rows, columns = int(counts["rows"][0][0]), int(counts["cols"][0][0])
        around, tile = "<fake_token_around_image>", "<image>" * self._tokens_per_tile
        lines = [
            "".join(f"{around}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        tiles = "\n".join(lines) + "\n\n" if lines else ""
        text = f"{tiles}{around}<global-img>{tile}{around}"
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))


def load_image_processor(model: ModelSettings) -> ImageProcessor | None:
    """None if the model cannot be shown images."""
    config = load_config(model.name, model.subfolder)
    if not takes_images(config):
        return None
    return ImageProcessor(model.name, model.subfolder, config, model.image_processor)


def load_image_tokens(model: ModelSettings) -> ImageTokens:
    if processor := load_image_processor(model):
        return processor
    config = load_config(model.name, model.subfolder)
    if model.image_processor or model.train_vision is not None:
        warn_once(
            f"model.image_processor and model.train_vision have no effect, since {model.name} is "
            "shown no images."
        )
    why = "reads only text, and cannot be shown an image"
    if hasattr(config, "vision_config"):
        why = f"is of the family {config.model_type}, to which ragenv can show only text"
    return TextOnly(
        f"The model {model.name} {why}. Choose a SmolVLM or a Qwen-VL with --model, such as "
        f"{', '.join(VISION_MODELS.values())}."
    )


def require_vision(model: ModelSettings, tag: str) -> None:
    """Refuse a model that reads only text, for an environment that shows images."""
    if isinstance(tokens := load_image_tokens(model), TextOnly):
        raise UsageError(f"{tag} shows images. {tokens.reason}")
