"""Each Triton kernel against its plain twin: on a GPU if there is one, and else under the interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from ragenv_train.kernels import drawing, layers, paged_attention, paged_cache, softmax
from ragenv_train.kernels.paged_cache import PAGE, LayerCache, Rotation
from tests.interpreter import IS_INTERPRETED, KERNEL_DEVICE

HALF = torch.float16 if IS_INTERPRETED else torch.bfloat16  # The interpreter cannot multiply bf16.
DTYPES = [torch.float32, HALF]


@pytest.fixture(autouse=True)
def seeded_on_the_device():
    torch.manual_seed(0)
    with torch.device(KERNEL_DEVICE):
        yield


def assert_close(found, expected, dtype=torch.float32):
    tolerance = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}[dtype]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def cache_of(pages, key_heads, dim, dtype):
    cache = LayerCache(key_heads, dim, dtype, torch.device(KERNEL_DEVICE))
    cache.resize(pages)
    with torch.inference_mode():
        cache.rows.fill_(torch.nan)
    return cache


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "width"), [(37, 48), (3, 896), (2, 1536)])
def test_add_and_norm(dtype, tokens, width):
    residual, added, weight = (
        torch.randn(tokens, width),
        torch.randn(tokens, width).to(dtype),
        torch.randn(width),
    )
    plain_residual = residual.clone()
    expected = layers.plain_add_and_norm(plain_residual, added, weight, 0.1)
    assert_close(layers.add_and_norm(residual, added, weight, 0.1), expected, dtype)
    assert_close(residual, plain_residual)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "width"), [(37, 48), (2, 2500)])
def test_swiglu(dtype, tokens, width):
    both = (3 * torch.randn(tokens, 2 * width)).to(dtype)
    assert_close(layers.swiglu(both), layers.plain_swiglu(both), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", ["other", "llama", "qwen3"])
@pytest.mark.parametrize("dim", [64, 24])
@torch.inference_mode()
def test_store(dtype, family, dim):
    heads, rows = torch.randn(5, 7 + 2 * 2, dim).to(dtype), torch.tensor([40, 3, 17, 16, 47])
    norms = (torch.randn(dim), torch.randn(dim), 0.1) if family == "qwen3" else ()
    rotation = None if family == "other" else Rotation(*torch.randn(2, 5, dim), *norms)
    cache, plain = cache_of(3, 2, dim, dtype), cache_of(3, 2, dim, dtype)
    expected = paged_cache.plain_store(heads, plain, rows, rotation)
    assert_close(paged_cache.store(heads, cache, rows, rotation), expected, dtype)
    assert_close(cache.rows, plain.rows, dtype)


@pytest.mark.parametrize("block", [1, 16])
@pytest.mark.parametrize(
    ("dtype", "heads", "key_heads", "dim", "window", "cap"),
    [
        (HALF, 14, 2, 64, None, None),
        (torch.float32, 2, 2, 8, None, None),
        (torch.float32, 6, 2, 80, 40, None),
        (torch.float32, 20, 1, 16, 3, 1.5),
    ],
)
@torch.inference_mode()
def test_attend(block, dtype, heads, key_heads, dim, window, cap):
    """The pages are shuffled, and each row that no sequence has written holds NaN."""
    lengths = [150, 19, 1]
    cache = cache_of(30, key_heads, dim, dtype)
    table = torch.randperm(30, dtype=torch.int32).view(3, 10)
    for pages, length in zip(table, lengths, strict=True):
        depths = torch.arange(length)
        rows = pages[depths // PAGE] * PAGE + depths % PAGE
        cache.rows[rows] = torch.randn(length, 2 * key_heads, dim).to(dtype)
    positions = torch.cat(
        [(torch.arange(block) + max(0, n - 11)).clamp(max=n - 1) for n in lengths]
    )
    where = paged_attention.Queries(
        positions, torch.arange(3).repeat_interleave(block), table, block
    )
    given = (torch.randn(len(positions), heads, dim).to(dtype), cache, where, 0.2, window, cap)
    found = paged_attention.attend(*given)
    assert found.isfinite().all()
    assert_close(found, paged_attention.plain_attend(*given), dtype)


@pytest.mark.parametrize("vocabulary", [300, 5000])
@pytest.mark.parametrize("greedy", [False, True])
def test_draw(vocabulary, greedy):
    logits = 3 * torch.randn(12, vocabulary)
    logits[:6, : vocabulary // 2] = -torch.inf  # As after top-k.
    logits[3:9, -vocabulary // 4 :] = -torch.inf
    logits[9, [7, 250]] = 30  # Of two equal logits, greedy takes the first.
    uniforms = None if greedy else torch.rand(12, dtype=torch.float64)
    tokens, logprobs = drawing.draw(logits, 1.3, uniforms)
    expected_tokens, expected_logprobs = drawing.plain_draw(logits, 1.3, uniforms)
    assert tokens.tolist() == expected_tokens.tolist()
    assert_close(logprobs, expected_logprobs)


def test_the_ends_of_the_unit_interval_draw_no_excluded_token():
    logits = torch.full((2, 7000), -torch.inf)
    logits[:, 2100:4500] = torch.randn(2400)
    uniforms = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    assert drawing.draw(logits, 1.0, uniforms)[0].tolist() == [2100, 4499]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("greedy", [False, True])
def test_broken_logits_give_a_valid_token_with_no_finite_logprob(greedy):
    logits = torch.randn(3, 2100)
    logits[0], logits[1, 2077], logits[2, 5] = torch.nan, torch.nan, torch.inf
    uniforms = None if greedy else torch.rand(3, dtype=torch.float64)
    tokens, logprobs = drawing.draw(logits, 1.0, uniforms)
    assert ((tokens >= 0) & (tokens < 2100)).all()
    assert not logprobs.isfinite().any()


@pytest.mark.parametrize("vocabulary", [300, 9000])
def test_log_sum_and_entropy(vocabulary):
    logits = 4 * torch.randn(4, vocabulary) + torch.tensor([[0], [60], [-60], [0]])
    logits[3] += torch.linspace(0, 30, vocabulary)  # Each tile then raises the highest score.
    found = softmax.log_sum_and_entropy(logits, 1.4)
    assert_close(found, softmax.plain_log_sum_and_entropy(logits, 1.4))


@pytest.mark.parametrize("dtype", DTYPES)
def test_logit_gradient_and_its_twin_agree_with_autograd(dtype):
    logits, targets = (3 * torch.randn(3, 5000)).requires_grad_(), torch.tensor([5, 700, 4999])
    log_sums, entropies = softmax.plain_log_sum_and_entropy(logits, 1.4)
    logprobs = 1.4 * logits[range(3), targets] - log_sums
    grads = tuple(torch.randn(2, 3))
    [expected] = torch.autograd.grad((logprobs, entropies), logits, grads)
    rows = softmax.Rows(targets, log_sums.detach(), entropies.detach(), *grads)
    for compute in (softmax.logit_gradient, softmax.plain_logit_gradient):
        found = compute(logits.detach()[:, 600:].contiguous(), 600, 1.4, rows, dtype)
        assert_close(found, expected[:, 600:].to(dtype), dtype)
