"""An Executor's options for its job, checked before anything is started."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

import msgspec

from fsdispatch.core.spec import JobOptions, Resources


class ExecutorOptions(TypedDict, total=False):
    """The same as the options of `fsdispatch submit`."""

    retries: int
    timeout: float
    priority: int
    cpus: int
    memory_mb: int
    gpus: int
    needs: Sequence[str]
    speculate: int
    at_most_once: bool
    env: Mapping[str, str]


def job_options(options: ExecutorOptions) -> tuple[JobOptions, dict[str, str]]:
    if unknown := options.keys() - ExecutorOptions.__optional_keys__:
        hint = " Use slots." if "max_workers" in unknown else ""
        raise TypeError(f"Executor has no option {min(unknown)!r}.{hint}")
    demand = Resources(options.get("cpus", 1), options.get("memory_mb", 0), options.get("gpus", 0))
    needs = options.get("needs", ())
    try:
        terms = JobOptions(
            demand=demand,
            needs=tuple(map(str.lower, [needs] if isinstance(needs, str) else needs)),
            priority=options.get("priority", 0),
            retries=options.get("retries", 0),
            timeout_seconds=options.get("timeout"),
            speculate=options.get("speculate", 0),
            at_most_once=options.get("at_most_once", False),
        )
        msgspec.json.decode(msgspec.json.encode(terms), type=JobOptions)
        env = msgspec.convert(dict(options.get("env", {})), dict[str, str])
    except (msgspec.ValidationError, TypeError) as error:
        raise TypeError(f"An option of Executor has the wrong type: {error}") from None
    if min(demand.cpus - 1, demand.memory_mb, demand.gpus, terms.retries, terms.speculate) < 0:
        raise ValueError("cpus must be at least 1, and no other count may be negative.")
    if terms.timeout_seconds is not None and not terms.timeout_seconds > 0:
        raise ValueError("timeout must be greater than 0.")
    if terms.at_most_once and (terms.retries or terms.speculate):
        raise ValueError("at_most_once rules out retries and speculate.")
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env cannot set {name!r}: it needs a name without =, and no NUL.")
    return terms, env
