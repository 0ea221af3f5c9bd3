"""What our Executor does beyond the standard contract."""

import ctypes
import dataclasses
import errno
import gc
import io
import multiprocessing
import os
import pickle
import sys
import tempfile
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import redirect_stdout
from queue import SimpleQueue

import psutil
import pytest
from harness import wait_until
from python_calls import Gate, LoadedBy, identity, terminating, throw, wait_for

from fsdispatch import Executor, FarmError, TaskError
from fsdispatch.calls.encoding import BlobWriter
from fsdispatch.calls.errors import pack_exception, unpack_exception
from fsdispatch.share.append_file import READ_BYTES


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    return tmp_path_factory.mktemp("python") / "flags"


@pytest.fixture(scope="module")
def pool(farm):
    yield from terminating(farm, slots=2, env={"COLOUR": "teal"})


def test_a_closure_is_sent_as_it_is_at_each_submission(pool):
    factor, seen = 2, []

    def scale(n):
        return n * factor + len(seen)

    results = [pool.submit(scale, 10) for _ in range(3)]
    factor = 3
    results.append(pool.submit(scale, 10))
    seen.append(1)
    results.append(pool.submit(scale, 10))
    assert [each.result() for each in results] == [20, 20, 20, 30, 31]


def test_a_call_has_the_environment_and_its_output_is_relayed(pool, capsys):
    pool.submit(lambda: print(os.environ["COLOUR"])).result()
    assert list(pool.map(print, "ab")) == [None, None]
    assert capsys.readouterr().out == "teal\na\nb\n"


