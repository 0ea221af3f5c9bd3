"""Makes a `Plan` of a workflow file, by unfolding its includes and resolving its names."""

import glob
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from msgspec import structs

from fsdispatch.commands.programs import NamedDigests, setup_line
from fsdispatch.commands.words import words_of_line
from fsdispatch.errors import FarmError
from fsdispatch.steps.file_sets import FileSet, StampedPath, given_files
from fsdispatch.steps.names import PLACEHOLDER, names_in
from fsdispatch.steps.results_folder import STEPS, SUFFIX
from fsdispatch.steps.tasks import GIVEN, UNNAMED, Copy, Pieces, Source, Step, StepOptions
from fsdispatch.workflows.bindings import Axes, Binding, Bindings, axes_of
from fsdispatch.workflows.document import (
    Document,
    Sheet,
    StepTable,
    choices,
    read_document,
    with_params,
)
from fsdispatch.workflows.given import matched_paths, matched_pieces, table_pieces
from fsdispatch.workflows.step_options import step_options
from fsdispatch.workflows.step_scope import Companion, StepScope

MAX_STEPS = 10_000
MAX_DEPTH = 20


class Plan(NamedTuple):
    path: str  # This is the workflow file, as it was typed.
    given: dict[str, FileSet]  # These are the files that the [inputs] tables name.
    pieces: Pieces  # These are the pieces of the patterns and tables among them.
    steps: list[Step]  # Each comes after those that it needs.
    outputs: dict[str, Copy]  # The keys are their names in the results folder.
    files: list[str]  # These are the workflow file and those that it includes.
    missing: list[str] | None  # These inputs are yet to be made. With None, that is a mistake.
    companions: list[Companion]


class _Context(NamedTuple):
    """What an included file gets from the files around it."""

    prefix: str = ""
    files: tuple[str, ...] = ()
    axes: Axes = ()  # It is included once for each value of these.
    options: StepOptions = StepOptions()


def read_plan(path: str, params: Mapping[str, str] = {}, *, may_lack_inputs: bool = False) -> Plan:
    """Read a workflow file and all that it includes. A mistake in them raises FarmError."""
    plan = Plan(path, {}, {}, [], {}, [], [] if may_lack_inputs else None, [])
    file = _WorkflowFile(plan, os.path.basename(path), _Context())
    for name, binding in file.unfold({}, params).items():
        if name.casefold() == STEPS:
            raise FarmError(f"{path}: an output cannot be called {STEPS}. Give it another name.")
        plan.outputs.update((copy.file, copy) for copy in _copies(plan, name, binding.within(())))
    return plan


def _copies(plan: Plan, name: str, binding: Binding) -> list[Copy]:
    """Return the copies that publish an output, with the files that belong with it."""
    axes = binding.source.axes
    source = structs.replace(binding.source, matched=axes)
    files = {"": source} | {
        each.ending: structs.replace(source, step=each.own.step, name=each.own.name)
        for each in plan.companions
        if _is_same(each.main, source)
    }
    if axes:
        inputs = {name + ending: each for ending, each in files.items()}
        return [Copy(name, inputs, axes, bool(source.split) or f"{{{axes[-1]}}}" in binding.file)]
    if binding.kind == "file":
        name += "".join(PLACEHOLDER.sub("", binding.file).partition(".")[1:])
    return [Copy(name + ending, {name + ending: each}) for ending, each in files.items()]


def _is_same(one: Source, other: Source) -> bool:
    return (one.step, one.name, one.split) == (other.step, other.name, other.split)


@contextmanager
def _located(where: str) -> Iterator[None]:
    try:
        yield
    except FarmError as error:
        raise FarmError(f"{where}: {str(error).removesuffix('.')}.".replace("?.", "?")) from None


def with_digests(plan: Plan, products: list[str]) -> list[Step]:
    """Return the steps for a farm with a key. The files that steps write cannot be checked."""
    base = os.path.abspath(os.path.dirname(plan.path))
    words = [words_of_line(step.command, os.environ) for step in plan.steps]
    written, steps = list(products), []
    for step, each in zip(plan.steps, words, strict=True):
        targets = each.replaced + each.appended
        written += (os.path.join(base, step.folder, word) for word in targets)
        each.plain += step.params.values()
        given = (plan.given[s.name].whole for s in step.inputs.values() if s.step == GIVEN)
        each.plain += (os.path.join(base, files[0].path) for files in given if len(files) == 1)
    digests = {step.folder: NamedDigests(os.path.join(base, step.folder)) for step in plan.steps}
    for named in digests.values():
        named.exempt(written)
    for step, each in zip(plan.steps, words, strict=True):
        setup = step.options.setup and setup_line(step.options.setup.line, base, has_key=True)
        options = structs.replace(step.options, setup=setup)
        steps.append(structs.replace(step, programs=digests[step.folder].of(each), options=options))
    return steps


