"""What `concurrent.futures` promises, checked on the standard process pool and on ours."""

import asyncio
import multiprocessing
import os
import sys
import threading
from concurrent import futures
from functools import partial
from operator import add, truediv
from queue import SimpleQueue

import pytest
from harness import wait_until
from python_calls import Counter, Gate, arguments, identity, throw

import fsdispatch


@pytest.fixture(scope="module", params=["standard", "farm"])
def make(request):
    if request.param == "farm":
        return lambda slots: fsdispatch.Executor(slots=slots)
    return partial(futures.ProcessPoolExecutor, mp_context=multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module")
def pool(make):
    with make(2) as pool:
        yield pool


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


def test_a_call_runs_in_another_process_with_its_arguments(pool):
    future = pool.submit(arguments, 1, [2], fn=3, self=4)
    assert isinstance(pool, futures.Executor) and isinstance(future, futures.Future)
    assert future.result() == ((1, [2]), {"fn": 3, "self": 4})
    assert future.done() and future.exception() is None
    assert not (future.cancel() or future.cancelled() or future.running())
    assert pool.submit(os.getpid).result() != os.getpid()


def test_workers_stay_warm(pool):
    assert len({pool.submit(os.getpid).result() for _ in range(10)}) <= 2


def test_each_submitted_call_gets_its_own_copy_of_an_object(pool):
    counter = Counter()
    assert {each.result() for each in [pool.submit(counter.next) for _ in range(200)]} == {1}


def test_an_exception_comes_back_with_its_traceback(pool):
    with pytest.raises(KeyError, match="lost") as caught:
        pool.submit(throw, KeyError("lost")).result()
    assert "raise error" in str(caught.value.__cause__)
    assert pool.submit(sys.exit, 3).exception().code == 3


def test_what_cannot_be_pickled_fails_one_call(pool):
    assert "pickle" in str(pool.submit(identity, threading.Lock()).exception())
    assert "pickle" in str(pool.submit(threading.Lock).exception())
    assert pool.submit(identity, 1).result() == 1


def test_map_keeps_order_and_stops_at_the_shortest(pool):
    sums = pool.map(add, range(500), iter(range(900)), chunksize=7)
    assert list(sums) == list(range(0, 1000, 2))
    assert list(pool.map(identity, [])) == []
    with pytest.raises(ValueError, match="chunksize"):
        pool.map(identity, [1], chunksize=0)


def test_map_raises_at_the_call_that_failed(pool):
    results = pool.map(truediv, [1, 1, 1], [1, 0, 2])
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_runs_without_being_read(pool, gate):
    gate.open()
    pool.map(gate, [1])
    wait_until(lambda: os.path.exists(f"{gate.path}.started"))


def test_timeouts(pool, gate):
    future = pool.submit(gate, 5)
    for wait in (
        lambda: future.result(0.01),
        lambda: future.exception(0),
        lambda: next(futures.as_completed([future], 0.01)),
        lambda: next(pool.map(gate, [1], timeout=0.01)),
    ):
        with pytest.raises(TimeoutError):
            wait()
    gate.open()
    assert future.result() == 5


def test_wait_and_as_completed(pool, gate):
    slow = pool.submit(gate)
    gate.await_start()
    good, bad = pool.submit(identity), pool.submit(throw, ValueError())
    assert futures.wait([slow, good], return_when=futures.FIRST_COMPLETED) == ({good}, {slow})
    assert futures.wait([slow, bad], return_when=futures.FIRST_EXCEPTION) == ({bad}, {slow})
    order = futures.as_completed([slow, good])
    assert next(order) is good
    gate.open()
    assert list(order) == [slow]


def test_only_a_call_that_has_not_started_can_be_cancelled(pool, gate, tmp_path):
    busy = [pool.submit(gate) for _ in range(8)]
    last, seen = pool.submit((tmp_path / "ran").touch), []
    last.add_done_callback(seen.append)
    wait_until(busy[0].running)
    assert not busy[0].cancel()
    assert last.cancel() and last.cancel() and last.cancelled() and seen == [last]
    with pytest.raises(futures.CancelledError):
        last.result()
    gate.open()
    assert not futures.wait([*busy, last]).not_done


def test_callbacks_run_in_order_and_may_raise_or_submit(pool, gate):
    future, seen = pool.submit(gate, 4), SimpleQueue()
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(seen.put)
    future.add_done_callback(lambda done: seen.put(pool.submit(add, done.result(), 1)))
    gate.open()
    assert seen.get() is future and seen.get().result() == 5
    future.add_done_callback(seen.put)
    assert seen.get_nowait() is future


def test_many_threads_share_a_pool(pool):
    texts = [str(n) * 20_000 for n in range(40)]

    def use(_):
        return [each.result() for each in [pool.submit(len, text) for text in texts]]

    with futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(use, range(4))) == [list(map(len, texts))] * 4


def test_asyncio(pool):
    async def main():
        return await asyncio.get_running_loop().run_in_executor(pool, add, 1, 2)

    assert asyncio.run(main()) == 3


def test_shutdown_waits_and_leaves_results_readable(make):
    with make(1) as pool:
        future, results, seen = pool.submit(add, 1, 2), pool.map(abs, range(-9, 0)), []
        future.add_done_callback(seen.append)
    assert seen == [future] and future.result(0) == 3
    assert list(results) == list(range(9, 0, -1))
    pool.shutdown()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(identity)


def test_shutdown_can_cancel_what_has_not_started_and_need_not_wait(make, gate):
    pool = make(1)
    calls = [pool.submit(gate, n) for n in range(8)]
    gate.await_start()
    wait_until(calls[0].running)
    pool.shutdown(wait=False, cancel_futures=True)
    wait_until(calls[-1].cancelled)
    gate.open()
    assert calls[0].result() == 0


def test_a_pool_that_was_never_used_shuts_down(make):
    with make(1) as pool:
        pass
    with pytest.raises(RuntimeError):
        pool.map(identity, [1])
    with pytest.raises(ValueError, match="greater than 0"):
        make(0)
