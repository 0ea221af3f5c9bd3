"""Writing a report to its file, once for `report` or again and again for `--report`."""

import logging
import os
import secrets
import time
from contextlib import suppress

from fsdispatch.client.job_run import Observer
from fsdispatch.errors import FarmError
from fsdispatch.share.farm import FarmFolder
from fsdispatch.system.threads import BackgroundThread
from fsdispatch.views.report.page import FORMS, PAGE_START, Report

log = logging.getLogger("fsdispatch")
PAUSE_SECONDS = 2.0
CPU_SHARE = 0.05
LAST_WRITE_SECONDS = 120.0  # NFSv4 holds up a rename for 104 s if a reader was cut off.


def write_report(farm: FarmFolder, output: str) -> None:
    form, made = form_of(output), Report(farm)
    made.history.catch_up()
    content = made.render(form)
    try:
        write_whole(output, content)
    except OSError as error:
        raise FarmError(f"Cannot write {output}: {error.strerror}. Name another file.") from None


def _is_free_or_a_report(path: str) -> bool:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return file.read(len(PAGE_START)) in (b"", PAGE_START.encode())
    return True


def form_of(path: str) -> str:
    """Return the form that the path's suffix asks for, or raise FarmError if it will not do."""
    form = os.path.splitext(path)[1].lower()
    if form not in FORMS:
        raise FarmError(
            f"Cannot tell what to write to {path}. End its name in .html, .dot or .svg."
        )
    if os.path.isdir(path):
        raise FarmError(f"{path} is a folder. Name a file for the report.")
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise FarmError(f"There is no folder {folder} for the report. Make it, or name another.")
    if form == ".html" and os.path.isfile(path) and not _is_free_or_a_report(path):
        raise FarmError(
            f"{path} is not a report of fsdispatch. Name another file with -o or --report."
        )
    return form


def write_whole(path: str, content: str) -> None:
    """Replace a file so that a reader sees all of the old one or all of the new one."""
    draft = os.path.join(os.path.dirname(path), f".fsdispatch-report-{secrets.token_hex(6)}")
    try:
        with open(draft, "xb") as file:
            file.write(content.encode())
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)


class ReportWriter(BackgroundThread, Observer):
    """This keeps a report fresh. It reads the ledger itself, so a slow write holds up nothing."""

    def __init__(self, farm: FarmFolder, path: str) -> None:
        super().__init__("report")
        self._path = path
        self._form = form_of(path)
        self._report = Report(farm)
        self._trouble = ""

    def begin(self) -> None:
        self.start()

    def show(self) -> None:
        self.check()

    def finish(self) -> None:
        if self.ident is None:  # It was never started.
            return
        self.stopping.set()
        self.join(LAST_WRITE_SECONDS)
        if self.is_alive():
            log.warning("Gave up waiting to write %s. `fsdispatch report` makes it.", self._path)
        self.check()

    def serve(self) -> None:
        is_first = True
        while True:
            is_last, began = self.stopping.is_set(), time.thread_time()
            self._refresh(anyway=is_first or is_last, reloads=not is_last)
            if is_last:
                return
            is_first, cost = False, time.thread_time() - began
            self.stopping.wait(max(PAUSE_SECONDS, cost / CPU_SHARE - cost))

    def _refresh(self, *, anyway: bool, reloads: bool) -> None:
        try:
            if self._report.history.catch_up() or anyway or self._trouble:
                write_whole(self._path, self._report.render(self._form, reloads=reloads))
            self._trouble = ""
        except OSError as error:
            if self._trouble != (trouble := error.strerror or str(error)):
                log.warning("Cannot write %s: %s. The work goes on.", self._path, trouble)
            self._trouble = trouble
