"""Starting, waiting for and killing tasks' processes: the one interface for every system."""

import sys

if sys.platform == "win32":
    from fsdispatch.system import windows as _system
else:
    from fsdispatch.system import posix as _system

CAN_FORK = _system.CAN_FORK
CAN_PRELOAD = _system.CAN_PRELOAD
Child = _system.Child
adopt_fd = _system.adopt_fd
allow_open_files = _system.allow_open_files
ask_to_end = _system.ask_to_end
become_supervisor = _system.become_supervisor
become_parent_of_orphans = _system.become_parent_of_orphans
descendants = _system.descendants
fork = _system.fork
has_leftovers = _system.has_leftovers
kill_session = _system.kill_session
kill_leftovers = _system.kill_leftovers
make_pipe = _system.make_pipe
read_now = _system.read_now
start_detached = _system.start_detached
leftovers = _system.leftovers
take_usage = _system.take_usage
task_environment = _system.task_environment
wait_for = _system.wait_for
write_now = _system.write_now
