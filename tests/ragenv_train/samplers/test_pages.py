import numpy as np
import pytest

pytest.importorskip("triton")

from ragenv.chat.message import PlacedImage
from ragenv_train.kernels.paged_cache import PAGE
from ragenv_train.samplers.cursor import Cursor
from ragenv_train.samplers.paged.pages import SPARE_PAGE, Pages
from tests.pictures import noise


@pytest.mark.parametrize("seed", range(20))
def test_a_sequence_always_reads_its_own_prefix_and_the_first_always_runs(seed):
    """Each row of a pretended cache holds the prefix that was computed into it."""
    rng = np.random.default_rng(seed)
    pages, cache, cursors, ended = Pages(int(rng.integers(10, 30))), {}, [], [[1]]

    def compute(cursor, stop):
        for position in range(cursor.computed, stop):
            page = pages.of(cursor)[position // PAGE]
            assert SPARE_PAGE < page <= pages.count
            cache[page, position % PAGE] = cursor.ids[: position + 1].tobytes()
        cursor.computed = stop

    for _ in range(60):
        for _ in range(rng.integers(3)):
            prompt = ended[rng.integers(len(ended))][:90] + [1] * int(rng.integers(30))
            cursors.append(Cursor(prompt).fork(int(rng.integers(1, 40))))
        running = pages.schedule(cursors, steps=8)
        assert running == cursors[: max(len(running), 1)]
        for cursor in running:
            compute(cursor, cursor.length - 1)
        for cursor in running:
            cursor.extend(
                rng.choice([1, 2], min(8, len(cursor.ids) - cursor.length), p=[0.95, 0.05])
            )
            compute(cursor, cursor.length - 1)
        for cursor in running:
            for position in range(cursor.computed):
                found = cache[pages.of(cursor)[position // PAGE], position % PAGE]
                assert found == cursor.ids[: position + 1].tobytes()
        for cursor in list(cursors):
            if cursor.length == len(cursor.ids) or rng.random() < 0.05:
                cursors.remove(cursor)
                ended.append(cursor.ids[: cursor.length].tolist())

    whole = Cursor([3] * (pages.count * PAGE))
    assert pages.schedule([whole], steps=1) == [whole], "A page was lost."


def test_equal_ids_share_no_page_past_a_difference_in_their_images():
    pages, ids = Pages(20), [1] * (3 * PAGE + 1)
    one, other = ((PlacedImage(noise(seed), PAGE + 1, PAGE + 5),) for seed in (0, 1))
    cursors = [Cursor(ids, one), Cursor(ids, other).fork(2), Cursor(ids, other), Cursor(ids, one)]
    pages.schedule(cursors, steps=1)
    assert [cursor.computed for cursor in cursors] == [0, PAGE, 3 * PAGE, 3 * PAGE]


def test_the_longest_unused_page_is_evicted_first_and_from_the_end_of_its_sequence():
    pages = Pages(5)

    def cached_tokens(token, length=2 * PAGE + 1):
        cursor = Cursor([token] * length)
        pages.schedule([cursor], steps=1)
        cached, cursor.computed = cursor.computed, length
        return cached

    assert [cached_tokens(1), cached_tokens(2), cached_tokens(3, PAGE + 1)] == [0, 0, 0]
    assert [cached_tokens(2), cached_tokens(1)] == [2 * PAGE, PAGE]
