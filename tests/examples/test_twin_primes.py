import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "twin_primes"


def counts(ranges):
    argv = [sys.executable, EXAMPLE / "count_twins.py"]
    return list(map(int, subprocess.check_output(argv, input=ranges, text=True).split()))


@pytest.mark.parametrize(("limit", "pairs"), [(100, 8), (10**7, 58_980), (10**8, 440_312)])
def test_known_totals(limit, pairs):
    argv = [sys.executable, EXAMPLE / "ranges.py", str(limit)]
    assert sum(counts(subprocess.check_output(argv, text=True))) == pairs


def test_a_pair_belongs_to_the_range_of_its_smaller_member():
    assert counts("0 3\n3 4\n4 5\n5 6\n7 8\n9 9\n0 10000000\n") == [0, 1, 0, 1, 0, 0, 58_980]
