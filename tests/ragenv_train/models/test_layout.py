import numpy as np
import pytest
import torch

from ragenv_train.learner.packing import pack
from ragenv_train.models.layout import Branch, _block_bounds, _block_keys, lay_out
from ragenv_train.models.segments import attend_by_segments, find_segments
from tests.models import make_batch, random_rows


def random_pass(rng):
    """Branches in any order over a tree of which a part is already stored, as in the sampler."""
    paths, branches = [np.arange(rng.integers(1, 200))], []
    count = len(paths[0])
    for number in range(rng.integers(1, 30) + 8):
        parent = paths[rng.integers(len(paths))]
        start = int(rng.integers(len(parent) + 1))
        new = int(rng.choice([1, 1, 5, 130]))
        paths.append(np.concatenate([parent[:start], count + np.arange(new)]))
        count += new
        branches += [Branch(paths[-1], paths[-1], start)] * (number >= 8)
    return branches


@pytest.mark.parametrize("seed", range(30))
def test_each_token_sees_each_of_its_ancestors_once_and_nothing_else(seed):
    branches = random_pass(np.random.default_rng(seed))
    layout = lay_out(branches, torch.device("cpu"))
    wanted = [
        nodes[: n + 1].tolist() for _, nodes, start, _ in branches for n in range(start, len(nodes))
    ]
    size = layout.queries.shape[1]
    for token, (slot, ancestors) in enumerate(zip(layout.slots.tolist(), wanted, strict=True)):
        block, place = divmod(slot, size)
        assert layout.queries[block, place] == token
        assert sorted(layout.keys[block][layout.visible[block, place]].tolist()) == ancestors
    assert layout.queries.numel() <= 2 * len(wanted)
    assert layout.visible.any(-1).all()  # A spare slot that saw nothing would give NaN.


def test_the_worked_examples():
    paths = [([0, 1, 2], 0), ([0, 1, 3, 4], 2), ([0, 5], 1)]
    branches = [Branch(np.array(nodes), np.array(nodes), start) for nodes, start in paths]
    assert _block_bounds(branches, max_queries=4, max_keys=99) == [0, 4, 6]
    assert _block_bounds(branches, max_queries=4, max_keys=4) == [0, 3, 5, 6]
    nodes, depths, sees = _block_keys(branches, np.array([1, 2]), np.array([3, 1]))
    assert (nodes.tolist(), depths.tolist()) == ([0, 1, 5, 3, 4], [0, 1, 1, 2, 3])
    assert sees.tolist() == [[1, 1, 0, 1, 1], [1, 0, 1, 0, 0]]


def test_long_separate_histories_do_not_share_a_block():
    paths = [np.concatenate([np.arange(10), 10 + 300 * n + np.arange(300)]) for n in range(16)]
    layout = lay_out([Branch(path, path, 309) for path in paths], torch.device("cpu"))
    assert layout.visible.shape == (16, 1, 320)


def test_the_segments_of_the_worked_example():
    paths = [([0, 1, 2], 0), ([0, 1, 3, 4], 2), ([0, 5], 1)]
    branches = [Branch(np.array(nodes), np.array(nodes), start) for nodes, start in paths]
    found = [(keys.start, keys.stop, queries.stop) for keys, queries in find_segments(branches)]
    assert found == [(0, 1, 6), (1, 2, 5), (2, 3, 3), (3, 5, 5), (5, 6, 6)]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("max_keys", [3, 256])
def test_attention_by_segments_has_the_values_and_gradients_of_a_dense_mask(
    seed, max_keys, monkeypatch
):
    monkeypatch.setattr("ragenv_train.models.segments._MAX_KEYS", max_keys)
    batch = make_batch(random_rows(seed))
    [micro] = pack(batch, np.arange(len(batch)), 10_000, shared=True)
    sees = torch.zeros(micro.size, micro.size, dtype=torch.bool)
    for _, nodes, start, _ in micro.branches:
        for depth in range(start, len(nodes)):
            sees[nodes[depth], nodes[: depth + 1]] = True
    torch.manual_seed(seed)
    inputs = [torch.randn(1, heads, micro.size, 8, requires_grad=True) for heads in (4, 2, 2)]
    found = attend_by_segments(*inputs, find_segments(micro.branches), 0.7)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *inputs, attn_mask=sees, scale=0.7, enable_gqa=True
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    direction = torch.randn_like(found)
    gradients = [torch.autograd.grad(each, inputs, direction) for each in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)
