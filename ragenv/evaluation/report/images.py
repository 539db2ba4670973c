"""The images of an episode, as the page holds them and among the text that names them."""

from collections.abc import Sequence
from typing import Any

from ragenv.chat.message import Content
from ragenv.images import Image, data_url
from ragenv.rollout import Episode

_MOST_BYTES = 60_000
_MOST_PIXELS_IN_A_PNG = 640 * 640
_LONGEST_SIDE, _SHORTEST_SIDE = 768, 32
_JPEG_QUALITY = 75


def embedded(image: Image, size: int) -> dict[str, Any]:
    """The image's own width and height, and a data URL of about `size` bytes at most.

    A small drawing keeps its pixels. Any other image becomes a JPEG file, and is shrunk to fit.
    """
    (width, height), picture = image.size, image.to_pillow()
    size, side = min(size, _MOST_BYTES), min(max(image.size), _LONGEST_SIDE)
    url = data_url(picture, "png") if width * height <= _MOST_PIXELS_IN_A_PNG else ""
    while not url or (len(url) > size and side >= _SHORTEST_SIDE):
        picture.thumbnail((side, side))
        jpeg = data_url(picture, "jpeg", quality=_JPEG_QUALITY, optimize=True)
        url, side = min(url or jpeg, jpeg, key=len), side * 3 // 4
    return {"url": url, "width": width, "height": height}


def observations_and_results(episode: Episode) -> tuple[list[Content], list[list[Content]]]:
    """Each turn's observation and then the final one, and each turn's tool results.

    A name becomes an image only if that image was recorded with the text. An image that no text
    names, such as one of an opening chat, follows its observation.
    """
    recorded = [(turn.observation, turn.images) for turn in episode.turns]
    recorded.append((episode.final_observation, episode.final_images))
    results = [
        [_in_place(text, _images_for(text, recorded[number:])) for text in turn.outcome.results]
        for number, turn in enumerate(episode.turns, 1)
    ]
    observations = []
    for (text, images), results_before in zip(recorded, [[], *results], strict=True):
        content = _in_place(text, images)
        named = {part for each in (content, *results_before) for part in each}
        observations.append((*content, *(image for image in images if image not in named)))
    return observations, results


def _images_for(result: str, later: Sequence[tuple[str, Sequence[Image]]]) -> Sequence[Image]:
    """A result's images are recorded with the next turn, or with a later one after an agent's branch."""
    if "[image " not in result:
        return ()
    return next((images for text, images in later if result in text), later[0][1])


def _in_place(text: str, images: Sequence[Image]) -> Content:
    """The text with each image, once, in the place of its name."""
    rest: Content = ()
    for image in reversed(images):  # An observation's images follow its text.
        before, name, after = text.rpartition(repr(image))
        if name:
            text, rest = before, (image, after, *rest)
    return (text, *rest)
