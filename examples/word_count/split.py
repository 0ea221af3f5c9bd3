"""split.py FILE LINES FOLDER: write FILE into FOLDER as pieces of LINES lines."""

import sys
from itertools import count, islice
from pathlib import Path

source, size, folder = sys.argv[1:]
with open(source, "rb") as file:
    for number in count(1):
        lines = list(islice(file, int(size)))
        if not lines:
            break
        Path(folder, f"part{number}.txt").write_bytes(b"".join(lines))
