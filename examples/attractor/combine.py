"""Add up the hit counts that the scripts saved, and draw them as a PNG."""

import argparse
import math
import struct
import sys
import zlib
from itertools import pairwise
from operator import add
from pathlib import Path

from _orbit import SIZE, counts_path, load_counts

# From empty to densest: night, indigo, magenta, orange, cream.
COLOURS = [(6, 5, 18), (48, 22, 110), (172, 48, 122), (250, 142, 70), (255, 250, 215)]


def total_counts(folder: Path) -> list[int]:
    scripts = sorted(folder.glob("orbit*.py"))
    if not scripts:
        sys.exit(f"{folder} holds no orbit scripts. Write them with: python generate.py {folder}")
    missing = [script.name for script in scripts if not counts_path(script).exists()]
    if missing:
        sys.exit(
            f"{len(missing)} of {len(scripts)} scripts have saved no counts, starting with "
            f"{missing[0]}. Run them with: fsdispatch run {folder}"
        )
    total = [0] * (SIZE * SIZE)
    for script in scripts:
        try:
            total = list(map(add, total, load_counts(script)))
        except zlib.error:
            sys.exit(f"{counts_path(script)} is damaged. Write it again with: python {script}")
    return total


def shades(counts: list[int]) -> bytes:
    """0 to 255 on a log scale, on which the few densest pixels do not dim the rest."""
    hit = sorted(filter(None, counts))
    faint, bright = hit[len(hit) // 4], hit[len(hit) * 995 // 1000]
    scale = 255 / math.log1p(bright / faint)
    return bytes(min(255, round(scale * math.log1p(count / faint))) for count in counts)


def palette() -> bytes:
    steps = 256 // (len(COLOURS) - 1)
    return bytes(
        dark + (light - dark) * step // steps
        for darker, lighter in pairwise(COLOURS)
        for step in range(steps)
        for dark, light in zip(darker, lighter, strict=True)
    )


def png(pixels: bytes) -> bytes:
    """A square image with one palette index for each pixel, and no row filters."""
    rows = b"".join(b"\0" + pixels[start : start + SIZE] for start in range(0, len(pixels), SIZE))
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", SIZE, SIZE, 8, 3, 0, 0, 0),
        b"PLTE" + palette(),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    try:
        counts = total_counts(arguments.folder)
        arguments.picture.write_bytes(png(shades(counts)))
    except OSError as error:
        sys.exit(f"Cannot make the picture: {error}. Check that path.")
    print(f"Drew {sum(counts):,} points in {arguments.picture}")


if __name__ == "__main__":
    main()
