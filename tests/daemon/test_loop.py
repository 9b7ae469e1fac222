import queue
import threading
from concurrent.futures import ThreadPoolExecutor

from gpud.errors import Unavailable
from gpud.loop import STALL_SECONDS, Loop, backoff

HOUR = 3600.0


def test_a_wake_during_a_step_is_not_lost_and_a_stop_ends_the_wait():
    entered, leave = queue.SimpleQueue(), queue.SimpleQueue()
    loop = Loop("test", lambda: entered.put(True) or leave.get(), HOUR)
    loop.start()
    assert entered.get(timeout=60)
    loop.wake()
    leave.put(None)
    assert entered.get(timeout=60)
    leave.put(0)  # which asks for the next step at once
    assert entered.get(timeout=60)
    assert not loop.stop(0)
    leave.put(None)
    assert loop.stop(60) and entered.empty()


def test_a_failing_step_is_retried_counted_and_logged_once(caplog):
    errors, done = [ValueError("odd"), Unavailable("away"), Unavailable("away")], threading.Event()

    def step():
        if errors:
            raise errors.pop()
        done.set()

    loop = Loop("failing", step, HOUR)
    loop.start()
    assert done.wait(60) and loop.stop(60) and loop.errors == 3
    logged = [(record.message, bool(record.exc_info)) for record in caplog.records]
    assert logged == [("failing: away", False), ("failing: ValueError: odd", True)]


def test_a_step_that_fails_after_the_stop_is_no_error(caplog):
    entered, leave, pool = threading.Event(), threading.Event(), ThreadPoolExecutor()

    def step():
        entered.set()
        leave.wait()
        pool.submit(int)

    loop = Loop("overtaken", step, HOUR)
    loop.start()
    assert entered.wait(60) and not loop.stop(0)
    pool.shutdown()
    leave.set()
    assert loop.stop(60) and loop.errors == 0
    assert [record.message for record in caplog.records if record.levelname != "DEBUG"] == []


def test_a_loop_without_progress_stalls():
    times = iter([0, 5 + STALL_SECONDS, 6 + STALL_SECONDS])
    loop = Loop("test", lambda: None, 5, lambda: next(times))
    assert [loop.stalled, loop.stalled] == [False, True]


def test_a_loop_that_chose_a_long_wait_has_not_stalled():
    now, stepped = [0.0], threading.Event()
    loop = Loop("test", lambda: stepped.set() or HOUR, 1, lambda: now[0])
    loop.start()
    assert stepped.wait(60) and loop.stop(60)
    now[0] = HOUR + STALL_SECONDS
    assert not loop.stalled
    now[0] += 1
    assert loop.stalled


def test_backoff_doubles_up_to_its_limit():
    assert [backoff(failures, 1, 5) for failures in (1, 2, 3, 4, 10**6)] == [1, 2, 4, 5, 5]
