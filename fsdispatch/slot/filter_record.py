"""The record of what a filter's answers were made from, at no cost for each line.

What the program has read, in any of its runs, counts for all its later answers. Only a line that
names a file gets a record of its own.
"""

import os
from functools import cached_property
from itertools import islice

from fsdispatch.commands.declared import Declared
from fsdispatch.commands.stamps import stamp_at
from fsdispatch.commands.words import words_of_line
from fsdispatch.core.messages import FIELD_SEPARATOR, Results
from fsdispatch.core.origin import GONE, Origin, Stamp
from fsdispatch.slot.chunk_run import ChunkRun
from fsdispatch.slot.recorder import Recorder
from fsdispatch.slot.runner import Runner

_MAX_NAMES = 100_000


class FilterRecord:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._setup = runner.setup
        self._recorder = Recorder(runner.slot_context.watch, runner.setup)
        self._files: dict[int, dict[str, Stamp]] = {}  # These lines' results are not sent yet.
        self._claimed = frozenset[str]()

    def begin(self, run: ChunkRun) -> None:
        """Call it in the job's folder, before the program gets any line of the chunk."""
        if run.recording:
            return
        run.recording, recorder, setup = self, self._recorder, self._setup
        if recorder.uses is None:
            words = words_of_line(setup.spec.command, self._runner.env)
            if self._runner.prepared:
                self._runner.prepared.amend(words, setup.cwd)
            recorder.begin(setup.cwd, words)
            recorder.declare(*Declared(setup.spec).filled([], 0))
        paths = set[str]()
        for task, raw, *_ in self._lines_that_may_name_files(run):
            stamps = self._files.get(task) or self._stamps(raw)
            if stamps:
                self._files[task] = stamps
                paths.update(map(self._real_path, stamps))
        if paths or self._claimed:
            recorder.claim(self._claimed | paths)  # The program may be behind by a chunk.
            self._claimed = frozenset(paths)

    def tick(self) -> None:
        self._recorder.tick()

    def count_output(self, size: int) -> None:
        self._recorder.count_output(size)

    def task_ended(self, results: Results, task: int) -> None:
        """A line has no record until its result is sent."""

    def sending(self, results: Results, *, is_idle: bool) -> None:
        if not results.tasks:
            return
        recorder, shared = self._recorder, self._recorder.end_part()
        recorder.store(results, shared, results.tasks)
        for task in filter(self._files.__contains__, results.tasks if self._files else ()):
            own = Origin(tasks=[task], started=shared.started, ended=shared.ended)
            for path, before in self._files.pop(task).items():
                name = os.fsencode(self._name(path))
                now = stamp_at(os.path.join(self._setup.cwd, path))  # The slot may have left it.
                own.read[name] = before
                if not before.has_same_size_and_time(now) and recorder.has_written(now):
                    own.written[name] = now
            results.origins.append(own)

    @cached_property
    def _names_here(self) -> set[bytes] | None:
        """List the job's folder once, since on a share each missing name costs a request."""
        with os.scandir(b".") as entries:
            names = {entry.name for entry in islice(entries, _MAX_NAMES)}
        return names | {b"", b".", b".."} if len(names) < _MAX_NAMES else None

    def _lines_that_may_name_files(self, run: ChunkRun) -> list[tuple[int, bytes, int, str, str]]:
        items, names = run.chunk.items, self._names_here
        if names is None or self._setup.spec.source == "folder":
            return items
        joined = FIELD_SEPARATOR.join([item[1] for item in items]).replace(os.sep.encode(), b"/")
        values = joined.split(FIELD_SEPARATOR)
        starts = [value.partition(b"/")[0] for value in values] if b"/" in joined else values
        return [] if names.isdisjoint(starts) and b":/" not in joined[:3] else items

    def _stamps(self, raw: bytes) -> dict[str, Stamp]:
        on_share = not self._recorder.folders.is_local
        stamps = {}
        for value in self._runner.values_of(raw):
            if on_share:
                self._recorder.folders.place(self._setup.cwd, os.path.dirname(value))
            if (stamp := stamp_at(value, on_share=on_share)) != GONE:
                stamps[value] = stamp
        return stamps

    def _real_path(self, path: str) -> str:
        folder, base = os.path.split(path)
        place = self._recorder.folders.place(self._setup.cwd, folder)
        return place.real + base if place else path

    def _name(self, path: str) -> str:
        folder, base = os.path.split(path)
        place = self._recorder.folders.place(self._setup.cwd, folder)
        return place.name + base if place else path
