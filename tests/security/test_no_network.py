"""No process of a farm opens a socket."""

import os

TRIPWIRE = """
import os, sys

def watch(event, arguments):
    if event == "socket.__new__":
        os.system('echo socket >> "$SCRATCH/marks"')

sys.addaudithook(watch)
"""
CLIENT = """
import fsdispatch, os
with fsdispatch.Executor(os.environ["FSDISPATCH_FLAGS"]) as pool:
    print(pool.submit(abs, -1).result())
"""


def test_master_slave_and_clients_open_no_socket(site, monkeypatch):
    folder = site.write("tripwire/sitecustomize.py", TRIPWIRE).parent
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    site.write("tasks/a.sh", "echo a")
    slave = site.start("slave", "-j", "1")
    site.run("master", "tasks", "--keep-slaves")
    assert site.start_program("python", "-c", CLIENT).finish().out == "1\n"
    site.run("status")
    site.run("quit")
    slave.finish()
    assert site.marks() == []
    site.start_program("python", "-c", "import socket; socket.socket(socket.AF_UNIX)").finish()
    assert site.marks() == ["socket"]
