from dataclasses import replace

import numpy as np
import pytest

from ragenv.chat.message import PlacedImage
from ragenv_train.learner.packing import pack
from tests.models import make_batch, make_row, random_rows
from tests.pictures import noise


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("budget", [1, 100, 10_000])
def test_each_token_is_scored_once_from_its_own_prefix(seed, budget):
    rows = random_rows(seed)
    batch = make_batch(rows)
    micros = pack(batch, np.arange(len(batch)), budget, shared=True)
    assert sorted(token for micro in micros for token in micro.tokens) == list(range(len(batch)))
    for micro in micros:
        prefixes = [
            tuple(ids[: n + 1])
            for ids, _, start, _ in micro.branches
            for n in range(start, len(ids))
        ]
        assert len(set(prefixes)) == len(prefixes) == micro.size
        assert micro.size <= budget or len(micro.branches) == 1
        for token, node in zip(micro.tokens, micro.nodes, strict=True):
            assert prefixes[node] == tuple(rows[batch.row_N[token]].ids[: batch.position_N[token]])


@pytest.mark.parametrize(("other_seed", "size"), [(0, 5), (1, 8)])
def test_equal_ids_share_nothing_from_where_their_images_differ(other_seed, size):
    ids = [5, 6, 7, 7, 9, 2]
    rows = [
        replace(make_row(episode, ids, [0] * 5 + [1]), images=(PlacedImage(noise(seed), 2, 4),))
        for episode, seed in enumerate([0, other_seed, other_seed])
    ]
    [micro] = pack(make_batch(rows), np.arange(3), 100, shared=True)
    assert micro.size == size
    assert all(branch.ids.tolist() == ids[:-1] for branch in micro.branches)
    first, second, third = micro.nodes[np.argsort(micro.tokens)]
    assert second == third and (first == second) == (other_seed == 0)


def test_plain_rows_are_charged_in_full():
    rows = [make_row(n, [1] * 9 + [n, 2], [0] * 10 + [1]) for n in range(4)]
    batch = make_batch(rows)
    assert [len(pack(batch, np.arange(4), 20, shared)) for shared in (True, False)] == [1, 2]


def test_the_rows_of_an_episode_are_one_sequence_of_trained_tokens():
    rows = [make_row(0, [9] * (n + 1), [0] + [1] * n, reward=n == 1) for n in (7, 3, 1)]
    batch = make_batch([*rows, make_row(2, [9, 9], [0, 1])])
    assert batch.mask_ET.sum(axis=1).tolist() == [11, 1]
    assert batch.episode_N.tolist() == [0] * 11 + [1]
    assert batch.by_episode(batch.rewards_N)[0].tolist() == [0] * 10 + [1]
