"""Put two jobs through seeded faults on a real share, and check that nothing was lost.

It boots netfs-lab. Machines c1 and c2 each run a master, and c3 to c5 a slave. The slave on c5,
the witness, is never struck. The seed fixes the faults' order and lengths; where each lands in the
protocol is up to the machine. One job is a filter over many lines. The other is a graph of commands
with mixed needs, some of which only the witness can run.
"""

import argparse
import errno
import fcntl
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path

import fsdispatch
from fsdispatch.core import ranges, records
from fsdispatch.core.messages import Role
from fsdispatch.core.state import State
from fsdispatch.share.ledger import LedgerReader
from fsdispatch.share.locate import open_farm

sys.path.insert(0, str(Path(__file__).parent.parent))
from invariants import apply_and_check

LINES_JOB, GRAPH_JOB = 1, 2
MASTERS, VICTIMS, WITNESS = ("c1", "c2"), ("c3", "c4"), "c5"
SERVER = Path("/mnt/server")
SLOTS, MEMORY_MB = 2, 100
GRAPH_TASKS_PER_FAULT, GRAPH_WIDTH = 10, 3
LEASE_SECONDS = 8
GRACE_SECONDS = 10  # After a restart. It is the least that the NFS server accepts.
FAULT_SECONDS = 4  # About what a fault takes, for the pace.
PATIENCE_SECONDS = 180
STALL_SECONDS = 30  # A call on a file that NFSv4 has delegated to a sick machine takes 100.
PACE = Path("/run-pace")  # On the guest's own disk, which no fault touches.
MARKS = Path("/run-marks")  # The graph's tasks leave a file there, which no fault touches either.
FILTER = f"""
import sys, time
for count, line in enumerate(sys.stdin):
    if count % 10 == 0:
        pause = float(open("{PACE}").read())
    time.sleep(pause)
    print(int(line) ** 2, flush=True)
"""
WEIGHTS = {
    "kill_slave": 8,
    "freeze_slave": 8,
    "cut_slave": 6,
    "kill_master": 4,
    "freeze_master": 4,
    "cut_master": 2,
    "full_share": 2,
    "restart_server": 1,
    "two_masters_without_locks": 1,
}


def lab(*words):
    subprocess.run(["lab", *words], check=True)


def command(machine, *words, mount=None):
    folder = f"/mnt/{mount or machine}/site"
    program = [sys.executable, "-m", "fsdispatch", *words, "--flags", f"{folder}/flags"]
    return ["lab", "on", machine, "env", "-C", folder, *program]


def mount_without_locks(machine, protocol):
    point = f"/mnt/nolock-{machine}"
    os.mkdir(point)
    if protocol == "smb":
        options = "username=lab,password=lab,nobrl,nosharesock"
        lab("on", machine, "mount.cifs", "//server/share", point, "-o", options)
    else:  # NFSv4 ignores `nolock`, so its export is mounted as version 3 here.
        options = "vers=3,nolock,nosharecache"
        lab("on", machine, "mount.nfs", f"server:{SERVER}", point, "-o", options)


def check_that_locks_do_nothing():
    first, second = (f"/mnt/nolock-{machine}/lock" for machine in MASTERS)
    with open(first, "a") as one, open(second, "a") as other:
        for file in (one, other):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def fill(path):
    with open(path, "wb") as file:
        size = 1 << 30
        while size >= 512:
            try:
                os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), size)
            except OSError as error:
                assert error.errno == errno.ENOSPC
                size //= 2


