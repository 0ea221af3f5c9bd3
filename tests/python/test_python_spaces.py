import os
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from harness import wait_until
from python_calls import Gate, terminating

import fsdispatch
from fsdispatch.core.messages import AttemptId, Seek
from fsdispatch.core.spaces import Spaces
from fsdispatch.views.tuples import tuple_lines


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    return str(tmp_path_factory.mktemp("spaces") / "flags")


@pytest.fixture(scope="module")
def pool(farm):
    yield from terminating(farm, slots=2)


@pytest.fixture
def space(pool, request):
    return pool.space(request.node.name)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_templates_match_by_value_and_type(pool, space):
    written = [("a", 1), ("a", True), ("a", 1.0), ("a", Fraction(1, 3)), ("b", [1, (None, b"")])]
    for each in written:
        space.out(*each)
    assert space.browse() == written and pool.spaces()[space.name] == 5
    assert [repr(space.read("a", kind)[1]) for kind in (int, bool, 1.0)] == ["1", "True", "1.0"]
    assert space.take(str, Fraction) == written[3]
    assert space.take(..., [1, (None, b"")]) == written[4]
    assert space.browse("a", ...) == written[:3] and space.browse("a") == []
    assert pool.space("another").browse() == []


def test_numpy_scalars_count_as_pythons_in_tuples_and_templates(space):
    import numpy

    plain = (4, 0.5, True, "a", b"b", [(1, 2.0)])
    scalars = (numpy.uint8(4), numpy.float32(0.5), numpy.True_, numpy.str_("a"), numpy.bytes_(b"b"))
    scalars += ([(numpy.int64(1), numpy.float64(2))],)
    space.out(*plain)
    space.out(*scalars)
    for template in (plain, scalars, map(type, plain), map(type, scalars)):
        assert repr(space.browse(*template)) == repr([plain] * 2)
    space.out(numpy.float64("inf"), numpy.timedelta64(3, "s"))
    assert space.take(float, numpy.timedelta64) == (numpy.inf, numpy.timedelta64(3, "s"))


def test_a_take_blocks_or_times_out(space):
    with pytest.raises(TimeoutError):
        space.take("late", timeout=0)
    with ThreadPoolExecutor() as threads:
        taker = threads.submit(space.take, "late")
        space.out("late")
        assert taker.result() == ("late",)
    space.out("late")
    assert space.take("late", timeout=0) == ("late",) and space.browse() == []


def test_each_tuple_goes_to_one_taker(pool, space):
    def take_ten():
        return [space.take(int)[0] for _ in range(10)]

    takers = [pool.submit(take_ten) for _ in range(2)]
    for n in range(30):
        space.out(n)
    assert sorted(take_ten() + takers[0].result() + takers[1].result()) == list(range(30))


def test_a_transaction_counts_only_if_it_ends_normally(space):
    space.out("in")
    with pytest.raises(KeyError), space.transaction():
        space.take("in")
        space.out("out")
        assert space.browse() == []
        raise KeyError
    assert space.browse() == [("in",)]
    with space.transaction():
        space.out("out", *space.take(str))
    assert space.browse() == [("out", "in")]


@pytest.mark.parametrize(
    ("ending", "left"), [(int, "out"), (os.abort, "in"), (lambda: 1 / 0, "in")]
)
@pytest.mark.slow
def test_a_task_is_a_transaction(pool, space, tmp_path, ending, left):
    gate, name = Gate(tmp_path / "gate"), space.name

    def work():
        fsdispatch.space(name).take("in")
        fsdispatch.space(name).out("out")
        gate()
        ending()

    space.out("in")
    future = pool.submit(work)
    gate.await_start()
    assert space.browse() == []
    gate.open()
    future.exception()
    assert space.browse() == [(left,)]


def test_a_transaction_inside_a_task_commits_at_once(pool, space):
    def work():
        with space.transaction():
            space.out("question")
        return space.take("answer", int)

    future = pool.submit(work)
    space.take("question")
    space.out("answer", 42)
    assert future.result() == ("answer", 42)


def test_the_takes_of_a_client_that_is_killed_come_back(site, farm, space):
    space.out("in")
    script = f"""import fsdispatch, time
space = fsdispatch.Executor({farm!r}).space({space.name!r})
with space.transaction():
    space.out("out")
    print(space.take("in"), flush=True)
    time.sleep(600)"""
    client = site.start_program(sys.executable, "-c", script)
    wait_until(lambda: client.out)
    assert space.browse() == []
    client.kill()
    client.wait()
    assert space.read(...) == ("in",) and space.browse() == [("in",)]


def test_an_attempt_that_starts_over_in_a_new_process_takes_its_tuple_again():
    spaces, attempt = Spaces(), AttemptId(1, 0, "01.1", 1)
    for n in "12":
        spaces.put("s", [("int", f"={n}")])
    for feed in ("a", "b", "a"):
        spaces.apply(feed, Seek(feed, "s", [("int", None)], True, attempt))
    spaces.settle(attempt, commit=True)
    assert len(spaces.named["s"].tuples) == 1


def test_bad_input_is_refused_and_loses_nothing(pool, space):
    with pytest.raises(ValueError, match="printable"):
        pool.space(7)
    with pytest.raises(ValueError, match="1 MB"):
        space.out("x" * 2**21)
    with pytest.raises(TypeError, match="wildcard"):
        space.take({"a": 1})
    space.out(Unloadable())
    with pytest.raises(ValueError, match="not a number"):
        space.take(...)
    assert pool.spaces()[space.name] == 1


def test_the_command_lists_tuples_as_inert_text(pool, farm):
    pool.space("shown").out("\x1b[2J\u202e", 1)
    pool.space("shown").out(Unloadable())
    spaces = fsdispatch.Farm(farm).reader.state().spaces
    assert "shown: 2 tuples" in tuple_lines(spaces, None)
    first, second = tuple_lines(spaces, "shown")
    assert first == r"('\x1b[2J\u202e', 1)"
    assert second.startswith("(<test_python_spaces.Unloadable, ")
    with pytest.raises(fsdispatch.FarmError, match="no tuple space"):
        list(tuple_lines(spaces, "missing"))