class _WorkflowFile:
    """One use of one workflow file."""

    def __init__(self, plan: Plan, path: str, context: _Context) -> None:
        outer = context.files
        self._plan = plan
        self._base = os.path.dirname(plan.path)
        self._folder = os.path.dirname(path)
        self._shown = os.path.join(self._base, path)
        self._context = context
        self._chain = (*outer, self._shown)
        if os.path.realpath(self._shown) in map(os.path.realpath, outer):
            raise FarmError(
                f"The includes form a cycle: {' -> '.join(self._chain)}. Remove one of them."
            )
        if len(outer) > MAX_DEPTH:
            raise FarmError(f"{plan.path}: includes go over {MAX_DEPTH} deep. Merge some files.")
        self.document: Document = read_document(self._shown)
        plan.files.append(path)
        self._inputs: Bindings = {}
        self._made: dict[str, Bindings] = {}
        self._used: set[tuple[str, str]] = set()
        self._params = dict(self.document.params)

    def unfold(self, bound: Bindings, params: Mapping[str, str]) -> Bindings:
        """Add the file's steps to the plan, and return its outputs."""
        document = self.document
        for name in params:
            if name not in self._params:
                remedy = choices(name, self._params) if self._params else "Add it to [params]."
                raise FarmError(f"{self._shown} has no parameter {name}. {remedy}")
        self._params |= params
        for name, entry in document.inputs.items():
            with _located(f"{self._shown}, input {name}"):
                self._inputs[name] = bound.get(name) or self._given(name, entry)
        for name in self._in_order():
            table, where = document.steps[name], f"{self._shown}, step {name}"
            inputs = {key: self._resolve(text, where) for key, text in table.inputs.items()}
            add = self._include if table.include else self._add_step
            options = step_options(table.options, self._params, self._context.options, where)
            with _located(where):
                inputs = self._with_each(table, inputs)
            self._made[name] = add(self._context.prefix + name, table, inputs, options, where)
        where = f"{self._shown}, [outputs]"
        for text in document.outputs.values():
            if self._step_in(text) is None and text.removeprefix("inputs.") in self._inputs:
                raise FarmError(f'{where}: {text} is an input. Name a "step.output" instead.')
        outputs = {name: self._resolve(text, where) for name, text in document.outputs.items()}
        return outputs or self._unused_outputs()

    def _given(self, name: str, entry: str | Sheet) -> Binding:
        base, sheet = self._base or os.curdir, entry if isinstance(entry, Sheet) else None
        pattern = with_params(entry if isinstance(entry, str) else entry.table, self._params)
        if not pattern:
            raise FarmError("it is empty. Give a path, here or where it is included.")
        pattern = os.path.expanduser(pattern)
        path = os.path.join(self._folder, pattern.rstrip("/") or pattern)
        here, name = os.path.join(self._base, path), self._context.prefix + name
        results = os.path.join(os.path.realpath(self._plan.path + SUFFIX), "")
        axes, paths = names_in(pattern) or (UNNAMED,), [path]
        is_magic = glob.has_magic(pattern) or axes != (UNNAMED,)
        if is_pattern := is_magic and not (sheet or os.path.exists(here)):
            paths = matched_paths(base, self._folder, pattern)
            paths = [each for each in paths if not _real_folder(base, each).startswith(results)]
        if any(results.startswith(_real_folder(base, each)) for each in paths):
            raise FarmError(f"{here} holds the results too. Name a folder of its own.")
        pieces, lack = [], ""
        try:
            if is_pattern:
                pieces = matched_pieces(base, self._folder, pattern, paths) if paths else []
                files = FileSet([p.file for p in pieces if isinstance(p.file, StampedPath)], {})
                lack = "" if pieces else f"no file matches {here}. Correct the pattern."
            else:
                files = given_files(base, path)
            if sheet:
                commands = " ".join(table.command for table in self.document.steps.values())
                sheet = sheet._replace(table=pattern)
                axes, pieces = table_pieces(base, self._folder, sheet, commands)
                cells = (v for p in pieces for v in p.values.values() if isinstance(v, StampedPath))
                self._plan.given[f"{name}/"] = FileSet(list(cells), {})
        except OSError as error:
            lack = (
                f"cannot read {os.path.normpath(error.filename)}: {error.strerror}. "
                "Check the path, which starts at the workflow's own folder."
            )
        if lack:
            if self._plan.missing is None:
                raise FarmError(lack)
            self._plan.missing.append(path)
            files = FileSet([StampedPath(path, "")], {})
        self._plan.given[name], self._plan.pieces[name] = files, pieces
        if not (sheet or is_pattern):
            return Binding(Source(GIVEN, name), "folder" if lack or os.path.isdir(here) else "file")
        names: dict[str, Axes] = dict.fromkeys(pieces[0].values if pieces else (), axes)
        names |= {axis: (axis,) for axis in axes if axis != UNNAMED}
        return Binding(
            Source(GIVEN, name, axes, len(axes)), "table" if sheet else "file", "", names
        )

    def _step_in(self, reference: str) -> str | None:
        reference = reference.partition("/")[0]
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

    def _resolve(self, reference: str, where: str) -> Binding:
        step = self._step_in(reference)
        folder, _, pattern = with_params(reference, self._params).partition("/")
        if pattern and (step or folder in self._inputs):
            whole = self._resolve(folder, where)
            if whole.kind != "folder" or "/" in pattern:
                raise FarmError(
                    f"{where}: {reference!r} does not name the entries of a folder. "
                    'Write it like "split.pieces/*", for an output that ends in /.'
                )
            with _located(where):
                return whole.entries(pattern)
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
        self._used.add((binding.source.step, binding.source.name))
        return binding

    def _unused_outputs(self) -> Bindings:
        """Return the outputs that no step uses, under names that tell them apart."""
        unused = [
            (step, name, binding)
            for step, made in self._made.items()
            for name, binding in made.items()
            if (binding.source.step, binding.source.name) not in self._used
        ]
        counts = Counter(name.casefold() for _, name, _ in unused)
        return {n if counts[n.casefold()] == 1 else f"{s}-{n}": binding for s, n, binding in unused}

    def _with_each(self, table: StepTable, inputs: Bindings) -> Bindings:
        """Return the inputs and those that `each` names, which may be the file's own."""
        inputs = dict(inputs)
        for name in table.each:
            binding = inputs.get(name) or self._inputs.get(name)
            if binding is None:
                remedy = choices(name, [*inputs, *self._inputs])
                raise FarmError(f"each names {name!r}, which is not its input. {remedy}")
            inputs[name] = binding.pieces(name)
        return {name: binding.within(self._context.axes) for name, binding in inputs.items()}

    def _include(
        self, name: str, table: StepTable, inputs: Bindings, options: StepOptions, where: str
    ) -> Bindings:
        around = self._context.axes
        with _located(where):
            own = axes_of(inputs, table.each, [], checks=not self._plan.missing)
        context = _Context(f"{name}.", self._chain, tuple(dict.fromkeys(around + own)), options)
        inner = _WorkflowFile(self._plan, os.path.join(self._folder, table.include), context)
        for key in inputs:
            if key not in inner.document.inputs:
                remedy = choices(key, inner.document.inputs)
                raise FarmError(f"{where}: {table.include} has no input {key}. {remedy}")
        pieces = {key: inputs[key]._replace(outer=inputs[key].source.axes) for key in table.each}
        params = {key: with_params(text, self._params) for key, text in table.params.items()}
        outputs = inner.unfold(inputs | pieces, params)
        return {key: binding.within(around) for key, binding in outputs.items()}

    def _add_step(
        self, name: str, table: StepTable, inputs: Bindings, options: StepOptions, where: str
    ) -> Bindings:
        if len(self._plan.steps) == MAX_STEPS:
            raise FarmError(f"{self._plan.path} has over {MAX_STEPS:,} steps. Use `each`.")
        own = {k: b.within(self._context.axes) for k, b in self._inputs.items()}
        step = StepScope(table, inputs, own, self._params, is_whole=not self._plan.missing)
        with _located(where):
            found = step.resolve(name, self._folder)
        made = step.outputs(found)
        beside = {
            key: main
            for each in self._plan.companions
            for key, source in found.inputs.items()
            if _is_same(each.own, source)
            for main, other in found.inputs.items()
            if _is_same(each.main, other) and other.step != source.step
        }
        self._plan.steps.append(structs.replace(found, options=options, beside=beside))
        self._plan.companions.extend(step.companions(made))
        return made


def _real_folder(base: str, path: str) -> str:
    return os.path.join(os.path.realpath(os.path.join(base, path)), "")
