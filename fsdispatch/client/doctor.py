"""What `doctor` examines, and the remedy for each thing that it may find."""

import os
import queue
from collections.abc import Iterator

from fsdispatch.client import slave_flags
from fsdispatch.client.status import Finding
from fsdispatch.core.messages import SlaveBeat
from fsdispatch.errors import FarmError
from fsdispatch.share import liveness, locate
from fsdispatch.share.farm import FOLDERS, FarmFolder
from fsdispatch.share.fs_checks import FsChecks, fs_checks_in
from fsdispatch.share.liveness import SlaveProbes
from fsdispatch.share.replica import Replica
from fsdispatch.share.slaves import Incarnation
from fsdispatch.system import files
from fsdispatch.system.host import Host
from fsdispatch.system.threads import BackgroundThread

HANG_SECONDS = 60
SLOW_SECONDS = 0.25
SCARCE_BYTES = 256 << 20
_TESTED_KINDS = ("nfs", "nfs4", "cifs", "smb3")
_USE_ANOTHER = "Keep the farm on NFS, on SMB or on a local disk."
_NFS_SOFT = ("calls fail while the server is away, and a write can be lost", "hard")
_LOCAL_LOCKS = "locks stay on this machine, so a second master is turned away more slowly"
# Each mount option maps to what it does to a farm, and to the option to use instead.
_NFS_HAZARDS = {
    "soft": _NFS_SOFT,
    "softerr": _NFS_SOFT,
    "nocto": ("another machine's writes may show late", "cto"),
    "nolock": (_LOCAL_LOCKS, "lock"),
    "local_lock=all": (_LOCAL_LOCKS, "local_lock=none"),
    "local_lock=flock": (_LOCAL_LOCKS, "local_lock=none"),
}
_SMB_HAZARDS = {
    "cache=loose": ("another machine's writes may show late", "cache=strict"),
    "cache=singleclient": ("another machine's writes may never show", "cache=strict"),
    "cache=ro": ("another machine's writes may never show", "cache=strict"),
    "nostrictsync": (
        "the server is not asked to sync, so its crash can lose results",
        "strictsync",
    ),
    "nobrl": (_LOCAL_LOCKS, "brl"),
}


def examine(named: str | None, key_file: str | None) -> Iterator[Finding]:
    """Yield each finding. The work is on a thread, because a call on a hung share never returns."""
    found: queue.SimpleQueue[Finding | None] = queue.SimpleQueue()

    def work() -> None:
        try:
            for finding in _examine(named, key_file):
                found.put(finding)
        finally:
            found.put(None)

    thread = BackgroundThread("doctor", work)
    thread.start()
    try:
        yield from iter(lambda: found.get(timeout=HANG_SECONDS), None)
    except queue.Empty:
        remedy = "Check the file server, and this machine's network."
        yield Finding("problem", "share", f"no answer for {HANG_SECONDS} s", remedy)
    else:
        thread.join()
        thread.check()


def _examine(named: str | None, key_file: str | None) -> Iterator[Finding]:
    """Examine the farm, or else the folder that would hold it."""
    root = os.path.abspath(locate.locate(named) or locate.DEFAULT_ROOTS[0])
    folder = root if os.path.isdir(root) else os.path.dirname(root)
    farm = None
    try:
        if locate.is_farm(root):
            farm = locate.open_farm(root, key_file)
            sharing = "shared with its group" if farm.manifest.group else "private"
            yield Finding("ok", "farm", f"{root}, {'with a key' if farm.key_file else sharing}")
        elif os.path.isdir(folder):
            remedy = "`fsdispatch master` makes one. If one should be here, mount the share."
            yield Finding("warning", "farm", f"none at {root}; trying {folder}", remedy)
        else:
            remedy = "Mount the share, or name another place with --flags."
            yield Finding("problem", "farm", f"{folder} does not exist", remedy)
            return
    except FarmError as error:
        yield _problem("farm", error)
    yield from judge_mount(*files.mount_of(folder), local=files.is_local_disk(folder))
    try:
        with fs_checks_in(folder) as checks:
            yield _permissions(farm, locate.is_named(named))
            yield from _behaviour(checks)
    except OSError as error:
        error.filename = folder
        yield _problem("writing", locate.explained(error, folder))
    if farm:
        yield from _master_and_slaves(farm, Host())


