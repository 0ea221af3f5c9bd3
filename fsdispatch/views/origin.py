"""The part of `fsdispatch show` that says what a result was made from."""

import os
from collections.abc import Iterator
from contextlib import suppress

from fsdispatch.client.outdated import present_for
from fsdispatch.client.task_words import TaskWords
from fsdispatch.commands.environment import PYTHON
from fsdispatch.core.job import JobState
from fsdispatch.core.origin import GONE, Origin, Stamps
from fsdispatch.share.packs import Store
from fsdispatch.views.text import escape_controls, escape_controls_in_lines, first_few

FILES_SHOWN = 40


class TaskOrigin:
    def __init__(self, store: Store, job: JobState, task: int) -> None:
        self._store = store
        self._job = job
        self._task = task
        self._present = present_for(store, job)
        self._origin = origin = Origin()
        completion = job.completion_of(task)
        for part in (completion and store.origins(job, completion)) or ():
            if task in part.tasks:
                origin.read |= part.maybe_read | part.read
                origin.written |= {name: s for name, s in part.written.items() if s != GONE}
                origin.programs |= part.programs
                origin.variables |= part.variables
                origin.unwatched += part.unwatched

    def lines(self) -> Iterator[str]:
        origin = self._origin
        if self._job.spec.action == "command":
            command = TaskWords(self._store, self._job).command(self._task)
            yield f"Command   {escape_controls(command, 2000)}"
        for word, path in origin.programs.items():
            label = "Python " if word == PYTHON.encode() else "Program"
            if path or word == PYTHON.encode():
                yield f"{label}   {_shown(path) or 'that of the system'}"
        if origin.variables:
            yield f"Variables {first_few(sorted(origin.variables), FILES_SHOWN)}"
        programs = set(map(self._present.path, origin.programs.values()))
        read = {n: s for n, s in origin.read.items() if self._present.path(n) not in programs}
        yield from self._files("Read      ", {n: origin.written.get(n, s) for n, s in read.items()})
        yield from self._files("Wrote     ", origin.written)
        if origin.unwatched:
            folders = first_few(list(map(_shown, origin.unwatched)), FILES_SHOWN)
            yield f"Unseen    what it read below {folders}"

    def code(self, *, only_changed: bool) -> Iterator[str]:
        """Yield the scripts as they were when the task ran."""
        wanted = {
            name: stamp.digest
            for name, stamp in self._origin.read.items()
            if stamp.digest and not (only_changed and self._present.holds(name, stamp))
        }
        texts = self._texts(set(wanted.values()))
        for name, digest in wanted.items():
            if digest in texts:
                yield f"\n--- {_shown(name)}, as it was then ---"
                yield escape_controls_in_lines(os.fsdecode(texts[digest])).removesuffix("\n")

    def _files(self, label: str, stamps: Stamps) -> Iterator[str]:
        for name in sorted(stamps)[:FILES_SHOWN]:
            is_gone = self._present.stamp(name) == GONE
            note = " (gone)" if is_gone else " (changed since)"
            yield f"{label}{_shown(name)}{'' if self._present.holds(name, stamps[name]) else note}"
            label = " " * len(label)
        if len(stamps) > FILES_SHOWN:
            yield f"{label}and {len(stamps) - FILES_SHOWN:,} more"

    def _texts(self, digests: set[str]) -> dict[str, bytes]:
        """Each slot stores a script only with the first result that it was used for."""
        job, found = self._job, dict[str, bytes]()
        for completion in reversed(job.completions) if digests else ():
            with suppress(OSError):
                scripts = self._store.frame(job, completion.at).results.scripts
                found |= {digest: scripts[digest] for digest in digests & scripts.keys()}
            if len(found) == len(digests):
                break
        return found


def _shown(path: bytes) -> str:
    return escape_controls(os.fsdecode(path), 500)
