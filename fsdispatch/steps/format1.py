"""Recognizes the steps that release 0.1.0 finished, which have another key and no record."""

import os

from fsdispatch.commands.scripts import is_script
from fsdispatch.commands.stamps import digest_of, stamp_at
from fsdispatch.commands.words import words_of_line
from fsdispatch.core.origin import GONE, UNSTEADY, Origin
from fsdispatch.steps.file_sets import stamp_of
from fsdispatch.steps.work import Work

_COPIED_MICROSECONDS = 1_000_000


def old_key(work: Work) -> str:
    """Return the key of 0.1.0. If it took other words for programs, the step runs again."""
    step, lines = work.step, [(word, f"{digest} {word}") for word, digest in _programs(work)]
    relative = "".join(f"{line}\n" for word, line in lines if not os.path.isabs(word))
    absolute = [line for word, line in lines if os.path.isabs(word)]
    inputs = {
        name: [(os.path.basename(file.path), file.stamp) for file in pieces.values()]
        for name, pieces in work.inputs.items()
    }
    tables = [sorted(table.items()) for table in (inputs, step.outputs, work.env)]
    return stamp_of((step.command, step.folder, relative, absolute, tables))


def old_record(work: Work, results: str, manifest: str) -> Origin:
    """Return a record in which a named file has changed if it is newer than the manifest."""
    step, then, base = work.step, stamp_at(manifest), work.find("")
    folder, words = work.find(step.folder), work.words(results, os.environ)
    # The old key did not hold the names of a join's pieces, which decide their order.
    joined = (pieces for name, pieces in work.inputs.items() if name not in step.each)
    words.plain += (work.find(f.path) for each in joined for piece, f in each.items() if piece)
    exempt = {word for word, _ in _programs(work)}.union(words.replaced, words.appended)
    # Only `changed` shows that an older file was moved into place, but copying resets that time.
    was_copied = then.changed - then.modified > _COPIED_MICROSECONDS
    origin = Origin(started=then.modified / 1e6, ended=then.modified / 1e6)
    for word in set(words.plain) - exempt:
        if (now := stamp_at(path := os.path.join(folder, word))) != GONE:
            is_newer = now.modified > then.modified or (
                now.changed > then.changed and not was_copied
            )
            name = os.path.normpath(path).removeprefix(base)
            origin.read[os.fsencode(name)] = UNSTEADY if is_newer else now
    return origin


def _programs(work: Work) -> list[tuple[str, str]]:
    """Return the scripts and programs that the command names, each with its digest."""
    folder, found = work.find(work.step.folder), []
    for word in words_of_line(work.step.command, {}).plain:
        path = os.path.join(folder, word)
        is_program = is_script(word, b"") or ("/" in word and os.access(path, os.X_OK))
        if is_program and os.path.isfile(path):
            found.append((word, digest_of(path)))
    return found
