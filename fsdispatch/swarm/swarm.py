"""`Swarm`, which starts, lists and stops slaves through a scheduler or SSH."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from fsdispatch.client.signals import Signals
from fsdispatch.client.slave_flags import tell_to_quit
from fsdispatch.errors import FarmError
from fsdispatch.share import locate, slave_logs
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.liveness import SlaveProbes
from fsdispatch.share.replica import Replica
from fsdispatch.share.slaves import Incarnation
from fsdispatch.swarm.kinds import BATCH_SYSTEMS
from fsdispatch.swarm.launcher import Call, Launcher, Member
from fsdispatch.swarm.members import in_service, with_heartbeats
from fsdispatch.swarm.options import SwarmOptions, checked
from fsdispatch.swarm.scaling import Limits, Scaler, in_brief, keep_scaling
from fsdispatch.swarm.slave_spec import SlaveSpec
from fsdispatch.swarm.ssh import Ssh, checked_hosts
from fsdispatch.system.host import Host
from fsdispatch.views.text import plural

log = logging.getLogger("fsdispatch")
AUTO_IDLE_SECONDS = 60.0
AUTO_INTERVAL_SECONDS = 15.0


class SwarmMember(Struct):
    """This is one slave of a swarm. Its `name` is its batch job or its host.

    `slave`, `host` and `slots` are None until it has started.
    """

    name: str
    state: str
    slave: str | None
    host: str | None
    slots: int | None
    seconds_left: float | None
    note: str


class SwarmResult(NamedTuple):
    """This names the members that were started or stopped, and says whether all was done.

    Whatever was not done is logged as a warning. A dry run fills only `commands`.
    """

    names: Sequence[str] = ()
    is_complete: bool = True
    commands: Sequence[str] = ()


class Swarm:
    """A swarm is one farm's slaves on Slurm, on Grid Engine or over SSH. `Farm.swarm` makes one.

    It stores nothing, so any program finds the same slaves again. Wherever a method takes `slaves`,
    that is a count for a scheduler. For SSH it is the hosts, or a dict of each host's slots.
    """

    def __init__(
        self,
        kind: str,
        named: str | None,
        key_file: str | None,
        folder: FarmFolder | None,
        options: SwarmOptions,
    ) -> None:
        """Without a `folder`, it can make only dry runs, which need no farm."""
        if kind != Ssh.kind and kind not in BATCH_SYSTEMS:
            raise ValueError(f"A swarm's kind is slurm, gridengine or ssh, and not {kind!r}.")
        given, root = checked(options), locate.locate(named) or locate.DEFAULT_ROOTS[0]
        key_file = key_file or os.environ.get(locate.KEY_VARIABLE)
        if folder is None and locate.is_farm(root):
            folder = locate.open_farm(root, key_file)
        self.signals = Signals()
        self.has_answered = True  # It is false if the scheduler could not list the members.
        self._kind = kind
        self._folder = folder
        self._is_named = locate.is_named(named)
        self._spec = SlaveSpec(
            farm_id=folder.manifest.id if folder else "",
            # Links stay unresolved, since a link or an automounter's name is what others know.
            root=given.pop("remote_flags", None) or os.path.abspath(root),
            key_file=given.pop("remote_key_file", None) or (key_file and os.path.abspath(key_file)),
            tags=tuple(tag.lower() for tag in given.pop("tags", ())),
            **given,
        )

    def start(self, slaves: int | Iterable[str], *, dry_run: bool = False) -> SwarmResult:
        """Bring the swarm up to this many slaves, or start one on each host that has none."""
        return self._launch(slaves, top_up=True, dry_run=dry_run)

    def add(self, slaves: int | Iterable[str], *, dry_run: bool = False) -> SwarmResult:
        """Start this many more slaves, or one more on each host."""
        return self._launch(slaves, top_up=False, dry_run=dry_run)

    def scale(
        self,
        slaves: int | Iterable[str],
        *,
        most: int | None = None,
        interval: float = AUTO_INTERVAL_SECONDS,
        leave_free: int | None = None,
        dry_run: bool = False,
    ) -> SwarmResult:
        """Keep up to this many slaves at work while tasks wait for them, until KeyboardInterrupt.

        It looks every `interval` seconds, which is 15 by default. Over SSH, `most` limits how many
        of the hosts are used. With `leave_free`, it submits only while a cluster keeps that many
        CPUs idle for others.
        """
        spec = self._spec
        if spec.idle_timeout is None:
            spec = spec._replace(idle_timeout=AUTO_IDLE_SECONDS)
        if not interval > 0:
            raise ValueError("interval must be greater than 0.")
        launcher: Launcher
        if self._kind == Ssh.kind:
            hosts = checked_hosts(slaves)
            if not spec.slots:
                raise FarmError("--auto must know how many tasks a slave takes. Say so with -j.")
            launcher = ssh = Ssh(spec, hosts, lambda: self._names_of(probes))
            limits, calls = Limits(most or len(hosts), interval), list(map(ssh.submission, hosts))
        else:
            launcher = system = BATCH_SYSTEMS[self._kind](spec)
            limits = Limits(self._count(slaves), interval)
            calls = system.submissions(limits.most)
            if leave_free is not None:
                limits = limits._replace(spare_cpus=lambda: system.idle_cpus() - leave_free)
        if dry_run:
            return _preview(calls)
        folder = self._prepare()
        launcher.members()  # What can never work is an error, not a reason to back off.
        probes, wanted = SlaveProbes(folder, Host()), plural(limits.most, "slave")
        log.info("Keeping up to %s at work on %s. Ctrl-C ends this.", wanted, folder.root)
        keep_scaling(folder, probes, Scaler(launcher, limits), interval, self.signals)
        return SwarmResult()

    def members(self) -> list[SwarmMember]:
        """Return the slaves that run or are queued."""
        return list(map(_described, self._find_members()))

    def stop(self, *names: str, now: bool = False, dry_run: bool = False) -> SwarmResult:
        """Cancel the queued slaves, and have the running ones finish their tasks and leave.

        `names` are slaves, batch jobs or hosts, and the default is all. `now` kills their tasks,
        which other slaves then run again.
        """
        members = self._find_members()
        if unknown := set(names).difference(*map(_names, members)):
            raise FarmError(
                f"This swarm has no {min(unknown)}. `fsdispatch swarm {self._kind} list` shows it."
            )
        members = [member for member in members if not names or _names(member) & {*names}]
        asked = [] if now else [Incarnation.of(each.key) for each in members if each.key]
        cancelled = [each for each in members if now or not each.key]
        calls = self._launcher().cancellations(cancelled)
        if dry_run:
            return _preview([*(Call(["fsdispatch", "quit", who.id]) for who in asked), *calls])
        failures = sum(not _succeeds(call) for call in calls)
        silent = tell_to_quit(self._farm, Host(), asked)
        if cancelled and not failures:
            log.info("Cancelled %s.", in_brief([member.name for member in cancelled]))
        if asked:
            log.info("Told %s to finish and leave.", plural(len(asked) - len(silent), "slave"))
        if silent:
            ids = in_brief([who.id for who in silent])
            log.warning("No answer yet from %s. --now does not ask.", ids)
        if not members:
            log.info("This swarm has no slaves.")
        is_complete = self.has_answered and not (failures or silent)
        return SwarmResult([member.name for member in members], is_complete)

    @property
    def _farm(self) -> FarmFolder:
        assert self._folder is not None
        return self._folder

    def _launcher(self) -> Launcher:
        return Ssh(self._spec) if self._kind == Ssh.kind else BATCH_SYSTEMS[self._kind](self._spec)

    def _count(self, slaves: object) -> int:
        if not isinstance(slaves, int) or slaves < 1:
            raise FarmError(f"Say how many slaves, as in `fsdispatch swarm {self._kind} start 10`.")
        return slaves

    def _prepare(self) -> FarmFolder:
        # The slaves are pointed at the farm, so they will not ask whose it is.
        locate.check_trust(self._farm, pointed_at=self._is_named)
        slave_logs.prepare_logs(self._farm)
        return self._farm

    def _launch(self, slaves: int | Iterable[str], *, top_up: bool, dry_run: bool) -> SwarmResult:
        if self._kind == Ssh.kind:
            return self._launch_over_ssh(checked_hosts(slaves), top_up=top_up, dry_run=dry_run)
        count, system = self._count(slaves), BATCH_SYSTEMS[self._kind](self._spec)
        if dry_run:
            return _preview(system.submissions(count))
        folder = self._prepare()
        if top_up and (present := len(in_service(self._members_among(system.members())))):
            log.info("The swarm has %s already, running or queued.", plural(present, "slave"))
            count -= present
        if names := system.submit(count) if count > 0 else []:
            log.info("Submitted %s: %s.", plural(count, "slave"), in_brief(names))
            log.info("Their logs go to %s.", folder.path(slave_logs.LOGS))
        return SwarmResult(names)

    def _launch_over_ssh(
        self, hosts: dict[str, int | None], *, top_up: bool, dry_run: bool
    ) -> SwarmResult:
        ssh = Ssh(self._spec, hosts)
        if dry_run:
            return _preview(map(ssh.submission, hosts))
        self._prepare()
        members = in_service(self._members_among([])) if top_up else []
        taken = {member.name for member in members}.intersection(hosts)
        for host in sorted(taken):
            log.info("%s: has a slave already.", host)
        started = []
        for host, error in ssh.start_on([host for host in hosts if host not in taken]):
            if error:
                log.warning("%s: %s", host, error)
            else:
                log.info("%s: started.", host)
                started.append(host)
        if failures := len(hosts) - len(taken) - len(started):
            trouble = (
                f"{failures} of {plural(len(hosts), 'host')} failed. Each needs a login that asks "
                "nothing, the farm (--remote-flags) and fsdispatch (--python)."
            )
            if failures == len(hosts):
                raise FarmError(trouble)
            log.warning("%s", trouble)
        return SwarmResult(started, is_complete=not failures)

    def _names_of(self, probes: SlaveProbes) -> set[str]:
        return {member.name for member in with_heartbeats(self._kind, [], probes.living)}

    def _members_among(self, listed: list[Member]) -> list[Member]:
        probes = SlaveProbes(self._farm, Host()).settle(Replica(self._farm).catch_up())
        return with_heartbeats(self._kind, listed, probes.living)

    def _find_members(self) -> list[Member]:
        launcher = self._launcher()
        try:
            listed, self.has_answered = launcher.members(), True
        except FarmError as error:
            log.warning("%s\nGoing by heartbeats alone, which queued slaves do not have.", error)
            listed, self.has_answered = [], False
        return self._members_among(listed)


def _names(member: Member) -> set[str]:
    """Return what a member may be called: its own name, its slave's and its array job's."""
    array = re.sub(r"^(\d+)[._]\d+$", r"\1", member.name)
    return {member.name, member.key and Incarnation.of(member.key).id, array} - {""}


def _described(member: Member) -> SwarmMember:
    beat = member.beat
    return SwarmMember(
        name=member.name,
        state=member.state,
        slave=Incarnation.of(member.key).id if beat else None,
        host=beat.profile.process.host if beat else None,
        slots=beat.profile.capacity.cpus if beat else None,
        seconds_left=beat.seconds_left if beat else None,
        note=member.note,
    )


def _succeeds(call: Call) -> bool:
    try:
        call.run()
    except FarmError as error:
        log.warning("%s", error)
        return False
    return True


def _preview(calls: Iterable[Call]) -> SwarmResult:
    return SwarmResult(commands=list(map(str, calls)))
