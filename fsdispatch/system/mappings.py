"""Which file lies behind memory that this process has mapped."""

import os
import sys


def is_mapped_from(address: int, path: str) -> bool:
    """Say whether the mapped file is still the one at this path.

    Windows lets no one delete or move a mapped file, and only Linux says when that has happened.
    """
    if sys.platform == "linux":
        with open("/proc/self/maps", "rb") as lines:
            for line in lines:
                span, *_, name = line.rstrip(b"\n").split(maxsplit=5)
                start, end = (int(each, 16) for each in span.split(b"-"))
                if start <= address < end:
                    return name == os.fsencode(path)
    return os.path.exists(path)
