"""Functions for the Python tests to submit. Workers import this, and so need not import pytest."""

import os
import time
from pathlib import Path

from fsdispatch import Executor


def identity(value=None):
    return value


def arguments(*args, **kwargs):
    return args, kwargs


def throw(error):
    raise error


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)


class Gate:
    """A call that says when it has started, and returns when the test lets it."""

    def __init__(self, path):
        self.path = str(path)

    def __call__(self, value=None):
        Path(f"{self.path}.started").touch()
        wait_for(self.path)
        return value

    def await_start(self):
        wait_for(f"{self.path}.started")

    def open(self):
        Path(self.path).touch()


class LoadedBy:
    """Unpickling it makes this call."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


class Counter:
    count = 0

    def next(self):
        self.count += 1
        return self.count


def terminating(*args, **options):
    """For a fixture: a test that fails must not leave its pool waiting for a gated call."""
    pool = Executor(*args, **options)
    yield pool
    pool.terminate()
