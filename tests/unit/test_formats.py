"""Whatever is stored reads back the same, and damage to it is noticed and never believed."""

import os
import subprocess
import sys
import typing
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation.share import Mount, Share
from simulation.truth import Truth
from simulation.world import Machine, World

from fsdispatch.core import messages, ranges, records
from fsdispatch.core.messages import Role
from fsdispatch.core.spec import JobSpec, Location, PortablePath
from fsdispatch.share import feeds, slaves
from fsdispatch.share.append_file import AppendFile
from fsdispatch.share.flags import FLAG_BYTES, QUIT, READY, Flag, FlagFile, parse_flag
from fsdispatch.share.ledger import DeposedError, LedgerReader, LedgerWriter, segment_name

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
WHO = slaves.Incarnation("02", 3)
FEED = "0123456789abcdef0123"

numbers = st.integers(0, 999_999_999)
# File names need not be UTF-8, and may look like the escapes of those that are not.
texts = st.text(max_size=8) | st.binary(max_size=8).map(os.fsdecode) | st.just('\\udc80\n"}')
spans = st.sets(st.integers(0, 40), min_size=1, max_size=6).map(sorted).map(ranges.of)
locations = st.builds(Location, texts, numbers, numbers)
keys = st.sampled_from([None, b"sixteen bytes of key"])
specs = st.builds(
    JobSpec,
    name=texts,
    source=st.just("list"),
    action=st.just("command"),
    cwd=st.builds(PortablePath, texts, st.none() | texts),
    env=st.dictionaries(texts, texts, max_size=2),
)
failures = st.lists(st.builds(messages.Failure, numbers, st.none() | numbers, texts), max_size=2)
ticket_names = st.builds(slaves.ticket_name, st.just(WHO), numbers, st.just("1.1"), texts)
flags = st.builds(
    Flag, st.sampled_from([READY, QUIT]) | ticket_names, numbers, numbers, st.booleans()
)
works = st.builds(
    messages.Work,
    job=numbers,
    token=texts,
    edition=texts,
    spec=specs,
    tasks=spans,
    inputs=st.lists(st.builds(messages.Inputs, locations, spans), max_size=2),
    at_once=numbers,
    refill_at=numbers,
    earlier=st.dictionaries(numbers, numbers, max_size=2),
)
tickets = st.builds(messages.Ticket, number=numbers, nonce=texts, work=st.none() | works)
finished = st.builds(
    messages.Finished,
    ticket=numbers,
    tasks=spans,
    at=locations,
    seconds=st.floats(0, 1e9),
    failures=failures,
)
reports = st.builds(
    messages.Report,
    numbers,
    finished=st.lists(finished, max_size=2),
    returned=st.lists(st.builds(messages.Returned, numbers, spans, unable=texts), max_size=2),
)
requests = st.one_of(
    st.builds(messages.Submit, specs),
    st.builds(messages.Batch, st.lists(st.binary(max_size=20), max_size=4), numbers),
    st.builds(messages.Control, st.just("retry"), numbers, st.none() | spans),
    st.builds(
        messages.Put, texts, st.lists(st.lists(st.tuples(texts, texts), max_size=2), max_size=2)
    ),
)
events = st.one_of(
    st.builds(records.JobOpened, job=numbers, token=texts, spec=specs),
    st.builds(records.Allocated, slave=texts, ticket=numbers, tasks=spans),
    st.builds(records.Noted, kind=st.just("warning"), text=texts),
)


@st.composite
def damage(draw, content):
    """Cut short, zeroed or overwritten from some byte on."""
    at = draw(st.integers(0, len(content) - 1))
    patch = draw(st.none() | st.integers(1, 200).map(bytes) | st.binary(min_size=1, max_size=8))
    return content[:at] if patch is None else content[:at] + patch + content[at + len(patch) :]


def new_farm(key):
    world = World(seed=1)
    farm = Truth(key).farm_for(Mount(Share(world, "nfs3"), Machine(world, "m"), local=True))
    farm.disk.make_folder(farm.root)
    farm.restore_folders()
    return farm


