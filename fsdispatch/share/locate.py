"""Finding, creating and vetting a farm."""

import errno
import os
import secrets
import stat
import sys
import time
from contextlib import suppress

import msgspec

from fsdispatch.errors import FarmError
from fsdispatch.share.codec import Checksum
from fsdispatch.share.disk import FULL, Disk
from fsdispatch.share.farm import FOLDERS, FORMAT, MANIFEST, FarmFolder, Manifest
from fsdispatch.share.mount import Mount
from fsdispatch.system import files
from fsdispatch.system.limits import limit_behind

FARM_VARIABLE = "FSDISPATCH_FLAGS"
KEY_VARIABLE = "FSDISPATCH_KEY_FILE"
DEFAULT_ROOTS = ("flags", "/mnt/shared/flags")
MIN_KEY_BYTES = 16


def is_farm(root: str) -> bool:
    """Say whether a folder is a farm. It only lists, because NFS remembers missing names."""
    parent, name = os.path.split(os.path.abspath(root))
    try:
        with suppress(PermissionError):
            # Windows, macOS and SMB ignore letter case.
            beside = {entry.name.lower() for entry in files.list_afresh(parent)} if name else {""}
            if name.lower() not in beside:
                return False
        return any(entry.name == MANIFEST for entry in files.list_afresh(root))
    except PermissionError:
        raise FarmError(
            f"You may not open {root}. Ask its owner to create the farm with --group, "
            "or name a farm of your own with --flags."
        ) from None
    except OSError:
        return False


def locate(named: str | None) -> str | None:
    """Return the farm that was named, whether or not it exists, or else a default one that does."""
    named = named or os.environ.get(FARM_VARIABLE)
    return named or next(filter(is_farm, DEFAULT_ROOTS), None)


def is_named(named: str | None) -> bool:
    return bool(named or os.environ.get(FARM_VARIABLE))


def open_farm(named: str | None, key_file: str | None = None) -> FarmFolder:
    root = locate(named)
    if root is None or not is_farm(root):
        check_could_become_farm(root or "")
        raise FarmError(
            f"There is no farm at {root or ' or '.join(DEFAULT_ROOTS)}. If it is on a share, check "
            f"that the share is mounted; name another with --flags or ${FARM_VARIABLE}."
        )
    root = os.path.realpath(root)
    disk = Disk.holding(root)
    manifest = _read_manifest(disk, root)
    disk.syncs = not manifest.temporary
    key_file = key_file or os.environ.get(KEY_VARIABLE)
    key = _read_key(key_file)
    if manifest.key_check != _key_check(manifest.id, key):
        if key is None:
            raise FarmError(f"The farm at {root} has a key. Name its file with --key-file.")
        raise FarmError(
            f"The farm at {root} was not created with the key in {key_file}. "
            "Give the right key, or use this one for a new farm."
        )
    farm = FarmFolder(root, manifest, disk, key)
    farm.mount = Mount(root)
    farm.key_file = key_file and os.path.abspath(key_file)
    return farm


def open_or_create(
    named: str | None, key_file: str | None = None, *, group: bool = False, temporary: bool = False
) -> FarmFolder:
    root = locate(named) or DEFAULT_ROOTS[0]
    try:
        if not is_farm(root) or _undo_failed_creation(root):
            key = _read_key(key_file or os.environ.get(KEY_VARIABLE))
            _create(root, key, group=group, temporary=temporary)
        farm = open_farm(root, key_file)
    except OSError as error:
        raise explained(error, root) from None
    if group and not farm.manifest.group:
        raise FarmError(f"The farm at {root} is private. --group applies to a new farm only.")
    return farm


def explained(error: OSError, root: str) -> FarmError:
    if error.errno in FULL:
        remedy = "Free some space, for example with `fsdispatch clean`."
    elif error.errno == errno.EROFS:
        remedy = "Mount the share for writing, or name a writable farm with --flags."
    elif error.errno in (errno.EACCES, errno.EPERM):
        remedy = "Check the permissions, or name a farm that you may write to with --flags."
    elif limit := limit_behind(error):
        return FarmError(f"Cannot use {error.filename or root}: {limit}.")
    else:
        remedy = "Check that the share is mounted and the path is right."
    return FarmError(f"Cannot use {error.filename or root}: {error.strerror}. {remedy}")


