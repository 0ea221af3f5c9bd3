import io
import shutil
import subprocess
import zipfile

import click
import pytest
from harness import PROJECT, Site


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.close()
    site.check_ledger()


@pytest.fixture
def old_release(tmp_path):
    """The variables with which Python imports release 0.1.0, taken from this project's history."""
    if not hasattr(click.ParamType, "__class_getitem__"):
        pytest.skip("release 0.1.0 needs click 8.4")
    command = ["git", "-C", PROJECT, "archive", "--format=zip", "f632f17", "fsdispatch"]
    archive = shutil.which("git") and subprocess.run(command, capture_output=True).stdout
    if not archive:
        pytest.skip("this checkout does not have release 0.1.0")
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path / "release")
    return {"PYTHONPATH": str(tmp_path / "release")}
