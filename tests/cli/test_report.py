"""`fsdispatch report` and `--report`."""

import os
import re
import stat
import sys
import threading
from html.parser import HTMLParser
from itertools import combinations
from xml.etree import ElementTree

import pytest
from harness import AT_GATE, wait_until
from ledgers import HOSTILE, History, write_hostile_farm, write_large_farm

from fsdispatch.core import records
from fsdispatch.core.messages import Control
from fsdispatch.views.report import writing
from fsdispatch.views.report.layout import Layout
from fsdispatch.views.report.page import Report

CALLS = """
import fsdispatch

def leaf(): return 1
def add(a, b): return a + b
def deliver(sender): sender.deliver(5)
def top():
    with fsdispatch.promise() as first:
        fsdispatch.spawn(deliver, first.sender)
    return fsdispatch.spawn(add, fsdispatch.spawn(leaf), first)

with fsdispatch.Executor("flags", slots=1) as pool:
    assert pool.submit(top).result() == 6
"""


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def having(self, classes):
        return [each for _, each in self.elements if each.get("class") == classes]

    def bars(self, kind):
        """The left edge and width of the timeline's bars, in percent."""
        return [(float(b["x"][:-1]), float(b["width"][:-1])) for b in self.having(f"bar {kind}")]


def render(farm, form=".html"):
    report = Report(farm)
    report.history.catch_up()
    return report.render(form)


def arrows(dot):
    titles = dict(re.findall(r'(\w+) \[label="([^"\\]*)', dot))
    return {(titles[a], titles[b]) for a, b in re.findall(r"(\w+) -> (\w+)", dot)}


@pytest.fixture
def history(tmp_path):
    history = History(tmp_path / "flags")
    history.join("01.1", "alpha")
    return history


@pytest.mark.share
@pytest.mark.ci_share(only="nfs4")
def test_a_run_keeps_its_page_fresh_and_leaves_a_final_one(site):
    site.write("list.txt", f"{AT_GATE}\necho the cause >&2; echo more >&2; exit 3\n")
    run = site.start("run", "list.txt", "-j", "2", "--report", "live.html")
    page = site.path / "live.html"
    wait_until(lambda: "live.html" in os.listdir(site.path) and "1 failed" in page.read_text())
    assert 'http-equiv="refresh"' in page.read_text()
    assert "<h1>Running</h1>" in page.read_text()
    site.open_gate()
    run.finish(1)
    final = page.read_text()
    assert "<h1>Finished with failures</h1>" in final
    assert "<pre>the cause\nmore</pre>" in final
    assert "refresh" not in final
    assert not [name for name in os.listdir(site.path) if name.startswith(".fsdispatch")]


def test_a_failure_whose_output_was_removed_does_not_stop_the_report(site):
    site.write("tasks/loud.sh", "seq 200000 >&2; exit 3")
    site.run("run", "tasks", "-j", "1", "--nice", "0", status=1)
    (site.path / "tasks/loud.sh.err").unlink()
    site.run("report")
    assert "loud.sh.err has been removed" in (site.path / "report.html").read_text()


def test_the_graph_has_calls_promises_and_results(site):
    site.start_program(sys.executable, site.write("calls.py", CALLS)).finish()
    site.run("report", "-o", "graph.dot")
    assert arrows((site.path / "graph.dot").read_text()) == {
        ("Job 1: calls.py", "top"),
        *(("top", child) for child in ("deliver", "leaf", "add")),
        ("deliver", "promise"),
        ("promise", "add"),
        ("leaf", "add"),
        ("add", "1 result"),
    }


def test_bad_places_for_a_report_are_refused_before_any_work(site):
    site.write("data/a.txt", "")
    for path, words in [
        ("r.pdf", ".html, .dot"),
        ("no/r.html", "no folder"),
        ("data/r.html", "task"),
    ]:
        assert (
            words in site.run("run", "data", "--command", "cat {}", "--report", path, status=2).err
        )
    assert not site.flags.exists()


def test_the_file_follows_the_umask_and_a_failed_write_keeps_the_old_one(tmp_path, monkeypatch):
    path, before = tmp_path / "r.html", os.umask(0o077)
    try:
        writing.write_whole(str(path), "old")
    finally:
        os.umask(before)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    def fill_up(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(OSError, match="No space"):
        writing.write_whole(str(path), "new")
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "old")]


def test_a_page_that_cannot_be_written_is_one_warning_and_is_tried_again(
    history, tmp_path, monkeypatch, caplog
):
    tries, mended, write = [], threading.Event(), writing.write_whole

    def write_when_mended(path, content):
        tries.append(path)
        if not mended.is_set():
            raise OSError(116, "Stale file handle")
        write(path, content)

    monkeypatch.setattr(writing, "write_whole", write_when_mended)
    monkeypatch.setattr(writing, "PAUSE_SECONDS", 0.01)
    writer = writing.ReportWriter(history.close(), str(tmp_path / "r.html"))
    writer.start()
    wait_until(lambda: len(tries) >= 3)
    mended.set()
    wait_until((tmp_path / "r.html").exists)
    writer.finish()
    assert caplog.text.count("Stale file handle") == 1


