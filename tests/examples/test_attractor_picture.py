import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "attractor"
SIZE = 600


def assert_quarter_turn_symmetry(path):
    """Check a PNG that combine.py drew."""
    content = Path(path).read_bytes()
    assert struct.unpack(">II", content[16:24]) == (SIZE, SIZE)
    rows = zlib.decompress(content.partition(b"IDAT")[2])
    pixels = np.frombuffer(rows, np.uint8).reshape(SIZE, SIZE + 1)[:, 1:]
    # Averaging over blocks removes the noise of a finite number of points.
    blocks = pixels.reshape(SIZE // 10, 10, SIZE // 10, 10).mean(axis=(1, 3))
    assert blocks.std() > 10, "the picture is blank"
    difference = np.abs(blocks - np.rot90(blocks)).sum() / blocks.sum()
    assert difference < 0.1, f"a quarter turn changes the picture by {difference:.0%}"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


@pytest.fixture
def folder(tmp_path):
    python(EXAMPLE / "generate.py", tmp_path).check_returncode()
    scripts = sorted(tmp_path.glob("[!_]*.py"))
    assert len(scripts) == 100
    for script in scripts[4:]:
        script.unlink()
    return tmp_path


def draw(folder):
    python(EXAMPLE / "combine.py", folder, folder / "out.png").check_returncode()
    return folder / "out.png"


def test_the_picture_has_quarter_turn_symmetry(folder):
    for script in folder.glob("orbit*.py"):
        python(script).check_returncode()
    assert_quarter_turn_symmetry(draw(folder))


def test_the_check_fails_on_a_picture_with_only_half_turn_symmetry(folder):
    counts = np.zeros((SIZE, SIZE), "<u4")
    counts[200:400, 100:500] = 1
    for script in folder.glob("orbit*.py"):
        script.with_suffix(".counts").write_bytes(zlib.compress(counts.tobytes()))
    with pytest.raises(AssertionError, match="quarter turn"):
        assert_quarter_turn_symmetry(draw(folder))


def test_missing_counts_are_named(folder):
    done = python(EXAMPLE / "combine.py", folder, folder / "out.png")
    assert done.returncode == 1
    assert "4 of 4 scripts have saved no counts" in done.stderr


@pytest.mark.slow
def test_editing_the_helper_and_typing_the_command_again_redraws_the_picture(site, folder):
    orbits = site.path / "orbits"
    orbits.mkdir()
    for name in ("_orbit.py", "orbit001.py", "orbit002.py"):
        (orbits / name).write_bytes((folder / name).read_bytes())
    site.run("run", "orbits")
    before = draw(orbits).read_bytes()
    assert "0 to run." in site.run("run", "orbits").err
    helper = orbits / "_orbit.py"
    helper.write_text(helper.read_text().replace("0.65", "0.7"))
    assert "2 to run: _orbit.py changed (2)." in site.run("run", "orbits").err
    assert draw(orbits).read_bytes() != before
