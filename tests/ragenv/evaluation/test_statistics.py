import pytest

from ragenv.evaluation.scores import wilson_interval


@pytest.mark.parametrize(
    ("rate", "trials", "interval"),
    [(0.5, 100, (0.4038, 0.5962)), (0.0, 20, (0.0, 0.1611)), (81 / 263, 263, (0.2553, 0.3662))],
)
def test_wilson(rate, trials, interval):
    assert wilson_interval(rate, trials) == pytest.approx(interval, abs=1e-4)
