"""From a workflow file to a `Plan`. All that can be refused is refused here."""

import glob
import os
from collections import Counter
from contextlib import chdir
from graphlib import CycleError, TopologicalSorter
from typing import Literal, NamedTuple

from fsdispatch.commands.programs import ProgramStamps
from fsdispatch.commands.shell import named_programs
from fsdispatch.errors import FarmError
from fsdispatch.workflows.command import names_used
from fsdispatch.workflows.document import Document, Entry, choices, read_document
from fsdispatch.workflows.plan import GIVEN, Plan, Products, Source, Step
from fsdispatch.workflows.results import STEPS, SUFFIX
from fsdispatch.workflows.stamping import given_product, matches_product

MAX_STEPS = 10_000
MAX_DEPTH = 20


class _Wire(NamedTuple):
    source: Source
    kind: Literal["file", "folder", "several"]
    suffix: str = ""  # Of a file that a step makes.
    is_piece: bool = False  # The file that uses it is included once for each piece.


Wires = dict[str, _Wire]


class _Draft(NamedTuple):
    path: str
    given: Products
    steps: list[Step]


def read_plan(path: str) -> Plan:
    draft = _Draft(path, {}, [])
    outputs = {}
    for name, wire in _File(draft, os.path.basename(path), "", ()).unfold({}).items():
        if name.casefold() == STEPS:
            raise FarmError(f"{path}: an output cannot be called {STEPS}. Give it another name.")
        outputs[name + (wire.suffix if wire.kind == "file" else "")] = wire.source
    return Plan(path, draft.given, draft.steps, outputs)


