"""Makes a `Plan` of a workflow file, by unfolding its includes and resolving its names."""

import glob
import os
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from typing import Literal, NamedTuple

from msgspec import structs

from fsdispatch.commands.programs import NamedDigests
from fsdispatch.commands.words import words_of_line
from fsdispatch.errors import FarmError
from fsdispatch.steps.file_sets import FileSet, StampedPath, given_files, matched_files
from fsdispatch.steps.placeholders import names_used
from fsdispatch.steps.results_folder import STEPS, SUFFIX
from fsdispatch.steps.tasks import GIVEN, Source, Step
from fsdispatch.workflows.document import Document, StepTable, choices, read_document

MAX_STEPS = 10_000
MAX_DEPTH = 20


class Plan(NamedTuple):
    path: str  # This is the workflow file, as it was typed.
    given: dict[str, FileSet]  # These are the files that the [inputs] tables name.
    steps: list[Step]  # Each comes after those that it needs.
    outputs: dict[str, Source]  # The keys are their names in the results folder.
    files: list[str]  # These are the workflow file and those that it includes.
    missing: list[str] | None  # These inputs are yet to be made. With None, that is a mistake.


class _Binding(NamedTuple):
    """What a name in a workflow file stands for."""

    source: Source
    kind: Literal["file", "folder", "several"]
    suffix: str = ""  # A file that a step makes has this extension.
    is_piece: bool = False  # The file that uses it is included once for each piece.


_Bindings = dict[str, _Binding]


def read_plan(path: str, *, may_lack_inputs: bool = False) -> Plan:
    """Read a workflow file and all that it includes. A mistake in them raises FarmError."""
    plan = Plan(path, {}, [], {}, [], [] if may_lack_inputs else None)
    for name, binding in _WorkflowFile(plan, os.path.basename(path), "", ()).unfold({}).items():
        if name.casefold() == STEPS:
            raise FarmError(f"{path}: an output cannot be called {STEPS}. Give it another name.")
        plan.outputs[name + (binding.suffix if binding.kind == "file" else "")] = binding.source
    return plan


def with_digests(plan: Plan, products: list[str]) -> list[Step]:
    """Return the steps for a farm with a key. The files that steps write cannot be checked."""
    base = os.path.abspath(os.path.dirname(plan.path))
    words = [words_of_line(step.command, os.environ) for step in plan.steps]
    written, steps = list(products), []
    for step, each in zip(plan.steps, words, strict=True):
        targets = each.replaced + each.appended
        written += (os.path.join(base, step.folder, word) for word in targets)
        given = (plan.given[s.name].whole for s in step.inputs.values() if s.step == GIVEN)
        each.plain += (os.path.join(base, files[0].path) for files in given if len(files) == 1)
    digests = {step.folder: NamedDigests(os.path.join(base, step.folder)) for step in plan.steps}
    for named in digests.values():
        named.exempt(written)
    for step, each in zip(plan.steps, words, strict=True):
        steps.append(structs.replace(step, programs=digests[step.folder].of(each)))
    return steps


