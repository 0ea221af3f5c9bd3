"""`--pipe`, `-N` and `--tag-output`."""

import os
import random
import subprocess

import pytest
from harness import AT_GATE, mark, wait_until

from fsdispatch import Farm, FarmError
from fsdispatch.client.tagging import tagged
from fsdispatch.inputs import chunks
from fsdispatch.inputs.job_source import JobRequest, JobSource
from fsdispatch.share.chunks import chunk_span


def expected_chunks(data, block, lines, records):
    found, chunk = [], b""
    for number, line in enumerate(data.splitlines(keepends=True), 1):
        chunk += line
        if number % (lines * (records or 1)) == 0 and (records or len(chunk) >= block):
            found, chunk = [*found, chunk], b""
    return found + [chunk] * bool(chunk)


@pytest.mark.parametrize("is_file", [True, False])
def test_chunks_hold_whole_records_however_the_input_arrives(tmp_path, monkeypatch, is_file):
    chance, path = random.Random(1), tmp_path / "in"
    monkeypatch.setattr(chunks, "_WINDOW_BYTES", 16)
    for _ in range(300):
        monkeypatch.setattr(chunks, "_PIECE_BYTES", chance.choice([3, 50, 1000]))
        data = bytes(chance.choices(b"a\n", [chance.choice([1, 30]), 1], k=chance.randrange(600)))
        path.write_bytes(data)
        shape = chance.randint(1, 90), chance.choice([1, 1, 4]), chance.choice([0, 0, 3, 70])
        source = chunks.Chunks(str(path), chunks.Cutter(*shape, null=False))
        source.version *= is_file
        spans = [chunk_span(raw) for batch in source.batches() for raw in batch]
        assert [data[at : at + size] for at, size in spans] == expected_chunks(data, *shape)


@pytest.mark.slow
def test_a_files_chunks_come_back_in_order_and_are_kept_only_while_it_is_unchanged(site):
    text = "".join(f"{n} {'x' * 200}\n" for n in range(12_000))
    path = site.write("big.txt", text)
    command = ("run", "big.txt", "--pipe", "--command", f"{mark('{#}')}; cat", "--keep")
    assert site.run(*command).out == site.run(*command).out == text
    assert sorted(site.marks()) == ["1", "2", "3"]
    before = path.stat()
    path.write_text(text.upper())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert site.run(*command).out == text.upper()


def test_a_chunk_fails_if_its_file_changes_under_it(site):
    path = site.write("in.txt", "a\nb\n")
    command = f"{mark('x')}; {AT_GATE}; cat"
    run = site.start("run", "in.txt", "--pipe", "-N1", "-j1", "--command", command)
    site.await_marks(1)
    path.write_text("longer\nb\n")
    site.open_gate()
    assert "2 tasks failed: " in run.finish(1).err and "has changed since it was cut" in run.err


@pytest.mark.slow
def test_a_streams_chunks_run_as_they_arrive_and_stay_until_all_have_succeeded(site):
    command = ("run", "-", "--pipe", "-L2", "--block", "3b", "--keep", "--tag-output", "--command")
    command += ('read x; echo $x; test $x != bad -o -e "$SCRATCH/gate"',)
    run = site.start(*command, stdin=subprocess.PIPE)
    run.stdin.write(b"a\nb\nbad")
    run.stdin.flush()
    wait_until(lambda: run.out == "bytes 0-3\ta\n", "the first chunk's output")
    run.communicate(b"\nd")
    run.finish(1)
    site.open_gate()
    site.run("retry")
    assert site.run("results").out == "a\nbad\n"
    assert site.run(*command, input="c\nd\n").out == "bytes 0-3\tc\n"
    assert len(list(site.flags.glob("jobs/*/*.data"))) == 1


def test_several_inputs_go_to_one_command_and_chunks_need_not_be_read(site, monkeypatch):
    monkeypatch.chdir(site.path)
    site.write("in.txt", "line\n" * 600_000)
    with Farm(site.flags) as farm:
        job = farm.run(["a b", "c", "d"], command="printf '<%s>' {}", per_task=2, slots=1)
        assert [each.text for each in job.results()] == ["<a b><c>", "<d>"]
        job = farm.run(range(3), command="echo {2}", per_task=2, slots=1)
        assert "since it has 1 of 2" in next(job.results(failed=True)).reason
        job = farm.run("in.txt", pipe=True, block_bytes=2_000_000, command="head -1", slots=1)
        assert [each.text for each in job.results()] == ["line\n"] * 2
    assert site.run("results", "1", "--tag-output").out == "a b c\t<a b><c>\nd\t<d>\n"


def test_each_line_is_tagged_once_however_it_is_split():
    pieces = [("out", b"a"), ("out", b""), ("out", b"b\n\nc"), ("err", b"d\n")]
    shown = b"".join(data for _, data in tagged("x\ny", pieces))
    assert shown == b"x\\ny\tab\nx\\ny\t\nx\\ny\tc\nx\\ny\td\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pipe": True, "command": "wc {}"}, "on standard input"),
        ({"pipe": True, "command": None}, "what is to read"),
        ({"pipe": True, "inputs": ["."]}, "is a folder"),
        ({"pipe": True, "inputs": ["missing"]}, "Cannot read missing"),
        ({"pipe": True, "inputs": [":::", "a"]}, "one input"),
        ({"pipe": True, "block_bytes": 1, "per_task": 1}, "only one of them"),
        ({"lines": 4}, "Add --pipe"),
        ({"per_task": 2, "inputs": [":::", "a", ":::", "b"]}, "plain values"),
    ],
)
def test_mistakes_are_named(options, cause):
    with pytest.raises(FarmError, match=cause):
        JobSource(JobRequest(**{"inputs": [__file__], "command": "wc", **options}))