def check_trust(farm: FarmFolder, *, pointed_at: bool) -> None:
    """Refuse a farm that others could write to, since they could run code on its slaves."""
    if farm.manifest.key_check or sys.platform == "win32":
        return
    for path in (farm.root, *map(farm.path, FOLDERS)):
        with suppress(FileNotFoundError):
            if os.stat(path).st_mode & stat.S_IWOTH:
                raise FarmError(
                    f"Anyone can write to {path}, and so could run code on this machine. "
                    f"Run `chmod -R o-w {farm.root}`, or use a farm made with --key-file."
                )
    if not pointed_at and os.stat(farm.root).st_uid != os.geteuid():
        raise FarmError(
            f"The farm at {farm.root} belongs to someone else. "
            f"If you trust them to run code as you, say so with --flags {farm.root}."
        )


def _create(root: str, key: bytes | None, *, group: bool, temporary: bool) -> None:
    farm_id = secrets.token_hex(8)
    manifest = Manifest(FORMAT, farm_id, group, _key_check(farm_id, key), temporary)
    farm = FarmFolder(os.path.abspath(root), manifest, Disk(local=False), key)
    farm.disk.syncs = not temporary
    parent = os.path.dirname(farm.root)
    if not os.path.isdir(parent):
        raise FarmError(
            f"Cannot create a farm at {root}: {parent} does not exist. "
            "If it is on a share, mount that; otherwise create it first."
        )
    with suppress(FileExistsError):
        farm.disk.make_folder(farm.root, farm.folder_mode)
    names = farm.disk.list(farm.root)
    if MANIFEST in names:
        return
    _refuse_other_files(root, names)
    if "ledger" in names and farm.list("ledger") and not is_farm(root):
        raise FarmError(f"The farm at {root} has lost its {MANIFEST}. Restore it from a backup.")
    files.set_mode(farm.root, farm.folder_mode)
    for name in FOLDERS:
        farm.ensure_folder(name)
    with suppress(FileExistsError):
        content = msgspec.json.encode(manifest) + b"\n"
        farm.disk.put(farm.path(MANIFEST), content, "new", farm.file_mode, sync=True)


def _undo_failed_creation(root: str) -> bool:
    """Remove a manifest that a full share or a kill has left empty, and say whether it did."""
    disk, path = Disk(local=False), os.path.join(root, MANIFEST)
    if _await_content(disk, path) or disk.list(os.path.join(root, "feeds")):
        return False
    disk.remove(path)
    return True


def _await_content(disk: Disk, path: str) -> bytes:
    for _ in range(20):  # Its creator may not have written it yet.
        if content := disk.read(path):
            break
        time.sleep(0.05)
    return content


def check_could_become_farm(root: str) -> None:
    with suppress(OSError):
        _refuse_other_files(root, os.listdir(root))


def _refuse_other_files(root: str, names: list[str]) -> None:
    strangers = sorted(name for name in names if name not in FOLDERS and name[0] != ".")
    if strangers and not is_farm(root):
        raise FarmError(
            f"{root} is not a farm: it has no {MANIFEST}, and holds other files, such as "
            f"{strangers[0]}. Name a farm, or a new or empty folder, with --flags."
        )


def _read_manifest(disk: Disk, root: str) -> Manifest:
    path = os.path.join(root, MANIFEST)
    try:
        found = msgspec.json.decode(_await_content(disk, path), type=dict)
        if isinstance(found.get("format"), int) and found["format"] > FORMAT:
            raise FarmError(
                f"The farm at {root} has format {found['format']}, which is newer than the "
                f"{FORMAT} that this fsdispatch knows. Upgrade fsdispatch on this machine."
            )
        return msgspec.convert(found, Manifest)
    except (ValueError, msgspec.DecodeError):
        raise FarmError(
            f"{path} is damaged. Restore it from a backup, or write "
            f'{{"format": {FORMAT}, "id": "restored"}} into it if the farm has no key.'
        ) from None


def _read_key(key_file: str | None) -> bytes | None:
    if not key_file:
        return None
    remedy = f"Make one with `(umask 077; head -c 32 /dev/urandom | base64 > {key_file})`."
    try:
        with open(key_file, "rb") as file:
            key = file.read(4096).strip()
            mode = os.fstat(file.fileno()).st_mode
    except OSError as error:
        raise FarmError(f"Cannot read the key {key_file}: {error.strerror}. {remedy}") from None
    if len(key) < MIN_KEY_BYTES:
        raise FarmError(f"The key in {key_file} is shorter than {MIN_KEY_BYTES} bytes. {remedy}")
    if sys.platform != "win32" and mode & stat.S_IRWXO:
        raise FarmError(f"Anyone can read the key {key_file}. Run `chmod 600 {key_file}`.")
    return key


def _key_check(farm_id: str, key: bytes | None) -> str:
    return Checksum(farm_id, key).check(MANIFEST, 0, b"").decode() if key else ""
