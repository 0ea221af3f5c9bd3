"""`status`, `results`, `show` and `log`, which write nothing to the farm."""

from fsdispatch.cli import SOME_FAILED
from fsdispatch.client import lookup
from fsdispatch.client import status as overview
from fsdispatch.client.enclosing_task import enclosing_task
from fsdispatch.core.lookup import job_named
from fsdispatch.core.records import Record
from fsdispatch.core.tasks import DONE, FAILED
from fsdispatch.errors import FarmError
from fsdispatch.share.codec import encode_text
from fsdispatch.share.locate import open_farm
from fsdispatch.share.packs import Store
from fsdispatch.share.replica import Replica
from fsdispatch.views.text import DataStream, escape_controls, print_line, say, timestamp


def status(flags: str | None, key_file: str | None, as_json: bool) -> int:
    from fsdispatch.views.status import describe, read_status

    found = read_status(open_farm(flags, key_file))
    if as_json:
        DataStream().write(encode_text(found) + b"\n")
    else:
        print_line(describe(found))
    return 0


def results(
    flags: str | None, key_file: str | None, job: str | None, form: str, failed: bool
) -> int:
    from fsdispatch.client.results import rows
    from fsdispatch.views.results import ResultsView

    replica, store = _read(flags, key_file)
    found = lookup.find_job(replica.state, job)
    form = "failures" if failed and form == "text" else form
    out = DataStream()
    view = ResultsView(replica.state, store, found)
    for data in view.render(form, rows(store, found, FAILED if failed else None)):
        out.write(data)
    out.flush()
    if not found.succeeded and not failed:
        say(f"Job {found.number}: {overview.count_tasks([found])}.")
    return 0


def show(flags: str | None, key_file: str | None, task: str, follow: bool) -> int:
    from fsdispatch.views.task import describe_task, follow_task

    replica, store = _read(flags, key_file)
    state = replica.state
    try:
        job, index = lookup.find_task(state, store, task)
    except FarmError:
        whole = job_named(state, task)
        if whole is None:
            raise
        row = overview.job_row(state, whole, has_master=state.has_master)
        print_line(
            escape_controls(
                f"Job {row.id} ({row.name}) is {row.state}: {row.tasks}. {row.note}".strip()
            )
        )
        return 0
    if follow:
        if job.tasks[index] < DONE and enclosing_task(replica.farm):
            raise FarmError(
                "A task cannot follow another of its farm, which may need its slot. "
                "Use --after to run one job after another."
            )
        return 0 if follow_task(replica, store, job.number, index) else SOME_FAILED
    for line in describe_task(state, store, job, index):
        print_line(line)
    return 0


def log(flags: str | None, key_file: str | None, form: str) -> int:
    from fsdispatch.views.log import LogPrinter

    farm = open_farm(flags, key_file)
    replica, out = Replica(farm), DataStream()
    narrator = LogPrinter(replica.state, Store(farm))

    def tell(record: Record) -> None:
        if form == "jsonl":
            out.write(encode_text(record) + b"\n")
            return
        for line in narrator.tell(record):
            print_line(f"{timestamp(record.time)}  {escape_controls(line, 1000)}")

    replica.catch_up(tell)
    for damage in replica.damage:
        say(damage)
    return 0


def _read(flags: str | None, key_file: str | None) -> tuple[Replica, Store]:
    farm = open_farm(flags, key_file)
    replica = Replica(farm)
    replica.catch_up()
    return replica, Store(farm)
