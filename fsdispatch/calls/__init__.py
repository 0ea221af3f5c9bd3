"""This package pickles Python calls, and holds what a running call can do.

`executor` has `encoding` turn a call into a task's input. On a slave, `slot/call_worker.py` loads
and runs it, and it may use `task`, `racing` and `space`. Its result then settles a `promise`.
"""

import sys

# A function is pickled as bytecode, which only the same minor version of Python can run.
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
