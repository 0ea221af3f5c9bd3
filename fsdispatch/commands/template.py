"""Fills in command templates, so that a value is always one literal argument.

A template is compiled once. Each placeholder becomes a one-character mark. `find_contexts` reads
the text as a shell would, to learn which quotes, backticks and nested shells surround each mark.
A simple command then has its values put straight into its arguments. Anything else becomes a fixed
script that refers to environment variables, so no shell ever parses a value. Where a value
becomes part of some code all the same, it must pass that context's rules, or its task fails.
"""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from fsdispatch.commands.contexts import find_contexts
from fsdispatch.commands.placeholders import (
    BRACES,
    MODIFIERS,
    NUMBER,
    SLOT,
    Columns,
    Field,
    Vocabulary,
    has_another_meaning,
)
from fsdispatch.commands.scanner import FIRST_MARK, MARK, MAX_MARKS, MarkContext, single_quoted
from fsdispatch.commands.scripts import POSIX_SHELLS, program_name
from fsdispatch.commands.shell import Invocation, direct_words, line_invocation
from fsdispatch.errors import FarmError
from fsdispatch.system.shells import HAS_POSIX_SHELL

_ONE_VALUE = Columns()
# A placeholder with more values becomes an array, which no limit on arguments applies to. Nested
# shells do not inherit arrays, so shorter ones stay variables.
_MAX_VARIABLES = 1000
_PLAIN_VALUE = re.compile(r"[\w./-]+")


class _Braces(NamedTuple):
    text: str
    fields: list[Field]  # It is empty if the braces name a value that does not exist.


