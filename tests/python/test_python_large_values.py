"""Large values travel as files, and a private farm leaves nothing behind."""

import errno
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy
import pytest
from joblib import Parallel, delayed, parallel_config
from python_calls import terminating

from fsdispatch import Executor, Farm, TaskError
from fsdispatch.calls import value_files
from fsdispatch.calls.value_files import FILE_BYTES, ValueReader, ValueWriter
from fsdispatch.core.spec import JobSpec
from fsdispatch.share.disk import Writer
from fsdispatch.share.packs import JobFiles

N = FILE_BYTES // 4


@pytest.fixture(scope="module")
def pool():
    yield from terminating(slots=2)


def large_files(pool):
    """The client's own log is left out, since it holds a copy of every imported test module."""
    found = set()
    for path in Path(pool._python_job.farm.path).glob("jobs/*/*"):
        with suppress(FileNotFoundError):
            if path.stem != f"{path.parent.name}-{path.parent.name}":
                found |= {path} if path.stat().st_size >= FILE_BYTES else set()
    return found


def bump(array):
    array += 1
    return array


def test_calls_share_one_file_and_never_see_each_others_changes(pool):
    array, before = numpy.full(N, 3.0), large_files(pool)
    reference = pool.put(array)
    calls = [pool.submit(lambda a: bump(a).sum(), each) for each in [array, reference] * 4]
    calls += [pool.submit(lambda: bump(array).sum()) for _ in range(4)]
    with parallel_config(backend=pool.joblib_backend()):
        sums = Parallel()(delayed(lambda a: bump(a).sum())(array) for _ in range(8))
    assert {*sums, *(each.result() for each in calls)} == {4 * N}
    assert len(large_files(pool) - before) == 1


def test_each_call_sees_the_array_as_it_was_submitted(pool):
    array, calls = numpy.zeros(N), []
    reference = pool.put({"a": array})
    for place in (1, N // 2 + 1, N - 1):
        array.view("u1")[8 * place + 3] = 1
        calls.append(pool.submit(numpy.count_nonzero, array))
    assert [each.result() for each in calls] == [1, 2, 3]
    assert pool.submit(lambda box: box[0]["a"].any(), [reference]).result() == 0


def test_a_result_is_a_copy_for_the_client_and_for_each_dependant(pool):
    first = pool.submit(numpy.zeros, N)
    first.result()[:] = 9
    later = [pool.submit(bump, pool.submit(bump, first)) for _ in range(3)]
    assert all((each.result() == 2).all() for each in later)


@pytest.mark.parametrize(
    "make",
    [
        lambda a: a[::2],
        lambda a: a.reshape(8, -1).T,
        lambda a: a.astype("M8[s]"),
        lambda a: a.astype(object),
        lambda a: numpy.ma.masked_less(a, 5),
        lambda a: numpy.frombuffer(a.tobytes()),
        lambda a: a.tobytes(),
        lambda a: bytearray(a),
    ],
)
def test_any_large_value_comes_back_as_it_went(pool, make):
    value = make(numpy.arange(2 * N))
    for sent in (value, pool.put(value)):
        back, again = pool.submit(lambda it: (it, it), sent).result()
        assert back is again and type(back) is type(value)
        assert back == value if isinstance(value, bytes) else numpy.array_equal(back, value)


def await_files(pool, count):
    deadline = time.monotonic() + 60
    while len(large_files(pool)) != count:
        assert time.monotonic() < deadline, large_files(pool)
        time.sleep(0.01)


def test_space_comes_back_once_nothing_needs_a_value(tmp_path, monkeypatch):
    monkeypatch.setattr("fsdispatch.executor.reclaimer.RECENT_BYTES", 1)
    with Executor(tmp_path / "flags", slots=1) as pool:
        with pool.promise() as late:
            made = pool.submit(numpy.full, N, 2)
            made.result()
            waiting = pool.submit(lambda *all: sum(all).sum(), late, made, pool.put(numpy.ones(N)))
            del made
            assert len(list(pool.map(bump, [numpy.full(N, n) for n in range(5, 9)]))) == 4
            await_files(pool, 3)  # The waiting call needs two, and one is the last argument.
            pool.submit(lambda sender: sender.deliver(0), late.sender)
        assert waiting.result() == 3 * N
        await_files(pool, 1)
        with pytest.raises(TaskError, match="give the Executor a name"):
            pool.futures()[0].result()


def test_a_named_job_keeps_its_values(tmp_path):
    with Executor(tmp_path / "flags", slots=1, name="kept") as pool:
        for _ in range(3):
            pool.submit(numpy.ones, N).result()
        assert [each.result().sum() for each in pool.futures()] == [N] * 3


def test_a_reference_belongs_to_its_executor(pool):
    with pytest.raises(pickle.PicklingError, match="whose `put` made it"):
        pickle.dumps(pool.put(1))


def test_a_value_that_cannot_be_written_at_once_still_arrives(pool, monkeypatch):
    write = Writer.write

    def full(self, offset, data, *, sync):
        if isinstance(data, memoryview):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, offset, data, sync=sync)

    monkeypatch.setattr(Writer, "write", full)
    assert pool.submit(numpy.sum, numpy.full(N, 7)).result() == 7 * N


