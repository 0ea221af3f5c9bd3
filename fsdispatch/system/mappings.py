"""Which file lies behind memory that this process has mapped."""

import os
import sys


def is_mapped_from(address: int, path: str) -> bool:
    """False if the file was deleted or moved, though another may now have its resolved path.

    Windows lets no one do that to a mapped file, and only Linux says when it has happened.
    """
    if sys.platform == "linux":
        with open("/proc/self/maps", "rb") as lines:
            for line in lines:
                span, *_, name = line.rstrip(b"\n").split(maxsplit=5)
                start, end = (int(each, 16) for each in span.split(b"-"))
                if start <= address < end:
                    return name == os.fsencode(path)
    return os.path.exists(path)