class _File:
    """One use of one workflow file."""

    def __init__(self, draft: _Draft, path: str, prefix: str, outer: tuple[str, ...]) -> None:
        self._draft = draft
        self._base = os.path.dirname(draft.path)
        self._folder = os.path.dirname(path)
        self._shown = os.path.join(self._base, path)
        self._prefix = prefix
        self._chain = (*outer, self._shown)
        if os.path.realpath(self._shown) in map(os.path.realpath, outer):
            raise FarmError(
                f"The includes form a cycle: {' -> '.join(self._chain)}. Remove one of them."
            )
        if len(outer) > MAX_DEPTH:
            raise FarmError(f"{draft.path}: includes go over {MAX_DEPTH} deep. Merge some files.")
        self.document: Document = read_document(self._shown)
        self._inputs: Wires = {}
        self._made: dict[str, Wires] = {}
        self._used: set[Source] = set()

    def unfold(self, bound: Wires) -> Wires:
        """Add its steps to the draft, and return its outputs."""
        document = self.document
        for name, pattern in document.inputs.items():
            self._inputs[name] = bound.get(name) or self._given(name, pattern)
        for name in self._in_order():
            entry, where = document.steps[name], f"{self._shown}, step {name}"
            inputs = {key: self._wire(text, where) for key, text in entry.inputs.items()}
            add = self._include if entry.include else self._add_step
            self._made[name] = add(self._prefix + name, entry, inputs, where)
        where = f"{self._shown}, [outputs]"
        for text in document.outputs.values():
            if self._step_in(text) is None and text.removeprefix("inputs.") in self._inputs:
                raise FarmError(f'{where}: {text} is an input. Name a "step.output" instead.')
        outputs = {name: self._wire(text, where) for name, text in document.outputs.items()}
        return outputs or self._loose_ends()

    def _given(self, name: str, pattern: str) -> _Wire:
        where, base = f"{self._shown}, input {name}", self._base or os.curdir
        if not pattern:
            raise FarmError(f"{where}: it is empty. Give a path, here or where it is included.")
        pattern = os.path.expanduser(pattern)
        path = os.path.join(self._folder, pattern.rstrip("/") or pattern)
        here, source = os.path.join(self._base, path), Source(GIVEN, self._prefix + name)
        results = os.path.join(os.path.realpath(self._draft.path + SUFFIX), "")
        is_pattern = glob.has_magic(pattern) and not os.path.exists(here)
        paths = [path]
        if is_pattern:
            wanted = os.path.join(glob.escape(self._folder), pattern)
            found = glob.glob(wanted, root_dir=base, recursive=True)
            paths = [os.path.normpath(each) for each in found]
            paths = [each for each in paths if not _real_folder(base, each).startswith(results)]
            if not paths:
                raise FarmError(f"{where}: no file matches {here}. Correct the pattern.")
        if any(results.startswith(_real_folder(base, each)) for each in paths):
            raise FarmError(f"{where}: {here} holds the results too. Name a folder of its own.")
        try:
            product = matches_product(base, paths) if is_pattern else given_product(base, path)
        except OSError as error:
            raise FarmError(
                f"{where}: cannot read {os.path.normpath(error.filename)}: {error.strerror}. "
                "Check the path, which starts at the workflow's own folder."
            ) from None
        self._draft.given[source.name] = product
        if is_pattern:
            return _Wire(source, "several")
        return _Wire(source, "folder" if os.path.isdir(here) else "file")

    def _step_in(self, reference: str) -> str | None:
        step = reference.partition(".")[0]
        return step if step in self.document.steps and reference not in self._inputs else None

    def _in_order(self) -> list[str]:
        needs = {
            name: [*filter(None, map(self._step_in, entry.inputs.values()))]
            for name, entry in self.document.steps.items()
        }
        try:
            return list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            raise FarmError(
                f"{self._shown}: the steps form a cycle, so none of them can start: "
                f"{' -> '.join(error.args[1])}. Remove one of these inputs."
            ) from None

    def _wire(self, reference: str, where: str) -> _Wire:
        step = self._step_in(reference)
        if step is None:
            if wire := self._inputs.get(reference.removeprefix("inputs.")):
                return wire
            known = [*self._inputs]
            known += (f"{s}.{o}" for s, entry in self.document.steps.items() for o in entry.outputs)
            is_file = os.path.exists(os.path.join(os.path.dirname(self._shown), reference))
            remedy = "Name the file in [inputs]." if is_file else choices(reference, known)
            raise FarmError(f"{where}: no input or step is called {reference!r}. {remedy}")
        made, output = self._made[step], reference.partition(".")[2]
        wire = next(iter(made.values())) if not output and len(made) == 1 else made.get(output)
        if wire is None:
            remedy = choices(reference, [f"{step}.{name}" for name in made])
            raise FarmError(f"{where}: {reference!r} is not an output of step {step}. {remedy}")
        self._used.add(wire.source)
        return wire

    def _loose_ends(self) -> Wires:
        """The outputs that no step uses."""
        loose = [
            (step, name, wire)
            for step, made in self._made.items()
            for name, wire in made.items()
            if wire.source not in self._used
        ]
        counts = Counter(name.casefold() for _, name, _ in loose)
        return {n if counts[n.casefold()] == 1 else f"{s}-{n}": wire for s, n, wire in loose}

    def _with_each(self, entry: Entry, inputs: Wires, where: str) -> Wires:
        """The inputs, with those that `each` names. It may name one of the file's own."""
        inputs = dict(inputs)
        for name in entry.each:
            wire = inputs.get(name) or self._inputs.get(name)
            if wire is None:
                remedy = choices(name, [*inputs, *self._inputs])
                raise FarmError(f"{where}: each names {name!r}, which is not its input. {remedy}")
            inputs[name] = wire
            if wire.kind == "file" and not wire.is_piece:
                raise FarmError(
                    f"{where}: each names {name}, which is one file. "
                    'Add a step that splits it into a folder, with an output like "pieces/".'
                )
        return inputs

    def _include(self, name: str, entry: Entry, inputs: Wires, where: str) -> Wires:
        inner = _File(
            self._draft, os.path.join(self._folder, entry.include), f"{name}.", self._chain
        )
        inputs = self._with_each(entry, inputs, where)
        _refuse_nesting(entry, inputs, where)
        for key in inputs:
            if key not in inner.document.inputs:
                remedy = choices(key, inner.document.inputs)
                raise FarmError(f"{where}: {entry.include} has no input {key}. {remedy}")
        pieces = {key: _Wire(inputs[key].source, "file", is_piece=True) for key in entry.each}
        return {
            key: _Wire(wire.source, "several") if pieces and wire.is_piece else wire
            for key, wire in inner.unfold(inputs | pieces).items()
        }

    def _add_step(self, name: str, entry: Entry, inputs: Wires, where: str) -> Wires:
        inputs = self._with_each(entry, inputs, where)
        inputs = self._checked_command(entry, inputs, where)
        _refuse_nesting(entry, inputs, where)
        if len(self._draft.steps) == MAX_STEPS:
            raise FarmError(f"{self._draft.path} has over {MAX_STEPS:,} steps. Use `each`.")
        with chdir(os.path.dirname(self._shown) or os.curdir):
            programs = ProgramStamps().of(named_programs(entry.command))
        each = tuple(key for key, wire in inputs.items() if key in entry.each or wire.is_piece)
        sources = {key: wire.source for key, wire in inputs.items()}
        self._draft.steps.append(
            Step(name, self._folder, entry.command, programs, sources, each, entry.outputs)
        )
        made = {}
        for key, file in entry.outputs.items():
            suffix = "".join(file.partition(".")[1:])
            kind: Literal["file", "folder"] = "folder" if file.endswith("/") else "file"
            one = _Wire(Source(name, key), kind, suffix, is_piece=bool(each))
            made[key] = _Wire(one.source, "several") if entry.each else one
        return made

    def _checked_command(self, entry: Entry, inputs: Wires, where: str) -> Wires:
        """The step's inputs, with those of the file's own that its command names."""
        offered = {k: w for k, w in self._inputs.items() if k not in entry.outputs} | inputs
        counts = {
            key: 2 if wire.kind == "several" and key not in entry.each else 1
            for key, wire in offered.items()
        }
        if both := [key for key in entry.outputs if key in counts]:
            raise FarmError(f"{where}: {both[0]} is both an input and an output. Rename one.")
        try:
            used = names_used(entry.command, counts | dict.fromkeys(entry.outputs, 1))
        except FarmError as error:
            raise FarmError(f"{where}: {error}") from None
        if entry.outputs and entry.outputs.keys().isdisjoint(used):
            first = next(iter(entry.outputs))
            raise FarmError(
                f"{where}: the command does not say where its outputs go. "
                f"Put {{{first}}} in it, as an argument or after >."
            )
        return {key: wire for key, wire in offered.items() if key in inputs or key in used}


def _refuse_nesting(entry: Entry, inputs: Wires, where: str) -> None:
    if entry.each and any(wire.is_piece for wire in inputs.values()):
        raise FarmError(
            f"{where}: it has `each`, and its file is already included for each piece. "
            "Pieces cannot be split again: remove one `each`."
        )


def _real_folder(base: str, path: str) -> str:
    return os.path.join(os.path.realpath(os.path.join(base, path)), "")
