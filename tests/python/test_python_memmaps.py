"""A write to a `numpy.memmap` argument reaches its file, or is refused."""

import os
import sys
import tempfile
from operator import setitem

import numpy
import pytest
from joblib import Parallel, delayed, parallel_config
from python_calls import Gate, terminating

import fsdispatch
from fsdispatch.system import process_id


@pytest.fixture(scope="module")
def pool():
    yield from terminating(slots=2)


@pytest.fixture
def out(tmp_path):
    return numpy.memmap(tmp_path / "out.bin", "f8", "w+", offset=24, shape=(60, 100))


def on_disk(out):
    return numpy.fromfile(out.filename, offset=out.offset).reshape(out.shape)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a,
        lambda a: a[7],
        lambda a: a[50:3:-4, ::3].T,
        lambda a: numpy.asarray(a)[:, 5],
        lambda a: a[2, 3, ...],
        lambda a: a.view("i1")[1, 7::8],
        lambda a: a.view([("x", "f8"), ("y", "f8")])["y"],
        lambda a: numpy.frombuffer(a)[5:9],
        lambda a: numpy.ma.masked_array(a[1]),
    ],
)
def test_a_write_to_any_view_reaches_the_file(pool, out, view):
    expected = numpy.zeros(out.shape)
    view(expected)[...] = 7
    pool.submit(lambda box: setitem(box["views"][0], ..., 7), {"views": [view(out)]}).result()
    assert numpy.array_equal(on_disk(out), expected) and numpy.array_equal(out, expected)


def test_a_write_to_one_record_reaches_the_file(pool, out):
    records = out[0].view([("x", "f8"), ("y", "f8")])
    list(pool.map(lambda record: setitem(record, "y", 1), records[:2]))
    assert on_disk(out)[0, :5].tolist() == [0, 1, 0, 1, 0]


def test_writes_reach_the_file_by_every_way(pool, out):
    def put(row):
        out[row] = row
        out.flush()

    list(pool.map(put, range(20)))
    pool.submit(lambda: [fsdispatch.spawn(put, row) for row in range(20, 40)][-1]).result()
    with parallel_config(backend=pool.joblib_backend()):
        Parallel()(delayed(setitem)(out, row, row) for row in range(40, 60))
    assert len(list(pool.emitted())) == 0  # It ends when no task is left.
    assert on_disk(out)[:, 9].tolist() == list(range(60))


def test_other_maps_arrive_as_copies_with_the_same_rights(pool, out):
    out[:] = 1
    read_only, private = (numpy.memmap(out.filename, "f8", mode, 24) for mode in "rc")
    private[0] = 5
    for part in (slice(None), slice(3)):
        assert pool.submit(numpy.sum, read_only[part]).result() == len(read_only[part])
        assert "read-only" in str(pool.submit(setitem, read_only[part], 0, 2).exception())
        assert pool.submit(lambda a: setitem(a, 1, 2) or a[:3].sum(), private[part]).result() == 8
    assert (on_disk(out) == 1).all()


def test_a_result_is_a_copy_that_no_dependant_may_take_for_the_file(pool, out):
    row = pool.submit(lambda: out[0])
    row.result()[0] = 3
    assert "another call's result" in str(pool.submit(setitem, row, 0, 1).exception())
    assert not on_disk(out).any()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux says that a mapped file is gone.")
def test_a_map_whose_file_is_gone_can_only_be_read(pool, out):
    out[0, 0] = 4
    os.remove(out.filename)
    newer = numpy.memmap(out.filename, "f8", "w+", 24, out.shape)
    with tempfile.TemporaryFile() as file:
        nameless = numpy.memmap(file, "f8", "w+", shape=3)
    nameless[0] = 4
    for each in (out, nameless):
        assert pool.submit(numpy.sum, each).result() == 4
        assert "deleted, moved or never named" in str(pool.submit(setitem, each, 0, 1).exception())
    assert not newer.any()


def test_a_file_that_goes_before_the_call_runs_fails_it(pool, out, tmp_path):
    gate = Gate(tmp_path / "gate")
    future = pool.submit(setitem, out, 0, pool.submit(gate, 1))
    os.remove(out.filename)
    gate.open()
    assert "deleted or replaced" in str(future.exception())


def test_another_machine_may_read_but_not_write(pool, out, monkeypatch):
    elsewhere = process_id.this_process()._replace(host="elsewhere")
    monkeypatch.setattr(process_id, "this_process", lambda: elsewhere)
    out[3] = 2
    assert pool.submit(numpy.sum, out[3]).result() == 200
    with pytest.raises(ValueError, match=r"only calls on elsewhere may write.*Return the values"):
        pool.submit(setitem, out, 0, 1).result()
    os.remove(out.filename)
    assert "mode='r'" in str(pool.submit(numpy.sum, out).exception())


@pytest.mark.share
@pytest.mark.ci_share(only="nfs4")
@pytest.mark.lab
def test_on_a_share_another_machine_reads_the_latest_and_writes_nothing(site):
    site.start("slave", "-j", "1", "--tag", "far", machine=2)
    text = """
import numpy
from fsdispatch import Executor
from operator import setitem
out = numpy.memmap("out.bin", "i8", "w+", shape=4)
with Executor("flags", slots=1) as near, Executor("flags", needs="far") as far:
    for n in range(3):
        out[n] = n + 1
        print(far.submit(numpy.sum, out).result())
    print("overwrite" in str(far.submit(setitem, out, 3, 9).exception()))
    while near.submit(setitem, out, 3, 4).exception():  # The other slave may get this call too.
        pass
    print(far.submit(numpy.sum, out).result())"""
    client = site.start_program(sys.executable, "-c", text).finish()
    assert client.out.split() == ["1", "3", "6", "True", "10"]
    assert numpy.fromfile(site.path_on(3) / "out.bin", "i8").tolist() == [1, 2, 3, 4]
