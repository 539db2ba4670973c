import base64
import io
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from ragenv.errors import UsageError
from ragenv.images import MAX_BYTES, MAX_SIDE, Image
from tests.pictures import noise


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def test_an_image_is_its_pixels_and_its_shape():
    array = noise(0, 4, 6).pixels.copy()
    image = Image.of(array)
    assert image is noise(0, 4, 6) is pickle.loads(pickle.dumps(image))
    assert image != Image.of(array.reshape(6, 4, 3)) and image.size == (6, 4)
    array[0, 0, 0] ^= 1  # An environment draws its next frame into the same array.
    assert Image.of(array) != image == Image.of(image.pixels.copy())


@pytest.mark.parametrize(
    ("kind", "options"), [("PNG", {}), ("BMP", {}), ("WEBP", {"lossless": True})]
)
def test_a_lossless_file_gives_the_same_image(kind, options):
    assert Image.decode(saved(noise(0).to_pillow(), kind, **options)) == noise(0)


def test_a_photo_is_held_and_stored_as_its_file():
    file = saved(noise(0, 8, 8).to_pillow().resize((1024, 768)), "JPEG")
    photo = Image.decode(file)
    assert photo.size == (1024, 768) and Image.of(photo.pixels.copy()) is photo
    assert base64.b64decode(photo.to_base64()) == file
    sent = pickle.dumps(photo)
    assert len(sent) < len(file) + 200 and pickle.loads(sent) is photo


def test_a_file_gives_what_a_viewer_shows():
    turned = PIL.Image.Exif()
    turned[0x0112] = 6  # The camera was held on its side.
    upright = Image.decode(saved(noise(0, 4, 6).to_pillow(), exif=turned))
    assert np.array_equal(upright.pixels, np.rot90(noise(0, 4, 6).pixels, -1))
    clear = PIL.Image.new("RGBA", (2, 2), (0, 0, 0, 0))
    assert Image.decode(saved(clear)).pixels.min() == 255
    deep_grey = PIL.Image.fromarray(np.full((2, 2), 0x8000, dtype=np.uint16))
    assert Image.decode(saved(deep_grey)).pixels.tolist() == [[[128] * 3] * 2] * 2


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.zeros((4, 4, 3)), "not an array of float64"),
        (np.zeros((3, 4, 4), np.uint8), r"shape \(3, 4, 4\)"),
        (np.zeros((4, 4), np.uint8), r"shape \(4, 4\)"),
        (np.zeros((0, 4, 3), np.uint8), "has 4 x 0"),
        (np.zeros((1, MAX_SIDE + 1, 3), np.uint8), "has 4097 x 1"),
        ("board.png", "not str"),
    ],
)
def test_other_values_are_refused(value, message):
    with pytest.raises(UsageError, match=message):
        Image.of(value)


def test_bad_files_are_refused_and_a_large_one_before_it_is_unpacked():
    whole = saved(noise(0).to_pillow())
    header_of_a_large_one = saved(PIL.Image.new("1", (MAX_SIDE + 1, 8)))[:60]
    for data, message in [
        (whole[: len(whole) // 2], "damaged"),
        (b"<svg/>", "none of these formats"),
        (header_of_a_large_one, "has 4097 x 8"),
        (whole + bytes(MAX_BYTES), "32 MiB"),
    ]:
        with pytest.raises(UsageError, match=message):
            Image.decode(data)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright_whatever_else_its_metadata_holds(orientation):
    metadata = PIL.Image.Exif()
    metadata.update({0x0112: orientation, 0x010F: "camera"})
    file = saved(noise(0, 4, 6).to_pillow(), "JPEG", exif=metadata)
    expected = np.asarray(PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file))))
    # The camera's name becomes the value of a tag that must be a number.
    odd = file.replace(b"\x01\x0f\x00\x02", b"\x01\x00\x00\x02")
    assert odd != file and np.array_equal(Image.decode(odd).pixels, expected)


def test_decoding_in_threads_leaves_the_warning_filters_alone():
    file, before = saved(noise(0, 200, 200).to_pillow()), list(warnings.filters)
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(Image.decode, [file] * 120))
    assert warnings.filters == before


def test_a_large_frame_is_held_compressed():
    frame = np.full((400, 600, 3), 255, np.uint8)
    frame[200:260, 100:200] = 30
    image = Image.of(frame)
    assert len(pickle.dumps(image)) < frame.nbytes / 20 and np.array_equal(image.pixels, frame)
