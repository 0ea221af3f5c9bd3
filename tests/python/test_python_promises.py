import os
import time
from concurrent import futures
from operator import add, truediv

import pytest
from harness import is_alive, wait_until
from python_calls import Gate, identity, terminating, wait_for

import fsdispatch
from fsdispatch import BrokenPromise, spawn


@pytest.fixture(scope="module")
def pool():
    yield from terminating(slots=2, retries=1)


def test_a_future_is_a_prerequisite_and_arrives_as_its_value(pool, tmp_path):
    gate = Gate(tmp_path / "gate")
    first = pool.submit(gate, 3)
    nested = pool.submit(identity, value={"deep": [first]})
    captured = pool.submit(lambda: first + 1)
    sums = pool.map(add, [first] * 3, range(3))
    assert pool.submit(identity, 1).result() == 1 and not nested.done()
    gate.open()
    assert (nested.result(), captured.result(), list(sums)) == ({"deep": [3]}, 4, [3, 4, 5])


def test_a_task_hands_its_promise_on_or_returns_several(pool):
    def countdown(n):
        return spawn(countdown, n - 1) if n else "lift-off"

    assert pool.submit(str.upper, pool.submit(countdown, 20)).result() == "LIFT-OFF"
    assert list(pool.map(countdown, range(3))) == ["lift-off"] * 3
    children = pool.submit(lambda: [spawn(abs, -n) for n in range(3)]).result()
    assert [child.result() for child in children] == [0, 1, 2]


def test_a_task_cannot_wait_and_a_client_cannot_spawn(pool):
    for wait in (lambda: spawn(int).result(), lambda: futures.wait([spawn(int)])):
        assert "cannot wait" in str(pool.submit(wait).exception())
    with pytest.raises(RuntimeError, match="only inside a call"):
        spawn(int)


def test_a_failure_reaches_dependants_with_its_cause(pool):
    failed = pool.submit(lambda: spawn(abs, spawn(truediv, 1, 0)))
    error = pool.submit(identity, failed).exception()
    assert isinstance(error, ZeroDivisionError) and "depends on" in error.__notes__[0]
    unsent = pool.submit(identity, (n for n in ()))
    assert "generator" in str(pool.submit(identity, unsent).exception())


def test_cancelling_reaches_dependants(pool, tmp_path):
    gate = Gate(tmp_path / "gate")
    middle = pool.submit(identity, pool.submit(gate))
    last = pool.submit((tmp_path / "ran").write_text, middle)
    assert middle.cancel()
    wait_until(last.cancelled)
    gate.open()


def test_the_first_to_deliver_wins_and_the_other_racers_are_killed(pool, tmp_path):
    def lose(sender):
        (tmp_path / "new").write_text(str(os.getpid()))
        (tmp_path / "new").rename(tmp_path / "pid")
        time.sleep(600)

    def win(sender):
        wait_for(tmp_path / "pid")
        sender.deliver("first")
        sender.deliver("second")

    answer = pool.promise()
    loser, winner = pool.submit(lose, answer.sender), pool.submit(win, answer.sender)
    assert answer.result() == "first" and winner.result() is None
    late = pool.submit(lambda sender: sender.deliver("late"), answer.sender)
    wait_until(lambda: loser.cancelled() and late.cancelled())
    wait_until(lambda: not is_alive(int((tmp_path / "pid").read_text())))
    assert pool.submit(identity, answer).result() == "first"


def test_a_task_makes_a_promise_for_its_children_to_race_for(pool):
    def race(wanted):
        found = fsdispatch.promise()
        for n in range(5):
            spawn(lambda n, sender: n == wanted and sender.deliver(n), n, found.sender)
        return found

    assert pool.submit(race, 3).result() == 3
    assert isinstance(pool.submit(race, 9).exception(), BrokenPromise)


@pytest.mark.parametrize("way", ["result", "wait", "map", "emitted", "with"])
def test_a_promise_that_nobody_can_deliver_is_reported(pool, way):
    answer = pool.promise()
    pool.submit(lambda sender: None, answer.sender)
    dependant = pool.submit(identity, pool.submit(identity, answer))
    if way == "result":
        dependant.exception()
    elif way == "wait":
        futures.wait([dependant])
    elif way == "map":
        with pytest.raises(BrokenPromise):
            next(pool.map(identity, [answer]))
    elif way == "emitted":
        list(pool.emitted())
    else:
        with answer:
            pass
    wait_until(dependant.done)
    assert isinstance(dependant.exception(), BrokenPromise)


def test_a_promise_whose_only_holder_needs_it_is_broken(pool):
    answer = pool.promise()
    assert isinstance(pool.submit(print, answer, answer.sender).exception(), BrokenPromise)


def test_waiting_for_something_else_keeps_a_promise_open(pool):
    answer = pool.promise()
    dependant = pool.submit(abs, answer)
    pool.submit(identity).result()
    pool.submit(lambda sender: sender.deliver(-2), answer.sender)
    assert dependant.result() == 2


def test_a_rerun_doubles_nothing(pool, tmp_path):
    def note(attempt):
        with open(tmp_path / "children", "a") as file:
            file.write(f"{attempt}\n")

    def flaky(sender):
        attempt = fsdispatch.current_task().attempt
        fsdispatch.emit(("rerun", 1))
        child = spawn(note, attempt)
        sender.deliver(attempt)
        fsdispatch.space("rerun").out(attempt)
        if attempt == 1:
            os.abort()
        fsdispatch.emit(("rerun", 2))
        return child

    answer = pool.promise()
    pool.submit(flaky, answer.sender).result()
    assert list(pool.emitted()) == [("rerun", 1), ("rerun", 2)]
    assert (tmp_path / "children").read_text() == "2\n"
    assert answer.result() == 2 and pool.space("rerun").browse() == [(2,)]


def test_a_task_can_ask_how_busy_the_farm_is(pool):
    load = pool.submit(fsdispatch.load).result()
    assert load.slots == pool.load().slots == 2 and load.idle <= 2


def test_results_stream_from_a_job_that_never_ends():
    def count(n):
        fsdispatch.emit(n)
        spawn(count, n + 1)

    def regret():
        fsdispatch.emit(spawn(int))
        raise ValueError

    for pool in terminating(slots=1):
        pool.submit(regret)
        assert isinstance(next(pool.emitted()).exception(), BrokenPromise)
        pool.submit(count, 0)
        stream = pool.emitted()
        assert [next(stream) for _ in range(6)][1:] == [0, 1, 2, 3, 4]
