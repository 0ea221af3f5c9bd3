"""Slaves started over SSH. Each runs in the background, so no connection stays open."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from fsdispatch.errors import FarmError
from fsdispatch.swarm.launcher import Call, Member, origin
from fsdispatch.swarm.slave_spec import SHELL, SlaveSpec

CONNECTIONS = 8  # This is below sshd's default MaxStartups, in case all use one jump host.
_GREETING = "fsdispatch: the script has arrived"
_HOST = re.compile(r"[\w\[][\w.@:%/\[\]-]*", re.ASCII)

# After the host, Open MPI has `slots=4`, MPICH has `:4` and `:ifhn=name`, and Grid Engine's
# PE_HOSTFILE has a count, a queue and a binding. An IPv6 address has colons of its own.
_HOST_LINE = re.compile(
    r"(?:(?P<name>[^\s:]+)(?::(?P<count>\d+))?(?::\w+=\S+)?|(?P<address>\S+))"
    r"(?:(?:\s+(?:slots\s*=\s*(?P<slots>\d+)|[\w-]+\s*=\s*\S+))*"
    r"|\s+(?P<granted>\d+)(?:\s+\S+@\S+\s+\S+)?)"
)


def read_hosts(text: str, file: str) -> dict[str, int | None]:
    """Read a plain list or an MPI host file, with each host's slots if the file gives them."""
    counts: dict[str, list[str | None]] = {}
    for number, line in enumerate(text.splitlines(), start=1):
        if entry := line.partition("#")[0].strip():
            match = _HOST_LINE.fullmatch(entry)
            if not match:
                raise FarmError(
                    f"{file}, line {number}: {entry!r} is not a host. Give one on each line, "
                    "like lab07, ann@lab07, lab07:4 or lab07 slots=4."
                )
            count = match["count"] or match["slots"] or match["granted"]
            counts.setdefault(match["name"] or match["address"], []).append(count)
    # PBS_NODEFILE names a host once for each of its slots.
    slots = {
        host: None if given == [None] else sum(int(count or 1) for count in given)
        for host, given in counts.items()
    }
    return {host: count for host, count in slots.items() if count != 0}


def checked_hosts(given: int | Iterable[str]) -> dict[str, int | None]:
    """Return each host's slots. Only a mapping gives them, so they are None otherwise."""
    hosts = [] if isinstance(given, int) else [given] if isinstance(given, str) else list(given)
    if not hosts or any(str(host).isdigit() for host in hosts):
        raise FarmError("Name the machines, as in `fsdispatch swarm ssh start lab01 lab02`.")
    return {check_host(host): given[host] if isinstance(given, Mapping) else None for host in hosts}


def check_host(host: str) -> str:
    if not _HOST.fullmatch(host):
        raise FarmError(
            f"{host!r} is not a host. Write it like lab07 or ann@lab07, "
            "and put ssh's options after `--`."
        )
    return host


class Ssh:
    kind = "ssh"

    def __init__(
        self,
        slave_spec: SlaveSpec,
        hosts: Mapping[str, int | None] | None = None,
        taken: Callable[[], set[str]] = set,
    ) -> None:
        """`hosts` gives each host's slots, which count unless `slave_spec` has its own."""
        self.slave_spec = slave_spec
        self._slots = hosts or {}
        self._hosts = list(self._slots)
        self._taken = taken

    def submission(self, host: str) -> Call:
        arguments = ["--background", f"--origin={origin(self.kind, host)}"]
        if slots := self.slave_spec.slots or self._slots.get(host):
            arguments.append(f"--slots={slots}")
        slave_spec = self.slave_spec._replace(setup=(f"echo {_GREETING}", *self.slave_spec.setup))
        # A script on the input needs no quoting for the login shell, whichever that is.
        return Call(self._ssh(host, SHELL, "-s"), slave_spec.script(*arguments))

    def start_on(self, hosts: Sequence[str]) -> Iterator[tuple[str, FarmError | None]]:
        def start(host: str) -> tuple[str, FarmError | None]:
            try:
                said = self.submission(host).run()
            except FarmError as error:
                return host, error
            if _GREETING not in said:  # A shell that is given no script succeeds too.
                return host, FarmError("ssh ran no script. Drop -n, -f or StdinNull.")
            return host, None

        with ThreadPoolExecutor(CONNECTIONS) as pool:
            yield from pool.map(start, hosts)

    def submit(self, count: int) -> list[str]:
        """Start slaves on free hosts. They take turns, so that a dead one blocks no other."""
        taken = self._taken()
        chosen = [host for host in self._hosts if host not in taken][:count]
        self._hosts.sort(key=chosen.__contains__)
        errors = dict(self.start_on(chosen))
        if chosen and all(errors.values()):
            raise FarmError(f"{chosen[0]}: {errors[chosen[0]]}")
        return [host for host in chosen if not errors[host]]

    def members(self) -> list[Member]:
        return []  # Only heartbeats tell which slaves run.

    def cancellations(self, members: Sequence[Member]) -> list[Call]:
        return [
            Call(self._ssh(member.name, "kill", str(member.beat.profile.process.pid)))
            for member in members
            if member.beat and member.beat.profile.process.pid > 1
        ]

    def _ssh(self, host: str, *command: str) -> list[str]:
        # The first value that ssh is given for a setting wins.
        defaults = ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=15"]
        defaults += ["-o", "RemoteCommand=none"]  # With one configured, ssh refuses ours.
        return ["ssh", *self.slave_spec.site_options, *defaults, "--", check_host(host), *command]