def spoil(farm, name, data):
    """Returns the file's content before and after."""
    before = farm.disk.read(farm.path(name))
    after = data.draw(damage(before))
    farm.disk.put(farm.path(name), after, "replace", None, sync=True)
    return before, after


def intact_count(ends, before, after):
    return sum(before[:end] == after[:end] for end in ends)


def line_ends(content):
    return list(accumulate(len(line) + 1 for line in content.split(b"\n")[:-1]))


@quick
@given(flags)
def test_a_flag_reads_back_and_always_has_the_same_size(flag):
    assert parse_flag(flag.encode()) == flag
    assert len(flag.encode()) == FLAG_BYTES


@quick
@given(flags, flags)
def test_a_flag_caught_half_written_is_the_old_or_the_new_or_nothing(old, new):
    farm, before, after = new_farm(None), old.encode(), new.encode()
    file = FlagFile(farm, WHO.id)
    for cut in range(FLAG_BYTES):
        looks = iter([after[:cut] + before[cut:]])
        farm.disk.read = lambda *_, looks=looks: next(looks, after)
        assert file.read() in (old, new, None)


@quick
@given(flags, st.data())
def test_a_damaged_flag_gives_no_other_order(flag, data):
    by_hand = Flag(QUIT) if flag.says == QUIT else None
    assert parse_flag(data.draw(damage(flag.encode()))) in (flag, by_hand, None)


