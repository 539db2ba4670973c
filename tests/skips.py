"""In CI, a test that skips fails, unless it needs what CI's machine is known to lack."""

import os

import pytest

EXPECTED = (
    "needs a CUDA GPU",
    "needs vLLM",
    "needs ALFWorld's planner",
    # Which of these applies depends on who runs the tests, and on where Python is installed.
    "the tests above already ran as an ordinary user",
    "an ordinary user cannot enter",
)


def refuse_unexpected_skip(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not any(expected in reason for expected in EXPECTED):
            report.outcome, report.longrepr = "failed", f"CI does not expect this skip. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return refuse_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refuse_unexpected_skip((yield))
