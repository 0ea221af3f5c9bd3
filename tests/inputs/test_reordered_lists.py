"""A list that is typed again in another order costs no more reads than one that is not."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ledgers import History

from fsdispatch.client.results import Cursor, rows, run_output
from fsdispatch.core import ranges, records
from fsdispatch.core.messages import Batch, Detail, Results
from fsdispatch.core.tickets import ticket_for
from fsdispatch.master.input_matcher import InputMatcher
from fsdispatch.share import codec, feeds, spool
from fsdispatch.share.packs import JobFiles, Store
from fsdispatch.share.replica import Replica
from fsdispatch.slave.tickets import read_items

LINES = [b"%d" % number for number in range(4000)]
PER_BATCH = 100


def shuffled(lines, seed=1):
    return random.Random(seed).sample(lines, len(lines))


def text_of(lines):
    return "".join(f"{line}\n" for line in lines)


class Retyping:
    """A job of many small batches and frames. It counts how often each is read."""

    def __init__(self, flags, monkeypatch):
        history = History(flags)
        history.job("list", [])
        history.join("01.1", "node")
        self.farm = history.close()
        self.state = Replica(self.farm).catch_up()
        self.job = self.state.jobs[1]
        self.reads = Counter()
        self._typings = 0
        read = self.farm.disk.read

        def counted(path, *place):
            self.reads[path, place] += 1
            return read(path, *place)

        monkeypatch.setattr(self.farm.disk, "read", counted)

    def type(self, lines, *, numbered=False):
        self._typings += 1
        job, feed = self.job, f"typing{self._typings}"
        self.state.apply(
            records.JobOpened(feed=feed, serial=1, job=1, token=job.token, spec=job.spec)
        )
        log, matcher = feeds.create_feed(self.farm, feed), InputMatcher(Store(self.farm), job)
        for serial, first in enumerate(range(0, len(lines), PER_BATCH), 2):
            stamps = [f"#{first + n}" for n in range(PER_BATCH)] if numbered else []
            batch = Batch(lines[first : first + PER_BATCH], first, stamps=stamps)
            at = log.add_frame(feeds.encode_request(batch))
            log.flush(durable=False)
            tasks, rerun = matcher.match(batch)
            self.state.apply(
                records.TasksListed(
                    feed=feed, serial=serial, job=1, at=at, tasks=tasks, rerun=rerun
                )
            )
        self.state.apply(records.ListingClosed(feed=feed, serial=serial + 1, job=1))
        log.close()

    def work(self):
        """Run the waiting tasks, which print their inputs. Return their items and tickets."""
        job, slave, items, tickets = self.job, self.state.live["01.1"], {}, []
        pack = JobFiles(self.farm, job.token, job.spec).create_log(job.feed)
        while tasks := job.tasks.next_waiting(job.groups.plain, PER_BATCH):
            common = {"job": 1, "slave": slave.key, "ticket": slave.last_ticket + 1}
            self.state.apply(records.Allocated(tasks=tasks, at_once=1, **common))
            tickets.append(ticket_for(self.state, slave))
            items |= (part := read_items(Store(self.farm), tickets[-1].work))
            outputs = [item[1] + b"\n" for item in part.values()]
            details = {task: Detail(stderr=b"!") for task in part if task % 500 == 0}
            results = Results(list(part), [0.0] * len(part), outputs, details=details)
            at = pack.add_frame(codec.encode_binary(results))
            self.state.apply(records.Completed(at=at, line=0, seconds=0, done=tasks, **common))
        pack.flush(durable=False)
        pack.close()
        return items, tickets

    def printed(self):
        job, store, pieces = self.job, spool.SpoolingStore(self.farm), []
        cursor = Cursor(job.feed)
        while ended := cursor.advance(job, skip_unfinished=False):
            pieces += (data for to, data in run_output(store, job, ended, job.feed) if to == "out")
        return b"".join(pieces).split()


@pytest.fixture
def retyping(tmp_path, monkeypatch):
    return Retyping(tmp_path / "flags", monkeypatch)


@pytest.mark.parametrize("memory", [spool.MEMORY_BYTES, 100])
def test_each_batch_and_frame_is_read_a_few_times_in_any_order(retyping, monkeypatch, memory):
    monkeypatch.setattr(spool, "MEMORY_BYTES", memory)
    retyping.type(LINES)
    retyping.work()
    edited = shuffled([*LINES[50:], *LINES[100:130], b"new", b"x" * 99, b"x" * 99])
    for lines, new in ((shuffled(LINES), 0), (LINES[::-1], 0), (edited, 33), (edited, 0)):
        retyping.reads.clear()
        retyping.type(lines)
        assert max(retyping.reads.values()) <= 3
        assert (retyping.job.kept, len(retyping.work()[0])) == (len(lines) - new, new)
        retyping.reads.clear()
        assert retyping.printed() == lines
        stored = rows(Store(retyping.farm), retyping.job)
        assert [row.outcome.stdout.strip() for row in stored] == lines
        assert max(retyping.reads.values()) <= 4


def test_a_ticket_of_a_shuffled_list_names_only_its_own_tasks_and_their_new_numbers(retyping):
    retyping.type(LINES, numbered=True)
    retyping.work()
    lines = shuffled(LINES)
    retyping.type(lines, numbered=True)
    items, tickets = retyping.work()
    moved = {(line, n + 1) for n, line in enumerate(lines) if line != LINES[n]}
    assert {item[1:3] for item in items.values()} == moved
    assert max(len(codec.encode_text(ticket)) for ticket in tickets) < 80 * PER_BATCH
    assert retyping.printed() == lines


@given(st.lists(st.integers(0, 1 << 20), unique=True), st.integers(0, 300))
def test_numbers_read_the_same_whether_packed_or_not(some, more):
    numbers = some + [(n << 21) + (1 << 21) for n in range(more)]
    compact = ranges.compact(numbers)
    assert (list(ranges.each(compact)), ranges.count(compact)) == (numbers, len(numbers))
    assert [ranges.index(compact, number) for number in numbers] == list(range(len(numbers)))


@pytest.mark.slow
def test_a_shuffled_list_runs_only_what_is_new_or_failed_and_prints_in_its_order(site):
    command = ["run", "list.txt", "--command", "test {} != 7 -o -e fixed && echo {}"]
    site.write("list.txt", text_of(range(100)))
    site.run(*command, status=1)
    site.write("fixed", "")
    for seed, kept in ((1, 94), (2, 97)):
        lines = shuffled([*range(5, 100), 50, 1000], seed)
        site.write("list.txt", text_of(lines))
        again = site.run(*command)
        assert f"97 tasks: {kept} already done" in again.err
        assert again.out == site.run("results").out == text_of(lines)
    assert {"task": "1.9", "input": "8"}.items() <= site.results()[lines.index(8)].items()