class Template:
    def __init__(self, text: str, vocabulary: Vocabulary = _ONE_VALUE) -> None:
        self._text = text
        self._vocabulary = vocabulary
        self._width = vocabulary.width if isinstance(vocabulary, Columns) else 0
        if not text.strip():
            raise self._refusal("is empty. Give a command, as in --command 'gzip -k {}'.")
        self._braces: dict[str, _Braces] = {}
        self._locate(text)
        if not self._contexts and vocabulary.appends_values:
            self._append_values(text)
        fields = dict.fromkeys(f for mark in self._contexts for f in self._braces[mark].fields)
        self._fields = {field: index for index, field in enumerate(fields)}
        self.positions_used = {field.position for field in self._fields}
        self.uses_number = NUMBER in self.positions_used
        self._getters = [(field.position, MODIFIERS[field.modifier]) for field in self._fields]
        # These hold the indexes of the values that each of the script's names stands for.
        self._variables: dict[str, int] = {}
        self._arrays: dict[str, list[int]] = {}
        self._checks = [
            (self._fields[field], self._braces[mark].text, rule)
            for mark, context in self._contexts.items()
            for rule in context.rules
            for field in self._braces[mark].fields
        ]
        self._argument_formats = self._compile_arguments()
        if not self._argument_formats:
            self._script = self._compile_script()

    def fill(self, values: Sequence[str], number: int, slot: int = 1) -> Invocation:
        """Fill the values in. One that could change the code around it raises FarmError."""
        if len(values) < self._width:
            return self._narrowed(values).fill(values, number, slot)
        texts = self._texts(values, number, slot)
        if self._argument_formats:
            argv = [argument.format(*texts) for argument in self._argument_formats]
            return Invocation(argv, {}, argv[0])
        variables = {name: texts[index] for name, index in self._variables.items()}
        arrays = {name: [texts[n] for n in indexes] for name, indexes in self._arrays.items()}

        def pasted(mark: re.Match[str]) -> str:
            return " ".join(texts[self._fields[f]] for f in self._braces[mark[0]].fields)

        *shell, script = self._script.argv
        script = MARK.sub(pasted, script) if self._checks else script
        return Invocation([*shell, script], variables, self._script.program, arrays)

    def preview(self, values: Sequence[str], number: int) -> str:
        """Return a line that does the same as the task when pasted into a shell."""
        if len(values) < self._width:
            return self._narrowed(values).preview(values, number)
        if self._argument_formats:
            return shlex.join(self.fill(values, number).argv)
        texts = dict(zip(self._fields, self._texts(values, number, 1), strict=True))

        def literal(mark: re.Match[str]) -> str:
            words = [texts[field] for field in self._braces[mark[0]].fields]
            before, after = self._marked[: mark.start()], self._marked[mark.end() :]
            would_merge = re.search(r"[$~]\w*$|\.\.$", before) or after.startswith(("<", ">"))
            is_plain = len(words) == 1 and _PLAIN_VALUE.fullmatch(words[0])
            context = self._contexts[mark[0]]
            if context.is_pasted or (is_plain and not would_merge):
                return " ".join(words)
            return context.embed(" ".join(map(single_quoted, words)))

        return MARK.sub(literal, self._marked)

    def _narrowed(self, values: Sequence[str]) -> "Template":
        """Return the template for the last task of -N, which may have fewer inputs."""
        try:
            return Template(self._text, Columns(width=len(values)))
        except FarmError:
            raise self._refusal(
                f"names an input that the last task lacks, since it has {len(values)} of "
                f"{self._width}. Write {{}} for all that there are, or give a multiple of -N."
            ) from None

    def _texts(self, values: Sequence[str], number: int, slot: int) -> tuple[str, ...]:
        texts = [
            modify(values[at]) if at >= 0 else str(slot if at == SLOT else number)
            for at, modify in self._getters
        ]
        for index, braces, rule in self._checks:
            if not re.fullmatch(rule.pattern, text := texts[index]):
                raise self._refusal(
                    f"has {braces} in {rule.where}, which the value {text[:60]!r} could change. "
                    f"Only {rule.allowed} is filled in there. " + rule.remedy.replace("{}", braces)
                )
        return tuple(texts)  # A list would be copied for every argument that is formatted.

    def _locate(self, text: str) -> None:
        """Find the placeholders in the text, and where each one stands."""
        self._braces.clear()
        marked = BRACES.sub(self._mark, text)
        try:
            contexts = find_contexts(marked) if HAS_POSIX_SHELL else _argument_contexts(marked)
        except FarmError as error:
            raise self._refusal(str(error)) from None
        self._contexts: dict[str, MarkContext] = {}
        for mark, braces in self._braces.items():
            context, before = contexts.get(mark), marked.partition(mark)[0]
            if context and braces.fields:
                self._refuse_if_unsafe(braces, context, before)
                self._contexts[mark] = context
                continue
            if context and not has_another_meaning(braces.text, context, before):
                raise self._refusal(
                    f"uses {braces.text}, but {self._vocabulary.why_unknown(braces.text)} "
                    f"For literal braces, break them up with empty quotes: {{''{braces.text[1:]}."
                )
            marked = marked.replace(mark, braces.text)
        self._marked = marked

    def _append_values(self, text: str) -> None:
        self._locate(text.rstrip() + " {}")
        if not self._contexts or any(context.is_command for context in self._contexts.values()):
            raise self._refusal(
                "has no placeholder, and an argument cannot be added at its end. "
                "Write {} where the value belongs."
            )

    def _mark(self, match: re.Match[str]) -> str:
        fields = self._vocabulary.fields(match[1])
        if fields is None:
            return match[0]
        if len(self._braces) == MAX_MARKS:
            raise self._refusal(f"has over {MAX_MARKS} placeholders. Move it to a script.")
        mark = chr(FIRST_MARK + len(self._braces))
        self._braces[mark] = _Braces(match[0], fields)
        return mark

    def _refuse_if_unsafe(self, braces: _Braces, context: MarkContext, before: str) -> None:
        if context.is_pasted and (variable := re.search(r"\$(\w+)$", before)):
            raise self._refusal(
                f"has {braces.text} right after {variable[0]}, where it would become part of "
                f"that name. Write ${{{variable[1]}}}."
            )
        if context.takes_one_word and len(braces.fields) > 1:
            raise self._refusal(
                f"has {braces.text} in a redirection, an assignment or code, where one word fits, "
                f"but {self._vocabulary.why_several(len(braces.fields))}"
            )

    def _refusal(self, complaint: str) -> FarmError:
        return FarmError(f"{self._vocabulary.subject} {complaint}")

    def _compile_arguments(self) -> list[str]:
        """Return a format string for each argument, or none if the values must be variables."""
        words = direct_words(self._marked)
        if not words or any(context.is_nested for context in self._contexts.values()):
            return []
        if not HAS_POSIX_SHELL and _reaches_a_shell(words):
            return []

        def slots(mark: re.Match[str]) -> str:
            fields = self._braces[mark[0]].fields
            return "\0".join(f"{{{self._fields[field]}}}" for field in fields)

        escaped = "\0".join(words).replace("{", "{{").replace("}", "}}")
        return MARK.sub(slots, escaped).split("\0")

    def _compile_script(self) -> Invocation:
        if not HAS_POSIX_SHELL:
            raise self._refusal(
                "needs a shell, and on Windows none can keep a value literal. "
                "Move it to a script, and pass that the values, as in 'python script.py {}'."
            )

        # With `?`, a nested shell that lost the variables stops, and never runs with empty values.
        def reference(mark: re.Match[str]) -> str:
            context = self._contexts[mark[0]]
            indexes = [self._fields[field] for field in self._braces[mark[0]].fields]
            is_long = len(indexes) > _MAX_VARIABLES and self._vocabulary.has_arrays
            if is_long and not (context.is_nested or context.is_pasted):
                name = f"FSDISPATCH_VALUES_{indexes[0] + 1}"
                self._arrays[name] = indexes
                return context.embed(f'"${{{name}[@]?}}"')
            variables = {f"FSDISPATCH_VALUE_{index + 1}": index for index in indexes}
            self._variables |= variables
            if context.is_pasted:
                return mark[0]
            return context.embed(" ".join(f'"${{{name}?}}"' for name in variables))

        return line_invocation(MARK.sub(reference, self._marked))


def _argument_contexts(marked: str) -> dict[str, MarkContext]:
    """Find the contexts by argument, for a system whose shell splits a line in its own way."""
    words = direct_words(marked)
    contexts = find_contexts(shlex.join(words)) if words else {}
    return {mark: contexts.get(mark, MarkContext()) for mark in MARK.findall(marked)}


def _reaches_a_shell(words: list[str]) -> bool:
    """Return whether a shell among these words would take a later one as its code."""
    for position, word in enumerate(words):
        program, rest = program_name(word), words[position + 1 :]
        first = next((n for n, each in enumerate(rest) if MARK.search(each)), None)
        if first is None:
            break
        options = [each.lower() for each in rest[:first]]
        is_code = any(re.fullmatch(r"-[a-z]*c[a-z]*", option) for option in options)
        if (
            program in ("cmd", "ssh", "wsl")
            or (program in ("powershell", "pwsh") and "-file" not in options)
            or (program in POSIX_SHELLS and is_code)
        ):
            return True
    return False