@pytest.fixture(params=["plain", "keyed"])
def folder(request, tmp_path):
    (key := tmp_path / "key").write_text("k" * 32)
    key.chmod(0o600)
    return Farm(tmp_path / "flags", key_file=key if request.param == "keyed" else None).folder


def written(folder, count=1):
    spec = JobSpec(name="a", source="python", action="call", cwd=folder.place("."))
    files = JobFiles(folder, "0" * 20, spec)
    writer = ValueWriter(files, "a")
    return [writer.write(memoryview(bytes([n]) * FILE_BYTES)) for n in range(count)]


@pytest.mark.parametrize("content", [b"x" * FILE_BYTES, b"", bytes(FILE_BYTES + 1)], ids=len)
def test_an_altered_file_is_refused(folder, tmp_path, content):
    [file] = written(folder)
    Path(folder.path(file.name)).write_bytes(content)
    for cache in (None, str(tmp_path / "cache")):
        with pytest.raises(OSError, match="Damaged or altered"):
            ValueReader(folder, cache).read(file)


def test_on_a_share_a_slave_fetches_once_into_a_bounded_cache(folder, tmp_path, monkeypatch):
    folder.disk.local, cache = False, tmp_path / "cache"
    files = written(folder, 5)
    monkeypatch.setattr(
        folder.disk, "space", lambda _: ((8 - len(os.listdir(cache))) * FILE_BYTES, 0)
    )
    for n, file in enumerate(files):
        ValueReader(folder, str(cache)).read(file)[0] = 99
        os.remove(folder.path(file.name))
        assert ValueReader(folder, str(cache)).read(file) == bytes([n]) * FILE_BYTES
    assert len(os.listdir(cache)) <= 2


def test_many_values_do_not_use_up_file_descriptors(folder, tmp_path):
    [file], reader = written(folder), ValueReader(folder, str(tmp_path / "cache"))
    kept = [reader.read(file) for _ in range(value_files.MAPS + 9)]
    assert len(value_files.maps) <= value_files.MAPS < len(kept)


@pytest.mark.skipif(sys.platform == "win32", reason="It has no niceness.")
def test_a_private_farm_syncs_nothing_and_runs_at_full_priority(monkeypatch):
    for name in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, name, None, raising=False)
    with Executor(slots=1) as pool:
        assert pool.submit(lambda _: os.nice(0), numpy.ones(N)).result() == os.nice(0)


@pytest.mark.skipif(sys.platform == "win32", reason="It has no process groups to signal.")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_killed_client_leaves_nothing_behind(tmp_path, name):
    script = f"""if True:
        import fsdispatch, os, time
        pool = fsdispatch.Executor(slots=1)
        pool.submit(bytes, {FILE_BYTES}).result()
        pool.submit(time.sleep, 600)
        os.killpg(0, {getattr(signal, name):d})"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    ended = subprocess.run(
        [sys.executable, "-c", script], env=environment, start_new_session=True, check=False
    )
    assert ended.returncode == -getattr(signal, name)
    deadline = time.monotonic() + 60
    while left := os.listdir(tmp_path):
        assert time.monotonic() < deadline, left
        time.sleep(0.02)
