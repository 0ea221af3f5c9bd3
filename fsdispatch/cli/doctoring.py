"""`doctor`."""

import queue
from collections import Counter
from collections.abc import Iterator

from fsdispatch.cli import SOME_FAILED
from fsdispatch.client.doctor import Finding, examine
from fsdispatch.system.threads import BackgroundThread
from fsdispatch.views.text import escape_controls, plural, say

HANG_SECONDS = 60


class _Examination(BackgroundThread):
    """On a thread, because a call on a hung share never returns."""

    def __init__(self, flags: str | None, key_file: str | None) -> None:
        super().__init__("doctor")
        self._findings = examine(flags, key_file)
        self._found: queue.SimpleQueue[Finding | None] = queue.SimpleQueue()

    def serve(self) -> None:
        try:
            for finding in self._findings:
                self._found.put(finding)
        finally:
            self._found.put(None)

    def findings(self) -> Iterator[Finding]:
        self.start()
        try:
            yield from iter(lambda: self._found.get(timeout=HANG_SECONDS), None)
        except queue.Empty:
            remedy = "Check the file server, and this machine's network."
            yield Finding("problem", "share", f"no answer for {HANG_SECONDS} s", remedy)
        else:
            self.join()
            self.check()


def doctor(flags: str | None, key_file: str | None) -> int:
    verdicts: Counter[str] = Counter()
    for verdict, subject, text, remedy in _Examination(flags, key_file).findings():
        verdicts[verdict] += 1
        print(f"{verdict:<8} {subject:<12} {escape_controls(text)}", flush=True)
        if remedy:
            print(f"{'':<21} {escape_controls(remedy)}", flush=True)
    counts = [plural(verdicts[kind], kind) for kind in ("problem", "warning") if verdicts[kind]]
    say(f"Found {' and '.join(counts)}." if counts else "All is well.")
    return SOME_FAILED if verdicts["problem"] else 0
