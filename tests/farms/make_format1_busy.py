"""How the farm in format1_busy was made. It is kept as a record, and must never be run over it.

It ran under Python 3.11 with fsdispatch 0.1.0, in an empty /mnt/shared on a host named `ada`.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

HELPERS = """
from typing import NamedTuple

class Point(NamedTuple):
    x: int
    y: int

class Refused(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code

def mirror(x, y):
    return Point(y, x)

def refuse(code):
    raise Refused(code=code)
"""

CLIENT = """
import os, signal, sys, time
import fsdispatch, helpers
from fsdispatch import Promise, current_task, emit, spawn

def after_go(value):
    open("started", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)
    return value

def total(*values):
    return sum(values)

def fib(n) -> Promise[int]:
    return n if n < 2 else spawn(total, spawn(fib, n - 1), spawn(fib, n - 2))

def announce(word):
    emit(helpers.Point(len(word), 0))
    fsdispatch.space().out("said", word)
    return current_task()

def race(sender, value):
    if value:
        sender.deliver(value)

def fan_out():
    first = spawn(after_go, 20)
    return spawn(total, first, spawn(total, first, 2))

def give_up():
    raise fsdispatch.TaskError("gave up")

def with_submodule(text):
    return text.api if hasattr(text, "api") else type(fsdispatch.load()).__name__

def scaled(factor):
    table = [factor]
    return lambda value: table[0] * value

pool = fsdispatch.Executor("flags", name="survey", key_file="key")
large = bytes(17000)
finished = [
    pool.submit(helpers.mirror, 1, 2),
    pool.submit(helpers.refuse, 7),
    pool.submit(give_up),
    pool.submit(announce, "early"),
    pool.submit(fib, 3),
    pool.submit(lambda: [spawn(total, 4, 5), fsdispatch.load()]),
    pool.submit(len, large),
]
for future in finished:
    future.exception()
finished[5].result()[0].result()
pool.space("notes").out("corner", helpers.Point(3, 4), finished[3].result())
parent = pool.submit(fan_out)
sys.stdin.readline()  # The slave is killed meanwhile, in the first child of that call.

pool.submit(total, parent, finished[4], finished[6])
pool.submit(helpers.mirror, y=6, x=5)
pool.submit(helpers.refuse, 8)
pool.submit(lambda data, more: len(data) + more, large, 1)
pool.submit(scaled(3), 5)
pool.submit(announce, "late")
pool.submit(with_submodule, "text")
pool.submit(lambda notes: notes.take("corner", ..., ...)[1], pool.space("notes"))
with pool.promise() as winner:
    pool.submit(race, winner.sender, 0)
    pool.submit(race, winner.sender, 99)
    pool.submit(total, winner, 1)
pool.futures()
os.kill(os.getpid(), signal.SIGKILL)
"""


def start(*arguments):
    return subprocess.Popen(["fsdispatch", *arguments])


def run(*arguments):
    return subprocess.run(["fsdispatch", *arguments], check=True, stdout=subprocess.PIPE).stdout


def wait_until(condition):
    while not condition():
        time.sleep(0.05)


def count(event):
    lines = "".join(path.read_text() for path in Path("flags/ledger").iterdir()).splitlines()
    return sum(json.loads(line)["event"] == event for line in lines)


def kill_in_its_task(slave):
    wait_until(Path("started").exists)
    time.sleep(1.5)
    lost = count("slave_gone")
    slave.kill()
    slave.wait()
    wait_until(lambda: count("slave_gone") > lost)
    os.remove("started")


def make():
    Path("key").write_text("the key of a farm that only tests use\n")
    os.chmod("key", 0o600)
    os.environ.update(FSDISPATCH_FLAGS="/mnt/shared/flags", FSDISPATCH_KEY_FILE="/mnt/shared/key")
    master = start("master", "--watch", "--lease", "2")
    wait_until(Path("flags/masters/000001").exists)

    run("run", "--name", "forgotten", "-j", "1", "--command", "echo {}", ":::", "gone")
    run("submit", "--name", "deadly", "--command", "touch {}; sleep 9", ":::", "started")
    run("clean", "forgotten")
    for _ in range(3):
        kill_in_its_task(start("slave", "--slots", "1"))

    Path("helpers.py").write_text(HELPERS)
    Path("survey.py").write_text(CLIENT)
    client = subprocess.Popen([sys.executable, "survey.py"], stdin=subprocess.PIPE)
    kill_in_its_task(start("slave", "--slots", "1"))
    client.communicate(b"\n")

    Path("flow.toml").write_text('[steps.greet]\ncommand = "echo hello"\n')
    run("submit", "flow.toml")
    master.kill()
    print(run("status").decode())
    shutil.rmtree("__pycache__", ignore_errors=True)
    os.remove("helpers.py")  # So only the job's own copy is left.
    os.remove("survey.py")


if __name__ == "__main__":
    make()