def test_names_and_output_stay_text_in_every_form(tmp_path):
    farm = write_hostile_farm(tmp_path / "flags")
    markup = render(farm)
    page = Page(markup)
    assert page.text.count(HOSTILE) >= 5
    assert not {name for name, _ in page.elements} & {"script", "img", "a", "link"}
    assert not [key for _, each in page.elements for key in each if key.startswith("on")]
    assert not re.search("[\x1b\u202e\udcff]", markup)
    drawing = ElementTree.fromstring(render(farm, ".svg").encode())
    assert HOSTILE in "".join(drawing.itertext())
    statement = r'  \w+ (\[label="([^"\\]|\\[\\n])*", shape=\w+, fillcolor="#\w+"\]|-> .*)'
    assert all(re.fullmatch(statement, line) for line in render(farm, ".dot").split("\n")[3:-2])


def test_idle_days_and_other_masters_clocks_do_not_squash_the_work(history):
    job = history.job("four", [b"a", b"b", b"c", b"d"])
    history.work("01.1", job, 0, 10)
    history.time += 3 * 86400
    history.work("01.1", job, 1, 10)
    for task, skew in [(2, -7200), (3, 86400)]:
        history.time += skew
        history.new_master()
        history.work("01.1", job, task, 10)
    page = Page(render(history.close()))
    bars = page.bars("j0")
    assert [round(width) for _, width in bars] == [24] * 4
    assert bars == sorted(bars)
    assert "Nothing ran for 3d00h" in page.text
    assert "40selapsed" in page.text


def test_lost_failed_and_running_attempts_are_told_apart(history):
    job = history.job("mixed", [b"quick", b"broken", b"slow", b"long"])
    history.join("02.1", "beta")
    history.allocate("02.1", job, range(2, 3))
    history.work("01.1", job, 0, 1)
    history.work("01.1", job, 1, 2, stderr=b"no such column")
    history.lose("02.1")
    history.join("03.1", "gamma")
    history.work("03.1", job, 2, 9)
    history.allocate("01.1", job, range(3, 4))
    markup = render(history.close())
    page = Page(markup)
    assert [len(page.bars(kind)) for kind in ("j0", "lost", "running")] == [2, 1, 1]
    assert len(page.having("tick")) == 1
    assert "Slave 02 on beta was lost with 1 task running: it fell silent." in page.text
    assert re.search(r"gamma75%9.0s1alpha25%3.0s2", page.text)
    slowest = markup.partition("Slowest tasks")[2].partition("</section>")[0]
    assert re.findall(r"</span> (\w+)</td>", slowest) == ["slow", "broken", "quick"]


def test_jobs_that_wait_for_others_are_joined_and_cleaned_ones_are_gone(history):
    history.work("01.1", history.job("gone", [b"x"]), 0, 1)
    history.add(records.Controlled(feed="cleaner", serial=1, job=1, control=Control("forget")))
    first = history.job("first", [b"a"])
    history.work("01.1", first, 0, 1)
    history.job("second", [b"b"], after=[first])
    farm = history.close()
    assert ("1 result", "Job 3: second") in arrows(render(farm, ".dot"))
    assert "gone" not in Page(render(farm)).text


def test_a_large_farm_makes_a_small_page(tmp_path):
    markup = render(write_large_farm(tmp_path / "flags", tasks=40_000, slaves=300, per_ticket=10))
    page = Page(markup)
    assert len(markup) < 400_000
    assert len(page.having("lane")) == 150
    assert "39,992 of 40,000 done, 8 failed" in page.text
    assert "6 slaves were lost" in page.text


def test_a_long_chain_of_calls_is_merged_by_function(history):
    inputs = [name for n in range(2500) for name in (b"step part%d\0" % n, b"check\0")]
    history.job("chain", inputs, needs=lambda call: [call - 1] if call else [])
    farm = history.close()
    assert {("step", "check"), ("check", "step")} < arrows(render(farm, ".dot"))
    assert Page(render(farm)).text.count("2,500 calls") == 2


def test_boxes_never_overlap_even_with_cycles():
    edges = [(str(n), str(n * step % 23)) for n in range(23) for step in (2, 5)]
    layout = Layout({str(n): 40 + n for n in range(30)}, edges)
    for a, b in combinations(layout.boxes.values(), 2):
        assert a.x + a.width <= b.x or b.x + b.width <= a.x or abs(a.y - b.y) >= a.height
    assert len(layout.boxes) == 30


def test_a_page_of_the_users_is_not_overwritten_by_default(site):
    site.run("run", ":::", "true")
    site.run("report")
    site.run("report")
    site.write("report.html", "<p>My thesis</p>")
    assert "Name another file with -o" in site.run("report", status=2).err
    site.run("run", "--report", "./report.html", ":::", "true", status=2)
    assert (site.path / "report.html").read_text() == "<p>My thesis</p>"
