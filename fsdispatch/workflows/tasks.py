"""The calls that a workflow's job is made of.

`lay_out` spawns one call per step, with the promises of the steps that it needs as arguments.
The value of a step with `each` is a `_Fan`, which holds a promise per piece and is ready as soon
as the pieces are known. So a piece's next step waits for that piece alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from fsdispatch.calls.errors import StepFailed
from fsdispatch.calls.promise import Promise
from fsdispatch.calls.task import spawn
from fsdispatch.workflows.plan import GIVEN, Item, Plan, Products, Setting, Source, Step
from fsdispatch.workflows.running import copy_out, run_step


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
    """The pieces are known now. The call that this spawns waits for them all."""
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


def _run(setting: Setting, step: Step, piece: str, arguments: Arguments) -> Products:
    items = {name: list(map(_item, pieces.values())) for name, pieces in arguments.items()}
    return run_step(setting, step, piece, items)


def _publish(setting: Setting, name: str, arguments: Arguments) -> None:
    copy_out(setting, name, {piece: _item(each) for piece, each in arguments[name].items()})


def _item(argument: Item | _Pick) -> Item:
    if isinstance(argument, Item):
        return argument
    products: Products = argument.products
    return products[argument.name].whole[0]