def judge_mount(kind: str, options: str, *, local: bool) -> Iterator[Finding]:
    given = options.split(",")
    if local:
        yield Finding("ok", "mount", f"{kind}, a disk of this machine; others must mount it")
    elif kind in _TESTED_KINDS:
        shown = [each for each in given if each.startswith(("vers=", "cache=", "hard", "soft"))]
        yield Finding("ok", "mount", ", ".join([kind, *shown]))
    else:
        remedy = "Start a slave on another machine and run doctor again: the ping must be answered."
        yield Finding("warning", "mount", f"{kind}, on which fsdispatch is untested", remedy)
    if "ro" in given:
        yield Finding("problem", "mount", "it is read-only", "Mount it with `rw`.")
    hazards = _NFS_HAZARDS if kind.startswith("nfs") else _SMB_HAZARDS
    # `nolock` brings `local_lock=all` with it.
    found = {hazards[each][0]: each for each in reversed(given) if each in hazards}
    for effect, option in found.items():
        remedy = f"Mount it with `{hazards[option][1]}`."
        yield Finding("warning", "mount", f"{option}: {effect}", remedy)


def _problem(subject: str, error: FarmError) -> Finding:
    cause, _, remedy = str(error).partition(". ")
    return Finding("problem", subject, cause, remedy)


def _permissions(farm: FarmFolder | None, pointed_at: bool) -> Finding:
    if farm:
        try:
            locate.check_trust(farm, pointed_at=pointed_at)
        except FarmError as error:
            return _problem("permissions", error)
        for path in map(farm.path, FOLDERS):
            if os.path.exists(path) and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                remedy = "Have its owner open it to you. A farm made with --group is open to one."
                return Finding("problem", "permissions", f"you may not write to {path}", remedy)
    return Finding("ok", "permissions", "you may write here")


def _behaviour(checks: FsChecks) -> Iterator[Finding]:
    if checks.renames():
        yield Finding("ok", "rename", "it works, also onto an existing name")
    else:
        yield Finding("problem", "rename", "a renamed file did not arrive whole", _USE_ANOTHER)
    if checks.creates_exclusively():
        yield Finding("ok", "creation", "a name can be taken only once")
    else:
        yield Finding("problem", "creation", "one name could be taken twice", _USE_ANOTHER)
    if checks.locks():
        yield Finding("ok", "locks", "a second holder is refused")
    else:
        remedy = "The farm is safe without. For quicker takeovers, turn locking on for the mount."
        yield Finding("warning", "locks", "they do not work here", remedy)
    seconds = checks.ticket_seconds()
    delay = f"{seconds * 1000:.1f} ms to write, sync, rename and read a file"
    if seconds < SLOW_SECONDS:
        yield Finding("ok", "delay", delay)
    else:
        remedy = "Check the network and the server's load, or prefer tasks of a second or more."
        yield Finding("warning", "delay", delay, remedy)
    free, total = checks.space()
    space = f"{free / 2**30:,.2f} GB free of {total / 2**30:,.2f}"
    if free >= min(SCARCE_BYTES, total // 10):
        yield Finding("ok", "space", space)
    else:
        yield Finding("problem", "space", space, "Free some, for example with `fsdispatch clean`.")


def _master_and_slaves(farm: FarmFolder, host: Host) -> Iterator[Finding]:
    replica = Replica(farm)
    state = replica.catch_up()
    for damage in replica.damage:
        yield Finding("warning", "ledger", damage, "Have the server's disk checked.")
    if master := liveness.live_master(farm, host):
        yield Finding("ok", "master", f"on {master.process.host}, process {master.process.pid}")
    elif state.all_have_ended:
        yield Finding("ok", "master", "none is running, and no job needs one")
    else:
        remedy = "Start one with `fsdispatch master`."
        yield Finding("warning", "master", "none is running, and tasks wait", remedy)
    probes = SlaveProbes(farm, host).settle(state)
    living = {Incarnation.of(key): beat for key, beat in sorted(probes.living.items())}
    listening = [who for who, beat in living.items() if not (beat.resting or beat.leaving)]
    answers = slave_flags.ping(farm, host, listening)
    for who, beat in living.items():
        yield _judge_slave(who, beat, answers)
    for key, beat in sorted(probes.silent.items()):
        text = f"on {beat.profile.process.host}: its heartbeat stands still"
        remedy = "Check that the machine is up and has the share, then start its slave again."
        yield Finding("warning", f"slave {Incarnation.of(key).id}", text, remedy)
    if not (living or probes.silent):
        yield Finding("ok", "slaves", "none is running, so none was pinged")


def _judge_slave(
    who: Incarnation, beat: SlaveBeat, answers: dict[Incarnation, float | None]
) -> Finding:
    subject, where = f"slave {who.id}", f"on {beat.profile.process.host}"
    remedy = "Run `fsdispatch doctor` on that machine."
    if beat.trouble:
        return Finding("problem", subject, f"{where}: it {beat.trouble}", remedy)
    if who not in answers:
        doing = "resting" if beat.resting else "leaving" if beat.leaving else "busy"
        return Finding("ok", subject, f"{where}: {doing}, and its heartbeat advances")
    if (seconds := answers[who]) is None:
        return Finding(
            "problem", subject, f"{where}: it beats, but did not answer its flag", remedy
        )
    return Finding("ok", subject, f"{where}: it answered its flag in {seconds:.2f} s")
