"""What a workflow's task does on its slave: run one step, or copy one output out."""

import os
import shutil

from fsdispatch.calls.errors import StepFailed
from fsdispatch.calls.task import current_task, running_call
from fsdispatch.commands.programs import ProgramStamps, verify_programs
from fsdispatch.commands.shell import named_programs
from fsdispatch.errors import FarmError
from fsdispatch.slot.chunk_run import describe_exit
from fsdispatch.slot.runner import task_variables
from fsdispatch.slot.spawn import CannotStart
from fsdispatch.system.files import sync_folder
from fsdispatch.workflows.command import filled
from fsdispatch.workflows.copies import Copies
from fsdispatch.workflows.plan import Item, Products, Setting, Step
from fsdispatch.workflows.program import run_program
from fsdispatch.workflows.results import ResultsFolder, Shelf
from fsdispatch.workflows.stamping import stamp_of

KEPT = "Kept from an earlier run: "


class _Here:
    """The workflow as this machine has it mounted."""

    def __init__(self, setting: Setting) -> None:
        worker = running_call("A workflow's step").worker
        worker.needs_attention = True  # What the program prints must go to this task.
        self.chunk, self.setup = worker.chunk, worker.chunk.setup
        self.task = worker.call.effect.task
        self.results = ResultsFolder(worker.farm, self.setup.cwd, setting.results)
        self._folders = {path: worker.farm.find(place) for path, place in setting.places.items()}

    def path(self, path: str) -> str:
        for folder in sorted(self._folders, key=len, reverse=True):
            if os.path.join(path, "").startswith(os.path.join(folder, "")):
                return os.path.join(self._folders[folder], os.path.relpath(path, folder))
        return os.path.join(self.setup.cwd, path)

    def enter(self, folder: str) -> None:
        try:
            os.chdir(self.path(folder))
        except OSError as error:
            raise CannotStart(
                f"cannot enter {self.path(folder)}: {error.strerror}. "
                "Keep the workflow on the share, and mount it"
            ) from None


def run_step(setting: Setting, step: Step, piece: str, items: dict[str, list[Item]]) -> Products:
    """What an earlier attempt made from the same program and inputs, else what this one makes."""
    here = _Here(setting)
    here.enter(step.folder)
    try:
        if here.setup.key_file:
            verify_programs(step.programs)
        key = _key(step, items, here.setup.spec.env)
        shelf = Shelf(here.results, f"{step.name}/{piece}".rstrip("/"), step.outputs)
        if not here.setup.spec.again and (kept := shelf.find(key)):
            print(KEPT + kept[0])
            return kept[1]
        with here.results.draft(here.setup.token) as draft:
            _make_outputs(here, step, items, draft)
            return shelf.add(draft, key, current_task().attempt)
    except (FarmError, OSError) as error:
        raise StepFailed(str(error)) from None


def _key(step: Step, items: dict[str, list[Item]], env: dict[str, str]) -> str:
    # A program on the share is taken as it is now, since `retry` follows a repair. One with an
    # absolute path may differ between machines, so it is taken as the submitter has it.
    relative = (path for path in named_programs(step.command) if not os.path.isabs(path))
    absolute = [each for each in step.programs.split("\n") if os.path.isabs(each.partition(" ")[2])]
    inputs = {
        name: [(os.path.basename(item.path), item.stamp) for item in each]
        for name, each in items.items()
    }
    tables = [sorted(table.items()) for table in (inputs, step.outputs, env)]
    return stamp_of((step.command, step.folder, ProgramStamps().of(relative), absolute, tables))


def _make_outputs(here: _Here, step: Step, items: dict[str, list[Item]], draft: str) -> None:
    values = {name: [here.path(item.path) for item in each] for name, each in items.items()}
    for name, file in step.outputs.items():
        values[name] = [os.path.join(draft, file.rstrip("/"))]
        if file.endswith("/"):
            os.mkdir(values[name][0])
    variables = task_variables(here.setup, here.task, here.chunk.earlier)
    variables["PWD"] = os.getcwd()
    exit_code, last_line = run_program(filled(step.command, values), variables)
    if exit_code:
        raise StepFailed(describe_exit(exit_code, last_line))
    for name, file in step.outputs.items():
        kind, is_there = ("folder", os.path.isdir) if file[-1] == "/" else ("file", os.path.isfile)
        if not is_there(values[name][0]):
            lack = f"it did not make the {kind} {{{name}}}"
            raise StepFailed(f"{lack}: {last_line}" if last_line else lack)


def copy_out(setting: Setting, name: str, pieces: dict[str, Item]) -> None:
    """A copy, so that editing it cannot spoil what a later run reuses."""
    here = _Here(setting)
    here.enter("")
    try:
        with here.results.draft(here.setup.token) as draft:
            copy = os.path.join(draft, name)
            for piece, item in pieces.items():
                source = here.path(item.path)
                target = os.path.join(copy, piece, os.path.basename(source)) if piece else copy
                os.makedirs(os.path.dirname(target), exist_ok=True)
                if os.path.isdir(source):
                    shutil.copytree(source, target, copy_function=_copy_durably)
                else:
                    _copy_durably(source, target)
            Copies(here.results, here.setup.token).put_in_place(copy, name)
    except OSError as error:
        raise StepFailed(str(error)) from None


def _copy_durably(source: str, target: str) -> None:
    shutil.copy2(source, target)
    sync_folder(target)  # It syncs a file just as well.