class _WorkflowFile:
    """One use of one workflow file."""

    def __init__(self, plan: Plan, path: str, prefix: str, outer: tuple[str, ...]) -> None:
        self._plan = plan
        self._base = os.path.dirname(plan.path)
        self._folder = os.path.dirname(path)
        self._shown = os.path.join(self._base, path)
        self._prefix = prefix
        self._chain = (*outer, self._shown)
        if os.path.realpath(self._shown) in map(os.path.realpath, outer):
            raise FarmError(
                f"The includes form a cycle: {' -> '.join(self._chain)}. Remove one of them."
            )
        if len(outer) > MAX_DEPTH:
            raise FarmError(f"{plan.path}: includes go over {MAX_DEPTH} deep. Merge some files.")
        self.document: Document = read_document(self._shown)
        plan.files.append(path)
        self._inputs: _Bindings = {}
        self._made: dict[str, _Bindings] = {}
        self._used: set[Source] = set()

    def unfold(self, bound: _Bindings) -> _Bindings:
        """Add the file's steps to the plan, and return its outputs."""
        document = self.document
        for name, pattern in document.inputs.items():
            self._inputs[name] = bound.get(name) or self._given(name, pattern)
        for name in self._in_order():
            table, where = document.steps[name], f"{self._shown}, step {name}"
            inputs = {key: self._resolve(text, where) for key, text in table.inputs.items()}
            add = self._include if table.include else self._add_step
            self._made[name] = add(self._prefix + name, table, inputs, where)
        where = f"{self._shown}, [outputs]"
        for text in document.outputs.values():
            if self._step_in(text) is None and text.removeprefix("inputs.") in self._inputs:
                raise FarmError(f'{where}: {text} is an input. Name a "step.output" instead.')
        outputs = {name: self._resolve(text, where) for name, text in document.outputs.items()}
        return outputs or self._unused_outputs()

    def _given(self, name: str, pattern: str) -> _Binding:
        where, base = f"{self._shown}, input {name}", self._base or os.curdir
        if not pattern:
            raise FarmError(f"{where}: it is empty. Give a path, here or where it is included.")
        pattern = os.path.expanduser(pattern)
        path = os.path.join(self._folder, pattern.rstrip("/") or pattern)
        here, source = os.path.join(self._base, path), Source(GIVEN, self._prefix + name)
        results = os.path.join(os.path.realpath(self._plan.path + SUFFIX), "")
        is_pattern = glob.has_magic(pattern) and not os.path.exists(here)
        paths = [path]
        if is_pattern:
            wanted = os.path.join(glob.escape(self._folder), pattern)
            found = glob.glob(wanted, root_dir=base, recursive=True)
            paths = [os.path.normpath(each) for each in found]
            paths = [each for each in paths if not _real_folder(base, each).startswith(results)]
            if not paths:
                lack = f"{where}: no file matches {here}. Correct the pattern."
                return self._missing(_Binding(source, "several"), path, lack)
        if any(results.startswith(_real_folder(base, each)) for each in paths):
            raise FarmError(f"{where}: {here} holds the results too. Name a folder of its own.")
        try:
            files = matched_files(base, paths) if is_pattern else given_files(base, path)
        except OSError as error:
            lack = (
                f"{where}: cannot read {os.path.normpath(error.filename)}: {error.strerror}. "
                "Check the path, which starts at the workflow's own folder."
            )
            return self._missing(_Binding(source, "folder"), path, lack)
        self._plan.given[source.name] = files
        if is_pattern:
            return _Binding(source, "several")
        return _Binding(source, "folder" if os.path.isdir(here) else "file")

    def _missing(self, binding: _Binding, path: str, lack: str) -> _Binding:
        if self._plan.missing is None:
            raise FarmError(lack) from None
        self._plan.missing.append(path)
        self._plan.given[binding.source.name] = FileSet([StampedPath(path, "")], {})
        return binding

    def _step_in(self, reference: str) -> str | None:
        step = reference.partition(".")[0]
        return step if step in self.document.steps and reference not in self._inputs else None

    def _in_order(self) -> list[str]:
        needs = {
            name: [*filter(None, map(self._step_in, table.inputs.values()))]
            for name, table in self.document.steps.items()
        }
        try:
            return list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            raise FarmError(
                f"{self._shown}: the steps form a cycle, so none of them can start: "
                f"{' -> '.join(error.args[1])}. Remove one of these inputs."
            ) from None

    def _resolve(self, reference: str, where: str) -> _Binding:
        step = self._step_in(reference)
        if step is None:
            if binding := self._inputs.get(reference.removeprefix("inputs.")):
                return binding
            known = [*self._inputs]
            known += (f"{s}.{o}" for s, table in self.document.steps.items() for o in table.outputs)
            is_file = os.path.exists(os.path.join(os.path.dirname(self._shown), reference))
            remedy = "Name the file in [inputs]." if is_file else choices(reference, known)
            raise FarmError(f"{where}: no input or step is called {reference!r}. {remedy}")
        made, output = self._made[step], reference.partition(".")[2]
        binding = next(iter(made.values())) if not output and len(made) == 1 else made.get(output)
        if binding is None:
            remedy = choices(reference, [f"{step}.{name}" for name in made])
            raise FarmError(f"{where}: {reference!r} is not an output of step {step}. {remedy}")
        self._used.add(binding.source)
        return binding

    def _unused_outputs(self) -> _Bindings:
        """Return the outputs that no step uses, under names that tell them apart."""
        unused = [
            (step, name, binding)
            for step, made in self._made.items()
            for name, binding in made.items()
            if binding.source not in self._used
        ]
        counts = Counter(name.casefold() for _, name, _ in unused)
        return {n if counts[n.casefold()] == 1 else f"{s}-{n}": binding for s, n, binding in unused}

    def _with_each(self, table: StepTable, inputs: _Bindings, where: str) -> _Bindings:
        """Return the inputs and those that `each` names, which may be the file's own."""
        inputs = dict(inputs)
        for name in table.each:
            binding = inputs.get(name) or self._inputs.get(name)
            if binding is None:
                remedy = choices(name, [*inputs, *self._inputs])
                raise FarmError(f"{where}: each names {name!r}, which is not its input. {remedy}")
            inputs[name] = binding
            if binding.kind == "file" and not binding.is_piece:
                raise FarmError(
                    f"{where}: each names {name}, which is one file. "
                    'Add a step that splits it into a folder, with an output like "pieces/".'
                )
        return inputs

    def _include(self, name: str, table: StepTable, inputs: _Bindings, where: str) -> _Bindings:
        inner = _WorkflowFile(
            self._plan, os.path.join(self._folder, table.include), f"{name}.", self._chain
        )
        inputs = self._with_each(table, inputs, where)
        _refuse_nesting(table, inputs, where)
        for key in inputs:
            if key not in inner.document.inputs:
                remedy = choices(key, inner.document.inputs)
                raise FarmError(f"{where}: {table.include} has no input {key}. {remedy}")
        pieces = {key: _Binding(inputs[key].source, "file", is_piece=True) for key in table.each}
        return {
            key: _Binding(binding.source, "several") if pieces and binding.is_piece else binding
            for key, binding in inner.unfold(inputs | pieces).items()
        }

    def _add_step(self, name: str, table: StepTable, inputs: _Bindings, where: str) -> _Bindings:
        inputs = self._with_each(table, inputs, where)
        inputs = self._checked_command(table, inputs, where)
        _refuse_nesting(table, inputs, where)
        if len(self._plan.steps) == MAX_STEPS:
            raise FarmError(f"{self._plan.path} has over {MAX_STEPS:,} steps. Use `each`.")
        each = tuple(
            key for key, binding in inputs.items() if key in table.each or binding.is_piece
        )
        sources = {key: binding.source for key, binding in inputs.items()}
        self._plan.steps.append(
            Step(name, sources, each, table.outputs, table.command, self._folder)
        )
        made = {}
        for key, file in table.outputs.items():
            suffix = "".join(file.partition(".")[1:])
            kind: Literal["file", "folder"] = "folder" if file.endswith("/") else "file"
            one = _Binding(Source(name, key, bool(each)), kind, suffix, is_piece=bool(each))
            made[key] = _Binding(one.source, "several") if table.each else one
        return made

    def _checked_command(self, table: StepTable, inputs: _Bindings, where: str) -> _Bindings:
        """Return the step's inputs and those of the file's own that its command names."""
        offered = {k: w for k, w in self._inputs.items() if k not in table.outputs} | inputs
        counts = {
            key: 2 if binding.kind == "several" and key not in table.each else 1
            for key, binding in offered.items()
        }
        if both := [key for key in table.outputs if key in counts]:
            raise FarmError(f"{where}: {both[0]} is both an input and an output. Rename one.")
        try:
            used = names_used(table.command, counts | dict.fromkeys(table.outputs, 1))
        except FarmError as error:
            raise FarmError(f"{where}: {error}") from None
        if table.outputs and table.outputs.keys().isdisjoint(used):
            first = next(iter(table.outputs))
            raise FarmError(
                f"{where}: the command does not say where its outputs go. "
                f"Put {{{first}}} in it, as an argument or after >."
            )
        return {key: binding for key, binding in offered.items() if key in inputs or key in used}


def _refuse_nesting(table: StepTable, inputs: _Bindings, where: str) -> None:
    if table.each and any(binding.is_piece for binding in inputs.values()):
        raise FarmError(
            f"{where}: it has `each`, and its file is already included for each piece. "
            "Pieces cannot be split again: remove one `each`."
        )


def _real_folder(base: str, path: str) -> str:
    return os.path.join(os.path.realpath(os.path.join(base, path)), "")
