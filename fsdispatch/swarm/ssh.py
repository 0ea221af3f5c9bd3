"""Slaves started over SSH. Each runs in the background, so no connection stays open."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from fsdispatch.errors import FarmError
from fsdispatch.swarm.launcher import Call, Member, origin
from fsdispatch.swarm.recipe import SHELL, Recipe

CONNECTIONS = 8  # Below sshd's default MaxStartups, in case all go through one jump host.
_GREETING = "fsdispatch: the script has arrived"
_HOST = re.compile(r"[\w\[][\w.@:%/\[\]-]*", re.ASCII)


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
        self, recipe: Recipe, hosts: Sequence[str] = (), taken: Callable[[], set[str]] = set
    ) -> None:
        self.recipe = recipe
        self._hosts = list(dict.fromkeys(hosts))
        self._taken = taken

    def submission(self, host: str) -> Call:
        arguments = ["--background", f"--origin={origin(self.kind, host)}"]
        arguments += [f"--slots={self.recipe.slots}"] if self.recipe.slots else []
        recipe = self.recipe._replace(setup=(f"echo {_GREETING}", *self.recipe.setup))
        # A script on the input needs no quoting for the login shell, whichever that is.
        return Call(self._ssh(host, SHELL, "-s"), recipe.script(*arguments))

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
        """On hosts that have no slave. Each goes to the back, so a dead one blocks no other."""
        taken = self._taken()
        chosen = [host for host in self._hosts if host not in taken][:count]
        self._hosts.sort(key=chosen.__contains__)
        errors = dict(self.start_on(chosen))
        if chosen and all(errors.values()):
            raise FarmError(f"{chosen[0]}: {errors[chosen[0]]}")
        return [host for host in chosen if not errors[host]]

    def members(self) -> list[Member]:
        return []  # Only heartbeats tell.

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
        return ["ssh", *self.recipe.site_options, *defaults, "--", check_host(host), *command]
