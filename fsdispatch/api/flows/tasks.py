"""The calls that a workflow's job is made of.

`lay_out` spawns one call per step, with the promises of the steps that it needs as arguments.
The value of a step with `each` is a `_Fan`, which holds a promise per piece and is ready as soon
as the pieces are known. So a piece's next step waits for that piece alone.
"""

import os
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple

from fsdispatch.actions.programs import ProgramStamps, verify_programs
from fsdispatch.actions.shell import named_programs
from fsdispatch.api.errors import StepFailed
from fsdispatch.api.flows.command import filled
from fsdispatch.api.flows.plan import GIVEN, Item, Plan, Products, Source, Step
from fsdispatch.api.flows.program import run_program
from fsdispatch.api.flows.results import ResultsFolder, Shelf
from fsdispatch.api.flows.stamping import stamp_of
from fsdispatch.api.promise import Promise
from fsdispatch.api.task import current_task, running_call, spawn
from fsdispatch.core.spec import Place
from fsdispatch.errors import FarmError
from fsdispatch.slot.runner import CannotStart, task_variables
from fsdispatch.slot.turn import describe_exit
from fsdispatch.system.files import sync_folder

KEPT = "Kept from an earlier run: "


class Setting(NamedTuple):
    results: str  # The folder's name.
    places: dict[str, Place]  # Of the folders that the plan names by absolute paths.


class Labelled:
    """A function under the name that `status` and `show` are to give its task."""

    def __init__(self, label: str, function: Callable[..., Any], *first: object) -> None:
        self.__name__ = label
        self._function = function
        self._first = first

    def __call__(self, *rest: object) -> Any:
        return self._function(*self._first, *rest)


class _Fan(NamedTuple):
    pieces: dict[str, Promise[Products]]


class _Pick(NamedTuple):
    """One output of one piece's task."""

    products: Any  # A promise when it is sent, and `Products` when it arrives.
    name: str


Needs = dict[str, Any]  # By step: its `Products` or `_Fan`, or a promise of that.
Arguments = dict[str, dict[str, Item | _Pick]]  # By input, then by piece.


def lay_out(setting: Setting, plan: Plan) -> None:
    promises: Needs = {}
    fanned = {step.name for step in plan.steps if step.each}

    def needs_of(inputs: dict[str, Source]) -> Needs:
        given = {s.name: plan.given[s.name] for s in inputs.values() if s.step == GIVEN}
        return {GIVEN: given} | {s.step: promises[s.step] for s in inputs.values() if s.step}

    def once(action: Labelled, inputs: dict[str, Source]) -> Promise[Any]:
        if fanned.isdisjoint(source.step for source in inputs.values()):
            return spawn(Labelled(action.__name__, _call, action, inputs), needs_of(inputs))
        return spawn(Labelled(f"{action.__name__} (join)", _join, action, inputs), needs_of(inputs))

    for step in plan.steps:
        if step.each:
            fan_out = Labelled(f"{step.name} (fan out)", _fan_out, setting, step)
            promises[step.name] = spawn(fan_out, needs_of(step.inputs))
        else:
            promises[step.name] = once(Labelled(step.name, _run, setting, step, ""), step.inputs)
    for name, source in plan.outputs.items():
        once(Labelled(f"output {name}", _publish, setting, name), {name: source})


def _call(action: Labelled, inputs: dict[str, Source], needs: Needs) -> object:
    return action(_arguments(inputs, needs))


def _join(action: Labelled, inputs: dict[str, Source], needs: Needs) -> Promise[Any]:
    return spawn(action, _arguments(inputs, needs))


def _fan_out(setting: Setting, step: Step, needs: Needs) -> _Fan:
    arguments = _arguments(step.inputs, needs, step.each)
    first, *others = step.each
    for other in others:
        if unpaired := arguments[first].keys() ^ arguments[other].keys():
            raise StepFailed(
                f"only one of {first} and {other} has a piece called {min(unpaired)}. "
                "Pieces are paired by name"
            )
    if not arguments[first]:
        raise StepFailed(f"its input {first} is an empty folder, so there are no pieces")
    return _Fan(
        {
            piece: spawn(
                Labelled(f"{step.name} {piece}", _run, setting, step, piece),
                arguments | {name: {piece: arguments[name][piece]} for name in step.each},
            )
            for piece in arguments[first]
        }
    )


def _arguments(inputs: dict[str, Source], needs: Needs, each: tuple[str, ...] = ()) -> Arguments:
    arguments: Arguments = {}
    for name, source in inputs.items():
        made = needs[source.step]
        if isinstance(made, _Fan):
            arguments[name] = {piece: _Pick(p, source.name) for piece, p in made.pieces.items()}
        elif name in each or len(made[source.name].whole) > 1:
            arguments[name] = made[source.name].pieces
        else:
            arguments[name] = {"": made[source.name].whole[0]}
    return arguments


def _item(argument: Item | _Pick) -> Item:
    if isinstance(argument, Item):
        return argument
    products: Products = argument.products
    return products[argument.name].whole[0]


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


def _run(setting: Setting, step: Step, piece: str, arguments: Arguments) -> Products:
    here = _Here(setting)
    here.enter(step.folder)
    items = {name: list(map(_item, pieces.values())) for name, pieces in arguments.items()}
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


def _publish(setting: Setting, name: str, arguments: Arguments) -> None:
    """A copy, so that editing it cannot spoil what a later run reuses."""
    here = _Here(setting)
    here.enter("")
    try:
        with here.results.draft(here.setup.token) as draft:
            copy = os.path.join(draft, name)
            for piece, argument in arguments[name].items():
                source = here.path(_item(argument).path)
                target = os.path.join(copy, piece, os.path.basename(source)) if piece else copy
                os.makedirs(os.path.dirname(target), exist_ok=True)
                if os.path.isdir(source):
                    shutil.copytree(source, target, copy_function=_copy_durably)
                else:
                    _copy_durably(source, target)
            here.results.put_in_place(copy, name)
    except OSError as error:
        raise StepFailed(str(error)) from None


def _copy_durably(source: str, target: str) -> None:
    shutil.copy2(source, target)
    sync_folder(target)  # It syncs a file just as well.
