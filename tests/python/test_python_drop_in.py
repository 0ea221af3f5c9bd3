"""What a script that was written for `ProcessPoolExecutor` expects."""

import asyncio
import importlib
import itertools
import logging
import multiprocessing
import os
import pickle
import shutil
import sys
import weakref
from concurrent.futures.process import BrokenProcessPool

import pytest
from harness import wait_until
from python_calls import Counter, Gate, identity, terminating, wait_for

from fsdispatch import Executor, TaskError, current_task

SCRIPT = """
import functools, multiprocessing, os, fsdispatch
model, seen, rate = None, {}, 1
class Config:
    level = 0

def start(value):
    global model, count
    model, count, seen["start"], Config.level = [value], 0, rate, 3
    os.environ["COLOUR"] = "teal"

def look():
    model.append(rate)
    return len(model), seen, rate, Config.level, os.environ["COLOUR"]

def bump():
    global count
    count += 1

@functools.cache
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)

def misses():
    before = fib.cache_info().misses
    return fib(80), fib.cache_info().misses - before

def scale(n):
    return n * rate

def nested():
    with multiprocessing.Pool(1) as inner:
        return inner.map(scale, [1, 2])

with fsdispatch.Executor(slots=1, initializer=start, initargs=["m"]) as pool:
    run = lambda function: pool.submit(function).result()
    assert [run(look)[0] for _ in range(4)] == [2, 3, 4, 5]
    rate = 2
    assert run(look) == (6, {"start": 1}, 2, 3, "teal")
    read = lambda: count
    assert [(run(bump), run(read))[1] for _ in range(4)] == [1, 2, 3, 4]
    assert [run(misses) for _ in range(3)] == [(fib(80), n) for n in (81, 0, 0)]
    assert run(nested) == [2, 4]
print("done")
"""


@pytest.fixture(scope="module")
def pool():
    yield from terminating(slots=1)


def test_a_script_has_its_initializer_caches_and_pools(site):
    run = site.start_program(sys.executable, site.write("main.py", SCRIPT))
    assert run.finish().out == "done\n"


def test_a_worker_is_replaced_and_a_failed_initializer_is_tried_again(tmp_path):
    folder = tmp_path / "folder"
    with Executor(slots=1, initializer=os.chdir, initargs=[folder], max_tasks_per_child=3) as pool:
        with pytest.raises(BrokenProcessPool, match="initializer failed: FileNotFoundError"):
            pool.submit(identity).result()
        folder.mkdir()
        pids, folders = zip(*pool.map(lambda _: (os.getpid(), os.getcwd()), range(4)), strict=True)
    assert pids[0] == pids[1] != pids[2] == pids[3] and set(folders) == {str(folder)}


def test_bad_rules_for_workers_are_refused():
    with pytest.raises(TypeError, match="callable"):
        Executor(initializer=3)
    with pytest.raises(ValueError, match="max_tasks_per_child"):
        Executor(max_tasks_per_child=0)
    with pytest.raises(pickle.PicklingError, match="Manager"):
        Executor(slots=1, initializer=identity, initargs=[(n for n in "")])


def test_map_reads_only_a_buffer_ahead(pool):
    numbers = itertools.count()
    results = pool.map(identity, numbers, buffersize=2)
    assert [next(results), next(results), next(numbers)] == [0, 1, 4]
    assert list(pool.map(pow, [2, 3, 4], [2, 2, 2], buffersize=2)) == [4, 9, 16]
    with pytest.raises(ValueError, match="buffersize"):
        pool.map(identity, [], buffersize=0)


def test_map_keeps_no_result_that_it_has_given(pool):
    results = pool.map(identity, [Counter(), Counter()])
    first = weakref.ref(next(results))
    wait_until(lambda: first() is None)


def test_joblib_is_told_where_an_initializer_belongs(pool):
    joblib = pytest.importorskip("joblib")
    with pytest.raises(TypeError, match=r"Executor\(initializer"):
        joblib.Parallel(2, backend=pool.joblib_backend(), initializer=print)([])


def test_a_future_can_be_awaited(pool):
    async def main():
        return await pool.submit(pow, 2, 3), await asyncio.gather(pool.submit(abs, -1))

    assert asyncio.run(main()) == (8, [1])


def test_a_call_can_use_the_proxy_of_a_manager(pool):
    with multiprocessing.get_context("spawn").Manager() as manager:
        queue = manager.Queue()
        pool.submit(lambda it: it.put(7), queue).result()
        assert queue.get_nowait() == 7


def test_one_call_has_its_own_options_and_can_be_killed(pool, tmp_path):
    never = Gate(tmp_path / "never")
    with pytest.raises(TaskError, match=r"timed out after 0\.05 s"):
        pool.options(timeout=0.05).submit(wait_for, never.path).result()
    unfit, running = pool.options(needs="absent").submit(identity), pool.submit(never)
    never.await_start()
    assert running.kill() and running.cancelled() and not unfit.done() and unfit.kill()
    future = pool.options(retries=1).submit(lambda: current_task().id)
    assert future.task_id == future.result() and not future.kill()
    assert list(pool.options(memory_mb=200).map(abs, [-1, -2])) == [1, 2]
    with pytest.raises(TypeError, match="no option 'priority'"):
        pool.options(priority=1)


def test_output_and_records_arrive_once_while_a_call_runs(pool, tmp_path, capsys, caplog):
    def talk(gate):
        print("early")
        logging.getLogger("lab").warning("step %d", 1)
        gate()
        print("late")
        logging.error("step 2")
        raise KeyError

    future = pool.submit(talk, gate := Gate(tmp_path / "gate"))
    wait_until(lambda: "step 1" in caplog.messages)
    gate.open()
    assert isinstance(future.exception(), KeyError)
    assert capsys.readouterr().out == "early\nlate\n"
    records = [each for each in caplog.record_tuples if each[0] != "fsdispatch"]
    assert records == [("lab", logging.WARNING, "step 1"), ("root", logging.ERROR, "step 2")]


def test_a_reloaded_package_runs_and_has_its_data(tmp_path, monkeypatch):
    (folder := tmp_path / "travels" / "tables").mkdir(parents=True)
    (folder / "rate").write_text("7")
    text = "import pkgutil\ndef rate(): return int(pkgutil.get_data('travels', 'tables/rate'))"
    (source := folder.parent / "__init__.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("travels")
    try:
        with Executor(slots=1) as pool:
            assert pool.submit(module.rate).result() == 7
            source.write_text(text + " + 1")
            importlib.reload(module)
            unstarted = pool.promise()
            future = pool.submit(lambda _: module.rate(), unstarted)
            shutil.rmtree(folder.parent)
            pool.submit(lambda sender: sender.deliver(0), unstarted.sender)
            assert future.result() == 8
    finally:
        del sys.modules["travels"]