class LabFarm:
    """The processes, and the ledger as the server has it."""

    def __init__(self):
        self.processes = {}
        self.history = []
        self.accepted = 0
        self.refused_starts = self.exits = 0
        self._starts = {}  # Each machine's mount, and where its latest start begins in its log.
        self._reader = LedgerReader(open_farm(str(SERVER / "site/flags")))

    def start(self, machine, mount=None):
        words = ["slave", "--id", machine, "-j", str(SLOTS), "--nice", "0"]
        words += ["--memory", f"{MEMORY_MB}M", "--tag", machine]
        if machine in MASTERS:
            words = ["master", "--standby", "--watch", "--lease", str(LEASE_SECONDS)]
        with open(f"{machine}.log", "ab") as log:
            self._starts[machine] = mount, log.tell()
            argv = command(machine, *words, mount=mount)
            self.processes[machine] = subprocess.Popen(argv, stdout=log, stderr=log)

    def restart(self, machine, mount=None):
        self.processes[machine].kill()
        self.start(machine, mount)

    def _replace_those_that_exited(self):
        """A start on a share that is full or down may be refused. Once up, nothing may exit."""
        for machine, process in self.processes.items():
            if process.poll() is not None:
                mount, offset = self._starts[machine]
                said = Path(f"{machine}.log").read_bytes()[offset:].decode().splitlines()
                print(f"{machine} exited with status {process.returncode}: {said[-1:]}", flush=True)
                refused = process.returncode == 2 and len(said) == 1
                self.refused_starts += refused
                self.exits += not refused
                self.start(machine, mount)

    def all(self, kind, since=0):
        return [record for record in self.history[since:] if isinstance(record, kind)]

    @property
    def leader(self):
        return self.all(records.TermBegan)[-1].host

    def catch_up(self):
        since = len(self.history)
        self.history.extend(self._reader.read())
        self.accepted += len(accepted_in(self.history[since:]))
        return len(self.history)

    def wait_until(self, condition, what, seconds=PATIENCE_SECONDS):
        began = time.monotonic()
        while self.catch_up() == 0 or not condition():
            assert time.monotonic() < began + seconds, f"gave up waiting for {what}"
            self._replace_those_that_exited()
            time.sleep(0.25)
        return time.monotonic() - began

    def await_work(self, slave, seconds=PATIENCE_SECONDS):
        """Until a ticket that the slave is given from now on has had results accepted."""
        since = self.catch_up()

        def has_worked():
            given = {(r.slave, r.ticket) for r in self.all(records.Allocated, since)}
            done = {(r.slave, r.ticket) for r in self.all(records.Completed, since)}
            return any(key.startswith(f"{slave}.") for key, _ in given & done)

        return self.wait_until(has_worked, f"slave {slave} to finish new work", seconds)

    def await_new_term(self, since):
        self.wait_until(lambda: self.all(records.TermBegan, since), "a new master")

    @contextmanager
    def frozen(self, machine):
        self.processes[machine].send_signal(signal.SIGSTOP)
        yield
        self.processes[machine].send_signal(signal.SIGCONT)


@contextmanager
def cut_off(machine):
    lab("cut", machine[1:])
    yield
    lab("restore", machine[1:])


class Faults:
    """One method for each kind. `seconds` is the least that it lasts."""

    def __init__(self, farm, protocol):
        self.witness_waits = []
        self._farm = farm
        self._protocol = protocol

    def _await_victim(self):
        """The next to report results, so that it is struck at work."""
        farm, since = self._farm, self._farm.catch_up()

        def at_work():
            ids = (record.slave.partition(".")[0] for record in farm.all(records.Completed, since))
            return [each for each in ids if each in VICTIMS]

        farm.wait_until(at_work, "a slave to be at work")
        return at_work()[-1]

    def _watch_witness(self, seconds):
        self.witness_waits.append(self._farm.await_work(WITNESS, STALL_SECONDS))
        time.sleep(max(0, seconds - self.witness_waits[-1]))

    def kill_slave(self, _):
        victim = self._await_victim()
        self._farm.restart(victim)
        self._watch_witness(0)

    def freeze_slave(self, seconds):
        victim = self._await_victim()
        with self._farm.frozen(victim):
            self._watch_witness(seconds)

    def cut_slave(self, seconds):
        victim = self._await_victim()
        with cut_off(victim):
            self._watch_witness(seconds)

    def kill_master(self, _):
        since = self._farm.catch_up()
        self._farm.restart(self._farm.leader)
        self._farm.await_new_term(since)

    def freeze_master(self, seconds):
        with self._farm.frozen(self._farm.leader):
            time.sleep(seconds)

    def cut_master(self, seconds):
        with cut_off(self._farm.leader):
            time.sleep(seconds)

    def full_share(self, _):
        fill(SERVER / "filler")
        time.sleep(3)
        (SERVER / "filler").unlink()

    def restart_server(self, _):
        lab("stop")
        if self._protocol != "smb":
            settings = "/proc/fs/nfsd/nfsv4gracetime /proc/sys/fs/nfs/nlm_grace_period"
            script = f"echo {GRACE_SECONDS} | tee {settings} > /dev/null"
            lab("on", "server", "sh", "-c", script)
        time.sleep(1)
        lab("start")

    def two_masters_without_locks(self, _):
        """Both start at once. The winner is frozen until deposed, and wakes as a second master."""
        farm, since = self._farm, self._farm.catch_up()
        for machine in MASTERS:
            farm.restart(machine, f"nolock-{machine}")
        farm.await_new_term(since)
        farm.await_work(WITNESS)
        with farm.frozen(farm.leader):
            farm.await_new_term(farm.catch_up())
        farm.await_work(WITNESS)
        since = farm.catch_up()
        for machine in MASTERS:
            farm.restart(machine)
        farm.await_new_term(since)


