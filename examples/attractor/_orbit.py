"""Follows one orbit of the map and saves how often it hits each pixel."""

import os
import random
import sys
import zlib
from array import array
from pathlib import Path

SIZE = 600
EXTENT = 1.4  # the orbit stays within this distance of both axes
STEPS = 100_000
SETTLING_STEPS = 100  # spent spiralling out from the origin, and not drawn


def hit_counts(seed: int) -> "array[int]":
    start = random.Random(seed)
    x, y = start.uniform(-0.1, 0.1), start.uniform(-0.1, 0.1)
    counts = array("I", [0]) * (SIZE * SIZE)
    scale = SIZE / (2 * EXTENT)
    for step in range(-SETTLING_STEPS, STEPS):
        xy = x * y
        x, y = x + y - xy * x * (0.5 + 0.65 * xy), y - x + xy * y * (0.5 - 0.65 * xy)
        if step >= 0:
            counts[int((EXTENT - y) * scale) * SIZE + int((EXTENT + x) * scale)] += 1
    return counts


def counts_path(script: Path) -> Path:
    return script.with_suffix(".counts")


def save_counts(script: str, seed: int) -> None:
    """Write little-endian 32-bit counts, compressed, beside the script."""
    counts = hit_counts(seed)
    if sys.byteorder == "big":
        counts.byteswap()
    path = counts_path(Path(script))
    # Two attempts at a task can overlap, so each writes its own file and renames it into place.
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    draft.write_bytes(zlib.compress(counts))
    draft.replace(path)
    print(f"seed {seed}: {STEPS} points in {path.name}")


def load_counts(script: Path) -> "array[int]":
    counts = array("I", zlib.decompress(counts_path(script).read_bytes()))
    if sys.byteorder == "big":
        counts.byteswap()
    return counts
