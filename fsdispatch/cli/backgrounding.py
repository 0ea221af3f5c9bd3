"""`slave --background`: the same command again, detached, and watched until it has joined."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from fsdispatch.cli import BAD_USAGE
from fsdispatch.share import locate, slave_logs, slaves
from fsdispatch.share.farm import FarmFolder
from fsdispatch.system.background import start_in_background, started_by
from fsdispatch.system.host import Host
from fsdispatch.views.text import say

JOIN_SECONDS = 60.0


def start_slave(given: dict[str, Any]) -> int:
    argv = [sys.executable, "-P", "-m", "fsdispatch", "slave"]
    argv += [word for word in sys.argv[sys.argv.index("slave") + 1 :] if word != "--"]
    argv.append("--foreground")
    root = locate.locate(given["flags"])
    # Whoever starts it from afar has seen the farm, so a missing one is a missing mount.
    if not (given["origin"] or (root and locate.is_farm(root))):
        return _start_early(argv, root)
    farm, host = locate.open_farm(root, given["key_file"]), Host()
    locate.check_trust(farm, pointed_at=locate.is_named(given["flags"]))
    earlier = set(slaves.newest_incarnations(farm).values())
    path, log = slave_logs.create_log(farm, host.process.host, host.new_token())
    with log:
        child = start_in_background(argv, log)
    deadline = host.now() + JOIN_SECONDS
    while not (found := _find(farm, host, child, earlier)):
        if child.poll() is not None:
            say(Path(path).read_text(errors="replace").strip() or "The slave ended at once.")
            return child.returncode and BAD_USAGE
        if host.now() > deadline:
            say(f"The slave, process {child.pid}, has not joined yet. Its log is {path}.")
            return 0
        host.sleep(0.1)
    who, pid = found
    say(f"Slave {who.id} runs in the background, as process {pid}. Its log is {path}.")
    say(f"Stop it with `fsdispatch quit {who.id}`.")
    return 0


def _start_early(argv: list[str], root: str | None) -> int:
    locate.check_could_become_farm(root or "")
    with tempfile.NamedTemporaryFile(prefix="fsdispatch-", suffix=".log", delete=False) as log:
        child = start_in_background(argv, log)
    where = root or " or ".join(locate.DEFAULT_ROOTS)
    say(f"There is no farm at {where} yet. Is the share mounted?")
    say(f"The slave waits in the background, as process {child.pid}. Its log is {log.name}.")
    return 0


def _find(
    farm: FarmFolder, host: Host, child: subprocess.Popen[bytes], earlier: set[slaves.Incarnation]
) -> tuple[slaves.Incarnation, int] | None:
    for who in set(slaves.newest_incarnations(farm).values()) - earlier:
        beat = slaves.read_first_beat(farm, who.key)
        process = beat.profile.process if beat else None
        if process and host.is_local(process) and started_by(child, process.pid):
            return who, process.pid
    return None