def plan(count, seed):
    chance = random.Random(seed)
    kinds = [*WEIGHTS, *chance.choices([*WEIGHTS], WEIGHTS.values(), k=count - len(WEIGHTS))]
    chance.shuffle(kinds)
    lengths = (0.5, 1, 1, 2, LEASE_SECONDS + 2)
    return [(kind, chance.choice(lengths)) for kind in kinds]


def set_pace(tasks, seconds):
    """Slow the tasks so that this many last for at least that long."""
    draft = PACE.with_suffix(".new")
    draft.write_text(str(seconds * SLOTS * (len(VICTIMS) + 1) / tasks))
    draft.replace(PACE)


def accepted_in(history, job=LINES_JOB):
    completions = (record for record in history if isinstance(record, records.Completed))
    return [
        task for record in completions if record.job == job for task in ranges.each(record.done)
    ]


def submit_graph(flags, count, seed):
    """Returns what each task must print. A task fails if it starts before its prerequisite ends."""
    chance, tasks, outputs = random.Random(seed), [], []
    with fsdispatch.Farm(flags) as farm:
        graph = farm.graph("mixed")
        for n in range(count):
            cpus = chance.randint(1, SLOTS)
            after = [tasks[n - GRAPH_WIDTH]] if n >= GRAPH_WIDTH else []
            check = f"test -e {MARKS}/{n - GRAPH_WIDTH}" if after else "true"
            line = f"{check} && sleep 0.5 && touch {MARKS}/{n} && echo {n} $FSDISPATCH_CPUS"
            memory_mb = chance.randint(1, MEMORY_MB)
            needs = [WITNESS] if chance.random() < 0.2 else []
            tasks.append(
                graph.add(line, cwd="/", after=after, cpus=cpus, memory_mb=memory_mb, needs=needs)
            )
            outputs.append(f"{n} {cpus}\n")
        graph.close(wait=False)
    return outputs


def results_of(job):
    argv = command(WITNESS, "results", str(job), "--format", "jsonl")
    shown = subprocess.run(argv, stdout=subprocess.PIPE)
    assert shown.returncode in (0, 1), shown  # The audit names the tasks that did not succeed.
    return list(map(json.loads, shown.stdout.splitlines()))


def audit_graph(ledger, outputs):
    accepted, state = Counter(accepted_in(ledger, GRAPH_JOB)), State()
    printed = [row["stdout"] for row in results_of(GRAPH_JOB)]
    faults = [
        fault
        for record in ledger
        for fault in apply_and_check(state, record, in_full=record is ledger[-1])
    ]
    for fault in faults[:10]:
        print(fault)
    return {
        "graph tasks not accepted exactly once": sum(accepted[n] != 1 for n in range(len(outputs))),
        "wrong outputs of the graph": sum(a != b for a, b in zip_longest(printed, outputs)),
        "broken invariants, such as an overbooked slave": len(faults),
    }


def audit(farm, tasks, graph_outputs):
    """The counts that must all be zero."""
    reader = LedgerReader(open_farm(str(SERVER / "site/flags")))
    replayed = list(reader.read())
    accepted = Counter(accepted_in(replayed))
    outputs = {row["input"]: (row["state"], row["stdout"]) for row in results_of(LINES_JOB)}
    lost_slaves = [record.slave for record in farm.all(records.SlaveGone) if record.lost]
    return {
        "tasks lost": sum(task not in accepted for task in range(tasks)),
        "accepted twice": sum(times > 1 for times in accepted.values()),
        "wrong outputs": sum(outputs.get(str(n)) != ("done", f"{n * n}\n") for n in range(tasks)),
        "committed records undone": sum(
            replayed[index : index + 1] != [record] for index, record in enumerate(farm.history)
        ),
        "damaged places in the ledger": len(reader.damage),
        "losses of the healthy slave": sum(key.startswith(WITNESS) for key in lost_slaves),
        "processes that gave up": farm.exits,
        "tracebacks": sum(log.read_bytes().count(b"Traceback") for log in Path().glob("c?.log")),
        **audit_graph(replayed, graph_outputs),
    }


