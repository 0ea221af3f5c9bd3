"""The `fsdispatch` command, which gathers the commands of the modules beside this one."""

from importlib import import_module

import click

_NAMES = [
    *("run", "master", "slave", "submit"),
    *("status", "jobs", "top", "results", "show", "log", "report", "tuples"),
    *("retry", "cancel", "pause", "resume", "quit", "clean"),
    *("swarm", "doctor", "progress", "emit"),
]
_MODULES = {"jobs": "job_list"}  # Every other command is in the module of its name.


class _Commands(click.Group):
    """This group imports only the module of the command that was typed, to start quickly."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _NAMES

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        for each in [name] if name in _NAMES else _NAMES:  # click suggests one for a wrong name.
            module = import_module(f"fsdispatch.cli.{_MODULES.get(each, each)}")
            self.add_command(getattr(module, each))
        return self.commands.get(name)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fsdispatch")
def cli() -> None:
    """A task farm that needs only a shared folder.

    \b
    On one machine:   fsdispatch run tasks/
    On many:          fsdispatch master tasks/ --flags /mnt/shared/flags
                      fsdispatch slave --flags /mnt/shared/flags
    """
