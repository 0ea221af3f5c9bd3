"""The migration from format 1, which release 0.1.0 wrote.

Only the number in the manifest is rewritten, by one write, so a kill cannot leave a farm half
migrated. All else is translated as it is read, so commands that only read need write nothing.
The ledger's one difference belongs to its replay, and is `FORMAT_1_LOSSES` in `core`.
"""

import pickle
from typing import Any

from msgspec import structs

from fsdispatch.core.messages import Profile
from fsdispatch.core.records import Record, SlaveJoined
from fsdispatch.core.spec import Resources
from fsdispatch.share import codec
from fsdispatch.share.farm import FORMAT, MANIFEST, FarmFolder
from fsdispatch.system.process_id import ProcessId

_STOP_TEXT = "This farm now has a newer format, so upgrade fsdispatch on this machine"

# The classes and functions that its pickles name, by module, with their stored names of today.
_PICKLED = {
    "api.errors": {
        "BrokenPromise": "BrokenPromise",
        "TaskError": "TaskError",
        "TransactionError": "TransactionError",
        "_rebuild": "rebuild_exception",
    },
    "api.executor": {"Executor": "Executor"},
    "api.promise": {"OpenPromise": "OpenPromise", "Promise": "Promise", "Sender": "Sender"},
    "api.snapshot": {"Module": "BundledModule", "Snapshot": "CodeBundle"},
    "api.space": {"Space": "Space"},
    "api.task": {
        "TaskInfo": "TaskInfo",
        "current_task": "current_task",
        "emit": "emit",
        "load": "load",
        "progress": "progress",
        "promise": "promise",
        "space": "space",
        "spawn": "spawn",
    },
    "api.travel": {
        "itself": "itself",
        "load_stored": "load_stored",
        "promise_named": "promise_named",
        "value_of": "value_of",
    },
    "core.messages": {"Load": "Load"},
    "core.spec": {"Place": "PortablePath"},
    "errors": {"FarmError": "FarmError"},
}


def upgrade(farm: FarmFolder) -> None:
    """Raise the format's number, so that release 0.1.0 refuses to open the farm from now on."""
    if farm.manifest.format < FORMAT:
        upgraded, path = structs.replace(farm.manifest, format=FORMAT), farm.path(MANIFEST)
        # It is rewritten in place, because SMB serves a replaced file stale.
        content = codec.encode_text(upgraded).ljust(farm.disk.size(path) - 1) + b"\n"
        farm.disk.put(path, content, "keep", farm.file_mode, sync=True)
        farm.manifest = upgraded


def stop_record() -> SlaveJoined:
    """Return the record at which release 0.1.0 stops, and which today's readers pass over.

    A standby master of 0.1.0 never reads the manifest again, but it replays the ledger before it
    writes anything. It takes the end of a slave's key for a number, so it fails with this text.
    """
    profile = Profile(process=ProcessId("", "", 0, ""), nonce="", capacity=Resources())
    return SlaveJoined(slave=_STOP_TEXT, profile=profile)


def is_stop_record(record: Record) -> bool:
    return isinstance(record, SlaveJoined) and record.slave == _STOP_TEXT


def is_old_slave(profile: Profile) -> bool:
    """A slave that started before the upgrade would misread today's tickets and calls.

    It never reads the manifest again, so the master must send it away.
    """
    return profile.format < FORMAT


def old_slave_warning(slave_id: str, profile: Profile) -> str:
    return (
        f"slave {slave_id} runs an older fsdispatch, so it was told to quit. "
        f"Upgrade fsdispatch on {profile.process.host}, and start the slave again"
    )


def is_unchecked_summary(fields: dict[str, Any]) -> bool:
    """A `.result.json` of format 1 has no checksum, and is believed without one."""
    return fields.get("format") == 1


def stored_name(module: str, name: str) -> str | None:
    """Return today's stored name for what a pickle of format 1 names, or None for anything else."""
    if module.startswith("fsdispatch.api.flows."):
        raise pickle.UnpicklingError(
            "This task belongs to a workflow that fsdispatch 0.1.0 began. "
            "Type the workflow's command again."
        )
    package, _, rest = module.partition(".")
    outer, dot, method = name.partition(".")
    renamed = _PICKLED.get(rest, {}).get(outer) if package == "fsdispatch" else None
    return renamed and renamed + dot + method
