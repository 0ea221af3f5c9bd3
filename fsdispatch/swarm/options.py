"""What a user may ask of a swarm. It is apart from the rest so that `--help` loads quickly."""

from typing import NamedTuple


class SwarmOptions(NamedTuple):
    """The options of `fsdispatch swarm`. Each verb and kind of swarm takes some of them."""

    flags: str | None = None
    key_file: str | None = None
    group: bool = False
    dry_run: bool = False
    site_options: tuple[str, ...] = ()

    number: int | None = None
    hosts: tuple[str, ...] = ()
    hosts_file: str | None = None
    auto: bool = False
    max: int | None = None
    interval: float | None = None
    leave_free: int | None = None

    slots: int | None = None
    memory: float | None = None
    gpus: int | None = None
    tags: tuple[str, ...] = ()
    time: float | None = None
    idle_timeout: float | None = None
    nice: int | None = None
    when_idle: bool = False
    setup: tuple[str, ...] = ()
    python: str | None = None
    remote_flags: str | None = None
    remote_key_file: str | None = None
    queue: str | None = None
    pe: str = ""

    names: tuple[str, ...] = ()
    now: bool = False
    as_json: bool = False
