"""`top`."""

import time

from fsdispatch.cli import reading
from fsdispatch.cli.supervision import Signals, is_terminal, route_messages
from fsdispatch.core.job import JobState
from fsdispatch.share import liveness
from fsdispatch.share.locate import open_farm
from fsdispatch.share.session import Session

MASTER_CHECK_SECONDS = 5.0


def top(flags: str | None, key_file: str | None) -> int:
    if not is_terminal("stdout"):
        return reading.status(flags, key_file, as_json=False)
    from fsdispatch.views.console import FRAME_SECONDS, LiveConsole

    session, signals = Session(open_farm(flags, key_file), read_only=True), Signals()
    seen: set[int] = set()

    def jobs() -> list[JobState]:
        state = session.state
        seen.update(state.active)
        watched = [state.jobs[number] for number in sorted(seen) if number in state.jobs]
        return watched or list(filter(None, [state.latest]))

    def watch() -> int:
        console = LiveConsole(session, jobs, on_stdout=True)
        route_messages(console.say)
        session.on_record, signals.on_forced_exit = console.note, console.restore_terminal
        session.start()
        next_check = 0.0
        try:
            while not signals.interrupted:
                session.wait_until(lambda: session.has_caught_up, 1)
                console.refresh()
                if time.monotonic() >= next_check and not session.trouble:
                    live = liveness.live_master(session.farm, session.host)
                    console.footer = "" if live else "No master is running."
                    next_check = time.monotonic() + MASTER_CHECK_SECONDS
                time.sleep(FRAME_SECONDS)
        finally:
            console.restore_terminal()
        return 0

    return signals.run(watch)
