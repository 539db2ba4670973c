"""Event loops that are run from a script, and from inside another loop, as in a notebook."""

import asyncio
import contextlib
import signal
import threading
import time

import pytest

from ragenv.runtime.threads import EventLoop, in_callers_thread, run_async


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def in_a_notebook(cell):
    async def kernel():
        return cell()

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(kernel())


def press_ctrl_c(*_):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


async def which_thread():
    return threading.current_thread()


def test_a_second_thread_is_used_only_inside_a_running_loop():
    assert run_async(which_thread()) is threading.current_thread()
    assert in_a_notebook(lambda: run_async(which_thread())) is not threading.current_thread()


@pytest.mark.parametrize("call", [in_a_notebook, lambda cell: cell()], ids=["notebook", "script"])
def test_ctrl_c_cancels_every_task_and_the_loop_can_be_used_again(call):
    cancelled, tasks = [], []

    async def wait(name):
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(name)

    async def start_ahead():
        tasks.append(asyncio.create_task(wait("ahead")))

    async def interrupted():
        asyncio.get_running_loop().call_later(0.05, press_ctrl_c)
        await wait("awaited")

    def cell():
        with contextlib.closing(EventLoop()) as loop:
            loop.run(start_ahead())
            assert not cancelled
            with pytest.raises(KeyboardInterrupt):
                loop.run(interrupted())
            assert sorted(cancelled) == ["ahead", "awaited"] and not loop.was_abandoned
            return loop.run(asyncio.sleep(0, "saved"))

    assert call(cell) == "saved"


def test_a_second_ctrl_c_leaves_a_task_that_hangs():
    release = threading.Event()

    async def hang():
        with contextlib.suppress(asyncio.CancelledError):
            in_callers_thread(lambda: (press_ctrl_c(), release.wait(60)))
        time.sleep(0.2)
        press_ctrl_c()
        release.wait(60)

    def cell():
        with contextlib.closing(EventLoop()) as loop:
            with pytest.raises(KeyboardInterrupt):
                loop.run(hang())
            return loop.was_abandoned, loop.run(asyncio.sleep(0, "saved"))

    assert in_a_notebook(cell) == (True, "saved")
    release.set()
