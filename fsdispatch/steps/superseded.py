"""Finds the attempts that a workflow's latest job has replaced, so that `clean` can remove them."""

import os
from collections.abc import Collection, Iterator

from fsdispatch.steps.cache import ATTEMPT
from fsdispatch.steps.results_folder import ResultsFolder


def superseded_paths(results: ResultsFolder, job: str, in_use: Collection[str]) -> Iterator[str]:
    """Yield all that belongs to the other attempts at the same pieces, in the order of removal."""
    folders = {attempt.rpartition("/")[0] for attempt in in_use}
    others = {
        f"{f}/{name}" for f in folders for name in results.listing(f) if ATTEMPT.fullmatch(name)
    }
    others.difference_update(in_use)
    # An output that stays may hold the path of an input, so the attempt that made that stays too.
    staying = list(in_use) if others else []
    while staying:
        manifest = results.manifest(staying.pop())
        if manifest is None or manifest.format == 1:  # Its inputs are not known.
            found = {each for each in others if (old := results.manifest(each)) and old.format == 1}
        else:
            parts = [path.split("/") for path in manifest.inputs]
            found = others & {"/".join(each[:-up]) for each in parts for up in (1, 2)}
        others -= found
        staying += found
    for attempt in sorted(others):
        if not results.belongs_to(job):  # A new job has begun, which may keep an older attempt.
            return
        top = os.path.realpath(results.path(attempt))
        for folder, _, names in os.walk(top, topdown=False):
            yield from (os.path.join(folder, name) for name in names)
            yield folder