def run_in_lab(options):
    for machine in MASTERS:
        mount_without_locks(machine, options.fs)
    check_that_locks_do_nothing()
    site = Path("/mnt/c1/site")
    site.mkdir()
    (site / "square.py").write_text(FILTER)
    job = ["--array", f"0-{options.tasks - 1}", "--filter", f"{sys.executable} -S square.py"]
    subprocess.run(command("c1", "submit", *job), check=True)
    MARKS.mkdir()
    count = GRAPH_TASKS_PER_FAULT * options.faults
    graph_outputs = submit_graph(site / "flags", count, options.seed)
    farm = LabFarm()
    try:
        return strike_and_audit(farm, options, graph_outputs)
    finally:  # Left beside the logs, for a run that needs explaining.
        subprocess.run(["cp", "-r", SERVER / "site/flags/ledger", "."], check=True)


def strike_and_audit(farm, options, graph_outputs):
    faults, planned = Faults(farm, options.fs), plan(options.faults, options.seed)
    set_pace(options.tasks, options.faults * FAULT_SECONDS)
    for machine in (*MASTERS, *VICTIMS, WITNESS):
        farm.start(machine)
    farm.await_work(WITNESS)
    began = time.monotonic()
    for index, (kind, seconds) in enumerate(planned):
        left = options.tasks - farm.accepted
        set_pace(left, (options.faults - index + 5) * FAULT_SECONDS)
        print(f"{time.monotonic() - began:4.0f} s, {left:5} tasks left: {kind}", flush=True)
        getattr(faults, kind)(seconds)
        if not kind.endswith("_slave"):
            farm.await_work(WITNESS)
        assert farm.accepted < options.tasks, "the tasks ran out before the faults"
    set_pace(options.tasks, 0)
    farm.wait_until(lambda: farm.accepted >= options.tasks, "the lines to end")

    def has_graph_ended():
        failed = any(r.failed for r in farm.all(records.Completed) if r.job == GRAPH_JOB)
        return failed or len(accepted_in(farm.history, GRAPH_JOB)) >= len(graph_outputs)

    farm.wait_until(has_graph_ended, "the graph to end", PATIENCE_SECONDS + len(graph_outputs))

    problems = audit(farm, options.tasks, graph_outputs)
    totals = {
        "seconds": round(time.monotonic() - began),
        "tasks accepted": farm.accepted,
        "graph tasks accepted": len(accepted_in(farm.history, GRAPH_JOB)),
        "faults": len(planned),
        **{f"  {kind}": n for kind, n in Counter(fault[0] for fault in planned).most_common()},
        "masters' terms": sum(r.role == Role.DEDICATED for r in farm.all(records.TermBegan)),
        "starts refused": farm.refused_starts,
        "slaves lost": sum(bool(record.lost) for record in farm.all(records.SlaveGone)),
        "most seconds for a new ticket beside a sick slave": round(max(faults.witness_waits), 1),
        **problems,
    }
    print(*(f"{name}: {value}" for name, value in totals.items()), sep="\n")
    return int(any(problems.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fs", required=True, choices=["nfs3", "nfs4", "smb"])
    parser.add_argument("--tasks", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.faults < len(WEIGHTS):
        parser.error(f"--faults must be at least {len(WEIGHTS)}, for one of each kind")
    if options.tasks < 20 * options.faults:
        parser.error("--tasks must be at least 20 for each fault")
    if "NETFS_FS" in os.environ:
        return run_in_lab(options)
    script, logs = Path(__file__).resolve(), tempfile.mkdtemp(prefix="fault-run-")
    print(f"Logs and the ledger go to {logs}.", flush=True)
    boot = [script.with_name("netfs-lab"), "--fs", options.fs, "--clients", "5"]
    limit = ["--timeout", str(600 + 30 * options.faults)]
    return subprocess.call([*boot, *limit, "--", sys.executable, script, *sys.argv[1:]], cwd=logs)


if __name__ == "__main__":
    sys.exit(main())
