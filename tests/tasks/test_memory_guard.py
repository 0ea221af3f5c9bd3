"""Running out of memory, which is only ever a small `--memory` or a faked reading."""

import re
import sys

import pytest
from harness import AT_GATE, mark

from fsdispatch.slot.board import Board, board_file
from fsdispatch.slot.memory_guard import why_stop
from fsdispatch.system import process_memory

HOLD = """
import os, sys, time
data = b"x" * (int(sys.argv[1]) << 20)
while not os.path.exists(os.environ["SCRATCH"] + "/gate"):
    time.sleep(0.1)
"""


@pytest.fixture
def board():
    with board_file(3) as file:
        return Board(file.fileno())


def test_a_short_machine_stops_the_large_task_furthest_over_and_one_at_a_time(board, monkeypatch):
    free_mb = 5000
    monkeypatch.setattr(process_memory, "free_and_total_mb", lambda: (free_mb, 16000))
    tasks = {1: (9000, 8900), 2: (700, 100), 3: (20, 0)}

    def stopped():
        return [slot for slot, task in tasks.items() if why_stop(board, slot, *task, 16000)]

    assert stopped() == []
    free_mb = 200
    assert stopped() == [2]
    assert not why_stop(board, 1, 12000, 8900, 16000)
    board.clear(1)
    board.clear(2)
    assert not why_stop(board, 3, 20, 0, 16000)


def test_a_full_slave_stops_no_task_that_is_within_its_booking(board, monkeypatch):
    monkeypatch.setattr(process_memory, "free_and_total_mb", lambda: (5000, 16000))
    assert not any(why_stop(board, slot, 499, 500, 1000) for slot in (1, 2))
    assert "1,009 MB of the 1,000 MB" in why_stop(board, 2, 510, 500, 1000)


@pytest.mark.skipif(sys.platform == "win32", reason="The lines need a Unix shell.")
@pytest.mark.lab
def test_the_greedy_task_fails_for_lack_of_a_larger_slave_and_its_neighbour_is_spared(site):
    site.write("hold.py", HOLD)
    site.start("slave", "-j", "2", "--memory", "60M")
    site.start("master", "--watch", ":::", f"{mark('calm')}; {AT_GATE}")
    site.await_marks(1)
    site.run("submit", "--wait", "--memory", "40M", ":::", "python hold.py 100", status=1)
    site.open_gate()
    site.await_events("completed", 2)
    (calm,), (greedy,) = site.results("1"), site.results("2")
    assert (calm["state"], site.marks()) == ("done", ["calm"])
    assert re.search(r"out of memory: it used .* No slave has \d+ MB", greedy["reason"])


@pytest.mark.skipif(sys.platform == "win32", reason="The lines need a Unix shell.")
def test_tasks_that_do_not_fit_together_run_again_with_more_booked_and_use_no_retry(site):
    site.write("hold.py", HOLD)
    site.write("list.txt", "python hold.py 60\npython hold.py 61\n")
    site.start("slave", "-j", "2", "--memory", "120M")
    master = site.start("master", "list.txt", "--memory", "10M")
    (stopped,) = site.await_events("completed")[0]["retried"]
    assert 100 < stopped["memory_mb"] <= 120 and "It runs again with" in stopped["reason"]
    site.open_gate()
    master.finish()
    assert sorted(result["attempts"] for result in site.results()) == [1, 2]
