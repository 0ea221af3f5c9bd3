"""Runs the tests marked `share` again, on real NFS and SMB clients with default mount options."""

import subprocess
import sys

import pytest
from harness import PROJECT

LAB_SECONDS = 1500


@pytest.mark.lab
@pytest.mark.timeout(LAB_SECONDS + 300)  # The first boot also fetches the lab's packages.
@pytest.mark.parametrize("protocol", ["nfs3", "nfs4", "smb"])
def test_the_share_tests_pass_on(protocol):
    lab = [PROJECT / "tests/lab/netfs-lab", "--fs", protocol, "--clients", "4"]
    chosen = f"share and (not ci_share or ci_share(only='{protocol}'))"
    tests = [sys.executable, "-m", "pytest", "-m", chosen, "-p", "no:cacheprovider", "-rs"]
    ended = subprocess.run(
        [*lab, "--timeout", str(LAB_SECONDS), "--", *tests, "--timeout", "400", "--durations", "0"],
        cwd=PROJECT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    print(ended.stdout)
    assert ended.returncode == 0
    assert "SKIPPED" not in ended.stdout
