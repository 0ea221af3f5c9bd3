"""Whole programs that use the Python API, each in a process of its own."""

import os
import signal
import subprocess
import sys

import pytest
from harness import PROJECT, is_alive, wait_until

PRELUDE = """import os, sys, time, fsdispatch
def mark(word):
    with open(os.environ["SCRATCH"] + "/marks", "a") as file:
        file.write(f"{word}\\n")
def at_gate():
    while not os.path.exists(os.environ["SCRATCH"] + "/gate"):
        time.sleep(0.02)
"""

NOTEBOOK = """
SCALE = 2
class Point:
    def size(self):
        return SCALE

def scaled(n):
    return n * SCALE

pool = fsdispatch.Executor(slots=1)
before = [pool.submit(scaled, 5).result() for _ in range(3)]
point = pool.submit(Point).result()
SCALE = 3
print("=", before, pool.submit(scaled, 5).result(), type(point) is Point, point.size())
def scaled(n):
    return -n

print("=", pool.submit(scaled, 5).result())
_ = pool.submit(mark, pool.submit(time.sleep, 0.2))
"""


def python(site, text, **options):
    return site.start_program(sys.executable, "-c", PRELUDE + text, **options)


@pytest.mark.parametrize("way", ["script", "-c", "interactive"])
def test_main_needs_no_guard_and_its_calls_finish_at_exit(site, way):
    (temporary := site.scratch / "tmp").mkdir()
    text = PRELUDE.replace("\ndef", "\n\ndef") + NOTEBOOK
    script = site.write("main.py", text)
    argv = {"script": [script], "-c": ["-c", text], "interactive": ["-i"]}[way]
    with open(script) as stdin:
        run = site.start_program(sys.executable, *argv, stdin=stdin, env={"TMPDIR": str(temporary)})
    assert run.finish().out == "= [10, 10, 10] 15 True 3\n= -5\n"
    assert site.marks() == ["None"] and not os.listdir(temporary)


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_a_client_that_is_stopped_leaves_no_worker_and_no_farm(site, blow):
    (temporary := site.scratch / "tmp").mkdir()
    text = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
pool = fsdispatch.Executor(slots=1)
pool.submit(lambda: (mark(os.getpid()), at_gate())).result()"""
    client = python(site, text, env={"TMPDIR": str(temporary)})
    worker = int(site.await_marks(1)[0])
    client.send_signal(blow)
    assert client.wait(60) == -blow
    wait_until(lambda: not is_alive(worker))
    if blow == signal.SIGKILL:
        python(site, "fsdispatch.Executor(slots=1)", env={"TMPDIR": str(temporary)}).finish()
    wait_until(lambda: not os.listdir(temporary))


def test_a_forked_child_leaves_its_parents_pool_alone(site):
    text = """
with fsdispatch.Executor(slots=1) as pool:
    pool.submit(int).result()
    if not os.fork():
        for use in (lambda: pool.submit(int), lambda: pool.space().out(1)):
            try:
                use()
            except RuntimeError as error:
                print("forked" in str(error))
        sys.exit()
    os.wait()
    print(pool.submit(abs, -7).result())"""
    assert python(site, text).finish().out.split() == ["True", "True", "7"]


@pytest.mark.share
@pytest.mark.ci_share(only="smb")
def test_a_killed_client_reattaches_by_name_on_a_farm_with_a_key(site):
    key = site.scratch / "key"
    key.write_text("k" * 32)
    key.chmod(0o600)
    text = f"""
pool = fsdispatch.Executor("flags", name="night", key_file={str(key)!r})
first = pool.submit(lambda: at_gate() or b"x" * 50_000)
pool.map(lambda n: mark(n) or n * n, range(3))
pool.submit(lambda a, b: fsdispatch.space().out("sum") or len(a + b), first, bytes(50_000))
os.kill(os.getpid(), 9)"""
    assert python(site, text).wait(120) != 0
    site.open_gate()
    text = f"""
with fsdispatch.Executor.attach("flags", "night", slots=1, key_file={str(key)!r}) as pool:
    print([each.result() for each in pool.futures()[1:]], pool.space().take(str))
for options in ({{}}, {{"key_file": {str(key)!r}}}):
    try:
        fsdispatch.Executor.attach("flags", "day", **options)
    except fsdispatch.FarmError as error:
        print(error)"""
    answer, no_key, no_job = python(site, text, machine=2).finish().out.splitlines()
    assert answer == "[0, 1, 4, 100000] ('sum',)" and sorted(site.marks()) == ["0", "1", "2"]
    assert "has a key" in no_key and "no Python job called day" in no_job


def test_code_travels_with_its_job(site):
    for name, text in {
        "shapes/__init__.py": "def version():\n    from .inner import deep\n    return deep.get()",
        "shapes/inner/deep.py": "def get():\n    import setting\n    return setting.VERSION",
        "setting.py": "VERSION = 'one'",
        "loose/lazy.py": "WORD = 'lazy'",
        "colorsys.py": "WORD = 'mine'",
        "unguarded.py": "import fsdispatch\ndef f(): pass\n"
        "with fsdispatch.Executor(slots=1) as p:\n    ERROR = p.submit(f).exception()",
    }.items():
        site.write(f"code/{name}", text)
    site.start("slave", "-j", "1")
    text = """
