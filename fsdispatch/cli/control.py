"""`retry`, `cancel`, `pause`, `resume` and `quit`."""

from collections.abc import Sequence
from typing import Any, Literal

from fsdispatch.cli import SOME_FAILED
from fsdispatch.cli.supervision import route_messages
from fsdispatch.client import lookup
from fsdispatch.client.request import deliver
from fsdispatch.client.slave_flags import tell_to_quit
from fsdispatch.core import ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Control, Listed, Request, StopMaster
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.state import State
from fsdispatch.core.tasks import CANCELLED, FAILED, UNFINISHED
from fsdispatch.errors import FarmError
from fsdispatch.share import liveness, locate, masters, slaves
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.packs import Store
from fsdispatch.share.replica import Replica
from fsdispatch.share.session import Session
from fsdispatch.system.host import Host
from fsdispatch.views.text import plural, say


def retry(given: dict[str, Any]) -> int:
    farm = locate.open_farm(given["flags"], given["key_file"])
    state, controls, count = Replica(farm).catch_up(), [], 0
    for job, tasks in _targets(farm, state, given["names"]).items():
        # A job that was cancelled as a whole is retried as a whole.
        states = job.retriable_states if tasks else (FAILED, CANCELLED)[: 1 + job.cancelled]
        found = job.tasks.find(*states, within=tasks)
        left = job.tasks.unfinished if job.paused == "interrupted" and not tasks else 0
        count += ranges.count(found) + left
        controls += [Control("retry", job.number, found)] if found or left else []
    if not controls:
        say("Nothing to retry: no such task has failed.")
        return 0
    say(f"Retrying {plural(count, 'task')}.")
    master = liveness.live_master(farm, Host())
    # One inside another command stays only for the jobs whose own clients do.
    feeds = (state.feeds[state.jobs[each.job or 0].feed] for each in controls)
    has_master = master is not None and (
        master.role == "master" or not any(feed.closed for feed in feeds)
    )
    if has_master and not given["wait"]:
        return _send(farm, controls)
    return _retry_here(farm, controls, given, with_slave=not has_master)


def _retry_here(
    farm: FarmFolder, controls: list[Control], given: dict[str, Any], *, with_slave: bool
) -> int:
    from fsdispatch.cli.guesting import Guest

    guest = Guest(farm, given)

    def work() -> int:
        session = guest.session
        session.send(*controls)
        for each in controls:
            # Attaching reopens a Python job for more calls, and this client has none.
            session.send(Control("attach", each.job), Listed())
        guest.start(with_slave=with_slave)
        while not (guest.signals.interrupted or session.await_answer(session.feed.serial, 0.1)):
            guest.check()
        guest.numbers.update((each.job or 0, None) for each in controls)
        return guest.see_jobs_through()

    return guest.signals.run(work)


def cancel(flags: str | None, key_file: str | None, names: Sequence[str]) -> int:
    farm = locate.open_farm(flags, key_file)
    targets = _targets(farm, Replica(farm).catch_up(), names)
    count = sum(ranges.count(j.tasks.find(*UNFINISHED, within=t)) for j, t in targets.items())
    _send(farm, [Control("cancel", job.number, tasks) for job, tasks in targets.items()])
    say(f"Cancelled {plural(count, 'task')}." if count else "Nothing was left to cancel.")
    return 0


def pause_or_resume(
    verb: Literal["pause", "resume"], flags: str | None, key_file: str | None, names: Sequence[str]
) -> int:
    farm = locate.open_farm(flags, key_file)
    state = Replica(farm).catch_up()
    jobs = [lookup.find_job(state, name) for name in names] or [
        job for job in state.active.values() if bool(job.paused) == (verb == "resume")
    ]
    if not jobs:
        say(f"There is no job to {verb}.")
        return 0
    _send(farm, [Control(verb, job.number) for job in jobs])
    which = f"job{'s' * (len(jobs) > 1)} {', '.join(str(job.number) for job in jobs)}"
    if verb == "pause":
        say(f"Paused {which}. Running tasks will finish.")
    else:
        idle = "" if liveness.live_master(farm, Host()) else " Start a master to go on."
        say(f"Resumed {which}.{idle}")
    return 0


def quit_slaves(flags: str | None, key_file: str | None, ids: Sequence[str]) -> int:
    farm, host = locate.open_farm(flags, key_file), Host()
    newest = slaves.newest_incarnations(farm)
    if unknown := [name for name in ids if name.lower() not in newest]:
        raise FarmError(f"This farm has no slave {unknown[0]}. `fsdispatch status` lists them.")
    beats = liveness.slave_beats(farm, Replica(farm).catch_up())
    targets = [newest[name.lower()] for name in ids] or [
        who
        for who in newest.values()
        if who.key in beats and not slaves.has_ended(host, beats[who.key])
    ]
    silent = tell_to_quit(farm, host, targets)
    say(f"Told {plural(len(targets) - len(silent), 'slave')} to finish and leave.")
    for who in silent:
        say(f"Slave {who.id} has not answered. Its flag says quit, for when it comes back.")
    master = None if ids else liveness.live_master(farm, host)
    if master and master.role == "master":
        with _session(farm) as session:
            session.await_answer(session.send(StopMaster(masters.look_for_master(farm)[0])), 5)
        say("Told the master to stop.")
    return SOME_FAILED if silent else 0


def _targets(farm: FarmFolder, state: State, names: Sequence[str]) -> dict[JobState, Ranges | None]:
    """The named tasks of each job, or None for the whole job."""
    store = Store(farm)
    found = [lookup.find_target(state, store, name) for name in names]
    chosen: dict[JobState, set[int | None]] = {}
    for job, task in found or [(lookup.find_job(state, None), None)]:
        chosen.setdefault(job, set()).add(task)
    return {
        job: None if None in tasks else ranges.of(sorted(t for t in tasks if t is not None))
        for job, tasks in chosen.items()
    }


def _session(farm: FarmFolder) -> Session:
    route_messages(say)
    return Session(farm)


def _send(farm: FarmFolder, requests: Sequence[Request]) -> int:
    with _session(farm) as session:
        serial = session.send(*requests)
        session.say_goodbye()
        if not deliver(session, serial):
            say("No master has answered. The request is stored, for the next one.")
    return 0
