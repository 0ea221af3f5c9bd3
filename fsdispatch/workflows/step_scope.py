"""Decides what each placeholder of one step stands for, and which pieces the step has."""

from collections.abc import Iterator
from typing import NamedTuple

from fsdispatch.commands.placeholders import BRACES, readings
from fsdispatch.errors import FarmError
from fsdispatch.steps.names import PLACEHOLDER
from fsdispatch.steps.placeholders import names_used
from fsdispatch.steps.tasks import Source, Step
from fsdispatch.workflows.bindings import Axes, Binding, Bindings, axes_of, matched
from fsdispatch.workflows.document import StepTable, choices


class Companion(NamedTuple):
    """An output whose name is that of another file with an ending, as an index has."""

    main: Source
    own: Source
    ending: str


class StepScope:
    """A step's own inputs and outputs hide any other meaning of their names."""

    def __init__(
        self,
        table: StepTable,
        inputs: Bindings,
        around: Bindings,
        params: dict[str, str],
        *,
        is_whole: bool,
    ) -> None:
        """`around` has the file's inputs. Unless `is_whole`, one that is missing may add names."""
        self._table, self._params, self._is_whole = table, params, is_whole
        self._inputs = {key: binding.whole() for key, binding in inputs.items()}
        self._around = {
            key: binding.whole()
            for key, binding in around.items()
            if key not in table.outputs and key not in inputs
        }

    def resolve(self, name: str, folder: str) -> Step:
        table = self._table
        if both := [key for key in table.outputs if key in self._inputs]:
            raise FarmError(f"{both[0]} is both an input and an output. Rename one.")
        texts = " ".join([table.command, *table.outputs.values()])
        braced = {name for inside in BRACES.findall(texts) for name, _ in readings(inside)}
        guesses = {} if self._is_whole else {n: 1 for n in sorted(braced) if n.isidentifier()}
        # The first look finds which of the file's inputs it takes. Those may bring more values.
        bindings = self._around | self._inputs
        takeable = (b for k, b in bindings.items() if k in self._inputs or k in braced or b.outer)
        values = [value for binding in takeable for value in binding.names]
        known = [*guesses, *bindings, *table.outputs, *self._params, *values]
        used = self._used(dict.fromkeys(known, 1))
        for key, binding in self._around.items():
            may_give = bool(guesses) or not binding.names.keys().isdisjoint(used)
            if key in used or (binding.outer and may_give):
                self._inputs[key] = binding
        return self._step(name, folder, guesses)

    def outputs(self, step: Step) -> Bindings:
        outer = tuple(a for a in step.axes if any(a in b.outer for b in self._inputs.values()))
        names = {name: axes for name, (_, axes) in step.follows.items()}
        return {
            key: Binding(
                Source(step.name, key, step.axes, len(step.axes)),
                "folder" if file.endswith("/") else "file",
                file,
                names,
                outer,
            )
            for key, file in step.outputs.items()
        }

    def companions(self, outputs: Bindings) -> Iterator[Companion]:
        for own in (binding for binding in outputs.values() if binding.kind == "file"):
            mains = [(main, main.file) for main in outputs.values()]
            for key, main in self._inputs.items():
                mains += [(main, f"{{{key}/}}")] + [(main, main.file)] * ("{" in main.file)
            for main, file in mains:
                is_alike = main.kind == "file" and main.source.axes == own.source.axes
                if is_alike and own.file.startswith(f"{file}."):
                    yield Companion(main.source, own.source, own.file.removeprefix(file))

    def _step(self, name: str, folder: str, guesses: dict[str, int]) -> Step:
        table, inputs = self._table, self._inputs
        axes = axes_of(inputs, table.each, table.by, checks=self._is_whole)
        ones = [
            key for key, binding in inputs.items() if key in table.each or not binding.is_several
        ]
        sources = {k: matched(b, axes, table.by, is_one=k in ones) for k, b in inputs.items()}
        follows: dict[str, tuple[str, Axes]] = {}
        offered: dict[str, str] = {}
        for key in dict.fromkeys([*ones, *inputs]):
            for value, fixed_by in inputs[key].names.items():
                offered.setdefault(value, key)
                fixed_by = (value,) if value in sources[key].matched else fixed_by
                if set(fixed_by) <= set(sources[key].matched):
                    follows.setdefault(value, (key, fixed_by))
        files = {k: 1 if k in ones else 2 for k, b in inputs.items() if b.kind != "row"}
        files |= dict.fromkeys(table.outputs, 1)
        values = {value: 1 if value in follows else 2 for value in offered}
        around = {key: 1 for key, binding in self._around.items() if binding.kind != "row"}
        used = self._used(guesses | around | dict.fromkeys(self._params, 1) | values | files)
        for each in used:
            if each in values and (
                each in self._around or (each in self._params and each not in files)
            ):
                raise FarmError(
                    f"{{{each}}} is both a value of {offered[each]} and a name in [inputs] or "
                    "[params]. Rename one."
                )
        return Step(
            name,
            sources,
            tuple(key for key in ones if sources[key].axes),
            table.outputs,
            table.command,
            folder,
            axes=axes,
            params={n: text for n, text in self._params.items() if n in used and n not in files},
            uses={n: key for n, key in offered.items() if n in used and n not in files},
            follows=follows,
        )

    def _used(self, counts: dict[str, int]) -> list[str]:
        """Check the command and the outputs' names, given how many words each name stands for."""
        table = self._table
        used = names_used(table.command, counts)
        if table.outputs and table.outputs.keys().isdisjoint(used):
            raise FarmError(
                "the command does not say where its outputs go. "
                f"Put {{{next(iter(table.outputs))}}} in it, as an argument or after >."
            )
        single = [
            name for name, count in counts.items() if count == 1 and name not in table.outputs
        ]
        for output, file in table.outputs.items():
            for name, modifier in PLACEHOLDER.findall(file):
                if name not in single:
                    remedy = choices(name, single) if single else "Remove it."
                    raise FarmError(
                        f"output {output} has {{{name}}}, which is not one value. {remedy}"
                    )
                if name in self._inputs and not modifier:
                    raise FarmError(f"output {output} has the path {{{name}}}. Write {{{name}/}}.")
                used.append(name)
        return used