@quick
@given(
    st.sampled_from(["quit", "QUIT", " Quit "]),
    st.sampled_from(["", "\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_quit_is_heard_from_any_shell(word, ending, encoding):
    assert parse_flag((word + ending).encode(encoding)) == Flag(QUIT)


@quick
@given(keys, ticket_names, tickets, st.data())
def test_a_ticket_is_claimed_whole_or_not_at_all(key, name, ticket, data):
    farm = new_farm(key)
    farm.ensure_folder(f"tickets/{WHO.id}")
    slaves.write_ticket(farm, name, ticket)
    assert slaves.claim_ticket(farm, WHO, name) == ticket
    assert slaves.claim_ticket(farm, WHO._replace(id="03"), name) is None
    spoil(farm, f"{name}.claimed", data)
    assert slaves.claim_ticket(farm, WHO, name) in (ticket, None)


@quick
@given(keys, st.lists(reports, min_size=1, max_size=3), st.data())
def test_a_report_is_read_up_to_its_first_damage(key, written, data):
    farm, name = new_farm(key), f"slaves/{WHO.key}/report.jsonl"
    farm.ensure_folder(f"slaves/{WHO.key}")
    log = AppendFile(farm, name, farm.open(name, "new"))
    for report in written:
        log.add_line(report)
    log.flush()
    entries, garbled = slaves.read_reports(farm, WHO.key, 0)
    assert ([entry.content for entry in entries], garbled) == (written, False)
    before, after = spoil(farm, name, data)
    entries, _ = slaves.read_reports(farm, WHO.key, 0)
    intact = intact_count(line_ends(before), before, after)
    assert [entry.content for entry in entries] == written[:intact]


def read_feed(farm, size):
    found, offset = [], 0
    while more := feeds.read_requests(farm, FEED, offset, size):
        found += [request for _, request in more]
        offset = more[-1][0].offset + more[-1][0].size
    return found


@quick
@given(keys, st.lists(requests, min_size=1, max_size=4), st.integers(64, 600), st.data())
def test_a_feed_is_read_in_pieces_of_any_size_up_to_its_first_damage(key, written, size, data):
    farm = new_farm(key)
    log = feeds.create_feed(farm, FEED)
    frames = [log.add_frame(feeds.encode_request(request)) for request in written]
    log.flush()
    assert read_feed(farm, size) == written
    before, after = spoil(farm, feeds.feed_file(FEED), data)
    found = read_feed(farm, size)
    assert found == written[: len(found)]
    assert len(found) >= intact_count([at.offset + at.size for at in frames], before, after)


def write_term(farm, term, written):
    reader = LedgerReader(farm)
    writer = LedgerWriter(farm, term)
    list(reader.read(before_term=term))
    follows = (reader.term, reader.offset) if reader.term else None
    written = [
        records.TermBegan(term=term, host="m", role=Role.DEDICATED, follows=follows),
        *written,
    ]
    for record in written:
        writer.add(record)
    writer.commit()
    return writer, written


terms = st.lists(st.lists(events, max_size=3), min_size=2, max_size=3)


@quick
@given(keys, terms)
def test_a_ledger_reads_back_without_what_deposed_masters_added(key, segments):
    farm, expected, followed = new_farm(key), [], []
    replica, deposed = LedgerReader(farm), None
    for term, segment in enumerate(segments, 1):
        writer, written = write_term(farm, term, segment)
        if deposed:
            deposed.add(records.Noted(kind="warning", text="too late"))
            with pytest.raises(DeposedError):
                deposed.commit()
        deposed = writer
        expected += written
        followed += replica.read()
    assert followed == expected == list(LedgerReader(farm).read())
    assert not replica.damage


def test_a_reader_waits_for_a_new_master_to_say_whether_the_last_records_count():
    farm = new_farm(None)
    deposed, written = write_term(farm, 1, [records.Noted(kind="warning", text="in time")])
    successor, its_reader = LedgerWriter(farm, 2), LedgerReader(farm)
    assert list(its_reader.read(before_term=2)) == written
    for text in ("too", "late"):
        deposed.add(records.Noted(kind="warning", text=text))
    with pytest.raises(DeposedError):
        deposed.commit()
    replica = LedgerReader(farm)
    assert list(replica.read()) == written
    began = records.TermBegan(term=2, host="m", role=Role.DEDICATED, follows=(1, its_reader.offset))
    successor.add(began)
    successor.commit()
    assert list(replica.read()) == [began]


@quick
@given(keys, terms, st.data())
def test_damage_to_a_ledger_costs_only_the_records_that_it_touches(key, segments, data):
    farm = new_farm(key)
    written = [write_term(farm, term, segment)[1] for term, segment in enumerate(segments, 1)]
    victim = data.draw(st.integers(0, len(written) - 1))
    before, after = spoil(farm, segment_name(victim + 1), data)
    ends = line_ends(before)
    touched = [
        record
        for record, start, end in zip(written[victim], [0, *ends], ends, strict=False)
        if before[max(0, start - 1) : end] != after[max(0, start - 1) : end]
    ]
    everything = [record for segment in written for record in segment]
    reader = LedgerReader(farm)
    found = list(reader.read(before_term=len(written) + 1))
    assert found == [each for each in everything if not any(each is lost for lost in touched)]
    is_a_torn_tail = victim == len(written) - 1 and found == everything[: len(found)]
    assert bool(reader.damage) == (bool(touched) and not is_a_torn_tail)


def test_no_stored_tag_comes_from_a_class_name():
    for kind in (*typing.get_args(records.AnyRecord), *typing.get_args(messages.AnyRequest)):
        assert kind.__struct_config__.tag.islower(), f"{kind.__name__} needs a tag of its own"


def test_threads_may_decode_their_first_messages_at_once():
    program = """
import sys, threading
from fsdispatch.core import messages, spec
from fsdispatch.share import codec
sys.setswitchinterval(1e-6)
job = spec.JobSpec(name="a", source="list", action="shell", cwd=spec.PortablePath("a"))
stored, start = codec.encode_text(messages.Submit(job)), threading.Barrier(3)
def decode(kind):
    start.wait()
    assert codec.decode(stored, kind).spec == job
for kind in (messages.AnyRequest, messages.Submit, messages.AnyRequest):
    threading.Thread(target=decode, args=[kind]).start()
"""
    for _ in range(5):
        ended = subprocess.run([sys.executable, "-c", program], capture_output=True)
        assert (ended.returncode, ended.stderr) == (0, b"")