def test_long_output_keeps_the_letters_that_straddle_its_pieces(pool, capsys):
    text = "a" + "é" * (READ_BYTES // 2)
    pool.submit(print, text).result()
    assert set(capsys.readouterr().out) == set("aé\n")


def test_a_full_standard_output_costs_no_result(pool):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    with redirect_stdout(Full()):
        assert pool.submit(lambda: print("lost") or 7).result() == 7


def test_exceptions_with_odd_constructors_come_back_as_themselves(pool):
    class Refused(OSError):
        def __init__(self, *, door):
            super().__init__(errno.EACCES, "refused", door)
            self.lock, self.circle = threading.Lock(), [self]

    class Coded(Exception):
        def __init__(self, code):
            super().__init__(f"code {code}")
            self.code = code

    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        level: int

    class Empty(Exception):
        def __len__(self):
            return 0

    def throw(make):
        raise make()

    refused = pool.submit(throw, lambda: Refused(door="back")).exception()
    assert (type(refused), refused.errno, refused.filename) == (Refused, errno.EACCES, "back")
    group = pool.submit(throw, lambda: ExceptionGroup("all", [Coded(7)])).exception()
    assert [(type(e), str(e), e.code) for e in group.exceptions] == [(Coded, "code 7", 7)]
    assert pool.submit(identity, pool.submit(throw, lambda: Frozen(3))).exception() == Frozen(3)
    with pytest.raises(Empty):
        pool.submit(throw, Empty).result()


def test_a_value_that_cannot_travel_fails_its_own_call(pool):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    assert isinstance(pool.submit(Unloadable).exception(), ValueError)
    assert isinstance(pool.submit(identity, Unloadable()).exception(), ValueError)
    assert isinstance(pool.submit(threading.Lock).exception(), pickle.PicklingError)
    results = pool.map(identity, [1, threading.Lock()])
    assert next(results) == 1
    with pytest.raises(TypeError, match="pickle"):
        next(results)


def test_a_result_that_exits_when_it_is_unpickled_fails_its_own_call(pool):
    def interrupt():
        raise KeyboardInterrupt

    for bad in (lambda: LoadedBy(sys.exit, 1), lambda: LoadedBy(interrupt)):
        assert "cannot be unpickled" in str(pool.submit(bad).exception())
        with pytest.raises(pickle.UnpicklingError):
            list(pool.map(lambda _, bad=bad: bad(), [1]))
    error = pool.submit(lambda: throw(KeyError(LoadedBy(sys.exit, 1)))).exception()
    assert type(error) is KeyError and "LoadedBy" in str(error)
    assert pool.submit(abs, -1).result() == 1


def test_an_exception_that_exits_only_in_the_client_fails_its_own_call(pool):
    client = os.getpid()

    class Fatal(Exception):
        def __reduce__(self):
            return lambda: sys.exit() if os.getpid() == client else Fatal(), ()

    error = pool.submit(lambda: throw(Fatal())).exception()
    assert type(error) is TaskError and "Fatal" in str(error)


def test_a_result_that_blocks_holds_up_no_other_and_fails_in_the_end(pool, tmp_path, monkeypatch):
    monkeypatch.setattr("fsdispatch.executor.loader.TAKE_OVER_SECONDS", 0)
    gate = Gate(tmp_path / "gate")
    stuck = pool.submit(LoadedBy, gate)
    gate.await_start()
    assert pool.submit(complex, 1).result() == 1 and not stuck.done()
    with pytest.raises(TimeoutError):
        next(pool.map(LoadedBy, [gate], timeout=0.05))
    monkeypatch.setattr("fsdispatch.executor.loader.LIMIT_SECONDS", 0)
    assert "had not finished" in str(stuck.exception())
    gate.open()


def test_an_exception_that_blocks_is_sent_without_that_part(tmp_path, monkeypatch):
    monkeypatch.setattr("fsdispatch.calls.errors.TRIAL_SECONDS", 0.05)
    packed = pack_exception(KeyError(LoadedBy(wait_for, tmp_path / "never")), "KeyError")
    assert "LoadedBy" in str(unpack_exception(packed, "a test"))
    (tmp_path / "never").touch()


def test_a_callback_that_exits_stops_no_other(pool, tmp_path):
    gate, seen = Gate(tmp_path / "gate"), SimpleQueue()
    future = pool.submit(gate, 1j)
    future.add_done_callback(sys.exit)
    future.add_done_callback(seen.put)
    gate.open()
    assert seen.get().result() == 1j


def test_a_segfault_fails_one_call_of_a_batch(pool):
    def fragile(n):
        return ctypes.string_at(0) if n == 150 else n

    calls = [pool.submit(fragile, n) for n in range(300)]
    with pytest.raises(TaskError, match="SIGSEGV"):
        calls.pop(150).result()
    assert [each.result() for each in calls] == [n for n in range(300) if n != 150]


def test_a_call_that_runs_too_long_is_killed():
    with Executor(slots=1, timeout=0.3) as pool:
        assert "timed out after 0.3 s" in str(pool.submit(time.sleep, 600).exception())


def test_another_python_version_fails_the_call(monkeypatch):
    monkeypatch.setattr("fsdispatch.executor.python_job.PYTHON", "3.2")
    with Executor(slots=1) as pool, pytest.raises(TaskError, match=r"made with Python 3\.2"):
        pool.submit(identity).result()


def test_large_shared_arguments_are_stored_once(pool, farm):
    import numpy

    def stored():
        return sum(path.stat().st_size for path in farm.rglob("*") if path.is_file())

    size, before = 1_000_000, stored()
    blob, array = os.urandom(size), numpy.ones(size // 8)
    calls = [pool.submit(lambda b, n: len(b) + n, blob, n) for n in range(20)]
    sums = pool.map(lambda box: box["array"].sum(), ({"array": array, "n": n} for n in range(20)))
    assert [each.result() for each in calls] == list(range(size, size + 20))
    assert list(sums) == [len(array)] * 20
    assert 2 * size < stored() - before < 3 * size
    array[0] = 0
    assert pool.submit(numpy.sum, array).result() == len(array) - 1
    assert pool.submit(bytes, 3 * size).result() == bytes(3 * size)


def test_joblib(pool):
    from joblib import Parallel, delayed, parallel_config

    with parallel_config(backend=pool.joblib_backend()):
        pairs = Parallel()(delayed(lambda n: (n * n, os.getpid()))(n) for n in range(100))
        with pytest.raises(ZeroDivisionError):
            Parallel()(delayed(divmod)(1, n) for n in range(100))
        lazily = Parallel(return_as="generator")(delayed(abs)(-n) for n in range(5))
        assert list(lazily) == list(range(5))
    assert [square for square, _ in pairs] == [n * n for n in range(100)]
    assert os.getpid() not in {pid for _, pid in pairs}


def test_joblib_kills_the_calls_that_it_gives_up_and_no_others(pool, tmp_path):
    from joblib import Parallel, delayed, parallel_config

    kept, dropped = Gate(tmp_path / "kept"), Gate(tmp_path / "dropped")
    with parallel_config(backend=pool.joblib_backend()):
        other = Parallel(return_as="generator")([delayed(kept)(1)])
        kept.await_start()
        impatient = Parallel(return_as="generator", timeout=0.01)([delayed(dropped)()])
        dropped.await_start()
        with pytest.raises(multiprocessing.TimeoutError):
            list(impatient)
        assert Parallel()([delayed(abs)(-2)]) == [2]
        kept.open()
        assert list(other) == [1]


@pytest.mark.slow
def test_a_call_that_waits_for_its_own_farm_lends_its_slot_or_is_told_why_not(site):
    farm = site.flags

    def nested(**options):
        with Executor(farm, **options) as inner:
            return sum(inner.map(abs, range(-3, 0)))

    def wait_for_itself():
        Executor.attach(farm, "outer").shutdown()

    site.start("slave", "-j", "2")
    with Executor(farm, name="outer") as outer:
        assert [each.result() for each in [outer.submit(nested) for _ in range(2)]] == [6, 6]
        too_large, circular = outer.submit(nested, cpus=2), outer.submit(wait_for_itself)
        assert "could wait for ever" in str(too_large.exception())
        assert "would wait for that job" in str(circular.exception())
        assert "Use fsdispatch.spawn" in str(outer.submit(lambda: outer.submit(int)).exception())


def test_dask(pool):
    import dask

    total = dask.delayed(sum)([dask.delayed(lambda n: n * n)(n) for n in range(20)])
    answer, pid = dask.compute(total, dask.delayed(os.getpid)(), scheduler=pool)
    assert answer == 2470 and pid != os.getpid()
    with pytest.raises(ZeroDivisionError):
        dask.compute(dask.delayed(divmod)(1, 0), scheduler=pool)


def test_ctrl_c_during_a_submission_mixes_up_no_results(pool, monkeypatch):
    flush = BlobWriter.flush

    def interrupted(self):
        if threading.current_thread() is caller:
            raise KeyboardInterrupt
        flush(self)

    caller, was_interrupted = threading.current_thread(), False
    with monkeypatch.context() as patch:
        patch.setattr(BlobWriter, "flush", interrupted)
        while not was_interrupted:  # The session's thread may get to the calls first.
            try:
                list(pool.map(identity, ["old"] * 3))
            except KeyboardInterrupt:
                was_interrupted = True
    assert list(pool.map(identity, range(5))) == list(range(5))


def test_a_callback_may_wait_for_a_call_and_shut_the_pool_down(tmp_path):
    pool, gate, seen = Executor(slots=1), Gate(tmp_path / "gate"), SimpleQueue()

    def finish(done):
        more = pool.submit(abs, done.result()).result()
        pool.shutdown()
        seen.put(more)

    pool.submit(gate, -4).add_done_callback(finish)
    gate.open()
    assert seen.get() == 4


def test_terminate_kills_calls_and_wakes_all_who_wait(tmp_path):
    pool, gate = Executor(slots=1), Gate(tmp_path / "gate")
    pid, space = pool.submit(os.getpid).result(), pool.space()
    running, results = pool.submit(gate), pool.map(gate, range(3))
    with ThreadPoolExecutor() as threads:
        taker = threads.submit(space.take, "never")
        gate.await_start()
        pool.terminate()
        assert "shut down" in str(taker.exception())
    assert running.cancelled() and not psutil.pid_exists(pid)
    with pytest.raises(CancelledError):
        next(results)
    for late in (lambda: space.out(1), pool.futures, lambda: next(pool.emitted())):
        with pytest.raises(RuntimeError, match="shut down"):
            late()


def test_a_pool_that_is_dropped_finishes_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    me = psutil.Process()
    gc.collect()
    children, threads, fds = set(me.children()), set(threading.enumerate()), me.num_fds()
    future = Executor(slots=1).submit(abs, -1)
    assert future.result() == 1

    def is_clean():
        gc.collect()
        mine = [t for t in set(threading.enumerate()) - threads if t.name != "io"]
        return not (mine or os.listdir(tmp_path) or set(me.children()) - children)

    wait_until(lambda: is_clean() and me.num_fds() <= fds, "everything to be released")


def test_futures_fail_if_the_session_breaks(tmp_path, monkeypatch):
    def unreadable():
        raise FarmError("The ledger is of a newer format.")

    pool = Executor(tmp_path / "flags")
    future = pool.submit(identity)
    monkeypatch.setattr(pool._python_job.session._replica, "read", unreadable)
    assert "newer format" in str(future.exception())
    with pytest.raises(FarmError):
        pool.shutdown()


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ([4], {}, "slots=4"),
        ([], {"max_workers": 4}, "Use slots"),
        ([], {"retries": "2"}, "wrong type"),
        ([], {"timeout": 0}, "greater than 0"),
        ([], {"needs": [1]}, "wrong type"),
        ([], {"env": {"A=B": "c"}}, "cannot set 'A=B'"),
        ([], {"env": {"A": "\0"}}, "cannot set 'A'"),
        ([], {"name": 7}, "printable"),
        ([], {"key_file": "no-such-key"}, "Cannot read the key"),
        (["no/such/flags"], {}, "does not exist"),
    ],
)
def test_bad_options_are_refused(args, options, message, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises((TypeError, ValueError, FarmError), match=message):
        Executor(*args, **options)
    assert not os.listdir(tmp_path)


def test_a_named_jobs_submit_waits_out_a_full_share(site, monkeypatch):
    flush, refusals = BlobWriter.flush, [OSError(errno.ENOSPC, "No space left on device")] * 2

    def full_at_first(self):
        if threading.current_thread() is not threading.main_thread() and refusals:
            raise refusals[0]
        if refusals:
            raise refusals.pop()
        flush(self)

    with Executor(site.flags, name="nightly", slots=1) as pool:
        monkeypatch.setattr(BlobWriter, "flush", full_at_first)
        future = pool.submit(len, "stored")
        assert any(b"stored" in feed.read_bytes() for feed in site.flags.glob("feeds/*"))
        assert not refusals and future.result() == 6