import pathlib, shutil
sys.path.insert(0, "code")
import shapes
def helper():
    from loose import lazy
    import colorsys
    return lazy.WORD, colorsys.WORD
def edit(version):
    pathlib.Path("code/setting.py").write_text(f"VERSION = {version!r}")
with fsdispatch.Executor("flags") as old, fsdispatch.Executor("flags") as new:
    held = old.submit(lambda _: shapes.version(), old.submit(at_gate))
    edit("two")
    newer = new.submit(shapes.version)
    os.rename("code", "hidden")
    pathlib.Path(os.environ["SCRATCH"], "gate").touch()
    print(held.result(), newer.result(), *old.submit(lambda: helper()).result())
    os.rename("hidden", "code")
    edit("three")
    old.update_code()
    print(old.submit(shapes.version).result(), new.submit(shapes.version).result())
import importlib
print(importlib.import_module("unguarded").ERROR)"""
    first, second, third = python(site, text).finish().out.splitlines()
    assert (first, second) == ("one two lazy mine", "three two")
    assert "submits calls when it is imported" in third


@pytest.mark.slow
def test_the_commands_work_on_a_python_job(site):
    text = """
def picky():
    print("trying")
    return len(open("needed").read())
def slow():
    fsdispatch.progress(0.25)
    fsdispatch.emit({"best": 7})
    at_gate()
with fsdispatch.Executor("flags", name="calls", slots=1) as pool:
    dependant = pool.submit(abs, pool.submit(picky))
    print(type(dependant.exception()).__name__)
    pool.submit(slow)"""
    client = python(site, text)
    wait_until(lambda: site.flags.exists() and site.events("emitted"))
    wait_until(lambda: "25%" in site.run("show", "1.3").out)
    assert "{'best': 7}" in site.run("show", "1.3").out
    assert "FileNotFoundError" in site.run("show", "1.2").out
    assert site.status()["tasks"]["failed"] == 2
    site.write("needed", "abc")
    site.run("retry", "calls")
    site.run("cancel", "1.3")
    assert client.finish().out == "trying\nFileNotFoundError\n"
    assert [(row["input"], row["state"], row["stdout"]) for row in site.results()] == [
        ("picky", "done", "trying\n"),
        ("abs", "done", ""),
        ("slow", "cancelled", ""),
    ]
    text = "print(fsdispatch.Executor.attach('flags', 'calls').futures()[1].result())"
    assert python(site, text).finish().out == "trying\n3\n"


def test_retry_runs_a_failed_call_and_its_dependant_with_no_master_or_client(site):
    text = """
with fsdispatch.Executor("flags", slots=1) as pool:
    pool.submit(mark, pool.submit(lambda: open("needed").read()))"""
    python(site, text).finish()
    site.write("needed", "abc")
    assert "2 of 2 done" in site.run("retry", "-j", "1", "--nice", "0").err
    assert site.marks() == ["abc"]


def test_a_script_task_posts_progress_and_results(site):
    text = "fsdispatch.emit([1, 2])\nfsdispatch.progress(f'{fsdispatch.load().slots >= 0} so far')"
    site.write("tasks/a.py", f"{PRELUDE}{text}\nat_gate()")
    run = site.start("run", "tasks", "-j", "1")
    wait_until(lambda: site.flags.exists() and site.events("emitted"))
    wait_until(lambda: "True so far" in site.run("show", "1.1").out)
    site.open_gate()
    run.finish()
    assert "[1, 2]" in site.run("show", "1.1").out


@pytest.mark.lab
def test_a_users_program_passes_strict_type_checking(tmp_path):
    (tmp_path / "user.py").write_text("""
from collections.abc import Iterator
from concurrent import futures
from typing import assert_type
import fsdispatch
from fsdispatch import Promise, spawn

def add(a: int, b: int) -> int:
    return a + b
def fib(n: int) -> int | Promise[int]:
    return n if n < 2 else spawn(add, spawn(fib, n - 1), spawn(fib, n - 2))
def handed_on() -> Promise[int]:
    return assert_type(spawn(fib, fsdispatch.load().idle), Promise[int])

with fsdispatch.Executor(slots=1, retries=2) as pool:
    standard: futures.Executor = pool
    assert_type(pool.submit(fib, 7).result(), int)
    assert_type(pool.submit(add, 1, 2), Promise[int])
    assert_type(pool.submit(handed_on), Promise[int])
    assert_type(pool.map(fib, range(7)), Iterator[int])
    futures.wait([pool.submit(fib, 7)])
fsdispatch.Executor(retries="2")  # type: ignore[arg-type]
fsdispatch.no_such_name  # type: ignore[attr-defined]
""")
    examples = [f"{PROJECT}/examples/{name}" for name in ("fibonacci", "search", "tuple_space")]
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "user.py", *examples],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(PROJECT)},
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_a_remote_traceback_shows_the_scripts_own_line(site):
    program = """
import fsdispatch
def divide(n):
    return 1 / n  # the guilty line
with fsdispatch.Executor(slots=1) as pool:
    pool.submit(divide, 0).result()
"""
    ended = site.start_program("python", site.write("program.py", program)).finish(1)
    assert "the guilty line" in ended.err
