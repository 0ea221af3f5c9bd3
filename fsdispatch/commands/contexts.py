"""Finds the context of each mark in a template: the quotes around it, and any code it is in."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from fsdispatch.commands import code, rules
from fsdispatch.commands.scanner import MARK, Command, MarkContext, Scanner, Word, single_quoted
from fsdispatch.commands.scripts import is_script
from fsdispatch.errors import FarmError
from fsdispatch.system.shells import KEYWORDS, word_set

_PROGRAM_VARIABLE = re.compile(r'"?\$\{?(SHELL|BASH|PYTHON|PERL|AWK|SED)\d?\b(?!\}?/)')
_DROP_VARIABLES = word_set("sudo doas docker podman kubectl ssh -i --cleanenv")
_RUN_THEIR_ARGUMENTS = _DROP_VARIABLES | word_set(
    """command builtin env exec nice ionice nohup time timeout stdbuf taskset xargs find srun mpirun
    mpiexec sshpass apptainer singularity conda mamba micromamba pixi uv busybox"""
)
_COMPARISONS = word_set("-eq -ne -lt -le -gt -ge")
_LIKE_A_PATH = re.compile("[\\w./\ud800-\udbff-]*")
_ASSIGNMENT = re.compile(r"\w+(\[.*\])?\+?=", re.DOTALL)
_AWK_VARIABLE = re.compile(r"(-v|--assign=)?\w+=")
_BY_VARIABLE = 'If the value is meant as it is, set a variable first, as in v={}; program "$v".'


def find_contexts(script: str) -> dict[str, MarkContext]:
    """Return each mark's context, unless it is escaped or in a comment. Raises FarmError."""
    return _Inspection(script).contexts


class _Inspection:
    def __init__(self, script: str) -> None:
        self._has_comparisons = "[[" in script
        scanner = Scanner(script)
        self.contexts = scanner.contexts
        for command in scanner.commands:
            self._inspect(command)

    def _marks(self, text: str) -> Iterator[tuple[int, MarkContext]]:
        """Yield the offset and the context of each mark in a text."""
        return ((at, self.contexts[mark]) for at, mark in enumerate(text) if mark in self.contexts)

    def _inspect(self, command: Command) -> None:
        words = command.words
        while words and (words[0].source in KEYWORDS or _ASSIGNMENT.match(words[0].source)):
            for _, context in self._marks(words[0].text):
                context.takes_one_word = True
            assignment = _ASSIGNMENT.match(words[0].text)
            self._arithmetic((assignment and assignment[1]) or "")
            words = words[1:]
        if not words:
            return
        for _, context in self._marks(words[0].text):
            context.is_command = True
        names = list(map(_program, words))
        if names[0] == "let" or (names[0] in ("declare", "typeset", "local") and "-i" in names):
            self._arithmetic(" ".join(word.text for word in words))
        elif names[0] not in ("[", "test", "echo", "grep"):
            for n, name in enumerate(names):
                if name in _COMPARISONS and 0 < n < len(words) - 1 and self._has_comparisons:
                    self._arithmetic(f"{words[n - 1].text} {words[n + 1].text}")
                elif runner := code.runner_of(name):
                    self._known_program(runner, words, n, command)
            for word in words[1:] if names[0] != "printf" else []:
                self._any_argument(names[0], word.text)

    def _known_program(
        self, runner: code.Runner, words: list[Word], n: int, command: Command
    ) -> None:
        """Find the code of the program that word `n` names."""
        *outer, name = map(_program, words[: n + 1])
        if name in ("eval", "trap", "alias") and set(outer) - {"command", "builtin"}:
            return
        # After an unknown program the name may be a mere argument, and so may a path after it.
        is_run = not outer or (outer[0] in _RUN_THEIR_ARGUMENTS and not _has_script(words[:n]))
        found = runner.code_in(words[n + 1 :])
        if found and runner is code.SHELL and _DROP_VARIABLES.isdisjoint(outer):
            self._nested_shell(name, found[0])
            return
        if found is None and is_run and "xargs" not in outer and not runner.operands.stop:
            self._code(name, runner, _standard_input(command))
        if found and (is_run or not all(_LIKE_A_PATH.fullmatch(word.text) for word in found)):
            for parts in [found] if runner.is_shell else ([word] for word in found):
                self._code(name, runner, parts)
        for word in words[n:] if name.endswith("awk") else []:
            for _, context in self._marks(word.text if _AWK_VARIABLE.match(word.text) else ""):
                context.rules.append(rules.IN_AWK_VARIABLE)

    def _any_argument(self, program: str, text: str) -> None:
        """Give a rule to each mark that has none yet, if the text around it is written as code."""
        for at, context in self._marks(text):
            is_open = context.is_quoted and not (context.rules or context.is_nested)
            if is_open and code.LIKE_CODE.search(text[:at]):
                context.rules.append(rules.in_program(program, text, at, _BY_VARIABLE))

    def _arithmetic(self, text: str) -> None:
        for at, context in self._marks(text):
            context.rules.append(rules.in_arithmetic(text[:at]))

    def _code(self, program: str, runner: code.Runner, words: list[Word]) -> None:
        """Give a rule to each mark in words that become a program's code."""
        text = " ".join(word.text for word in words)
        remedy = runner.remedy.replace("PROGRAM", program)
        self._substitutions(program, words)
        for at, context in self._marks(text):
            context.in_other_language |= not runner.is_shell and program != "printf"
            if len(text) == 1 and program != "eval":
                continue  # In `ssh host {}` or `sed {} file` the value is the code, as was asked.
            if runner.is_shell:
                context.rules.append(rules.in_shell_text(f"code for {program}", remedy))
            else:
                context.rules.append(rules.in_program(program, text, at, remedy))
                context.takes_one_word = True
        if runner.is_shell:
            with suppress(FarmError):  # The code may be for another kind of shell.
                for mark, inner in find_contexts(text).items():
                    for _, context in self._marks(mark):
                        context.rules += inner.rules
                        context.in_other_language |= inner.in_other_language

    def _substitutions(self, program: str, words: list[Word]) -> None:
        """Give a rule to the marks in substitutions, such as $(basename {}), that yield code."""
        where = f"a substitution whose output is code for {program}"
        for word in words:
            for _, context in self._marks("".join(set(word.source).difference(word.text))):
                context.rules.append(rules.in_shell_text(where, "Put that code in single quotes."))

    def _nested_shell(self, program: str, script: Word) -> None:
        """Requote the marks in a nested shell, which inherits the variables with the values."""
        self._substitutions(program, [script])
        if MARK.fullmatch(script.text) or not MARK.search(script.text):
            return
        inner_contexts = find_contexts(script.text)
        for mark in self.contexts.keys() & set(script.text):
            outer = self.contexts.pop(mark)
            if inner := inner_contexts.get(mark):
                inner.layers += [single_quoted, *outer.layers]
                inner.rules += outer.rules
                inner.is_nested = True
                self.contexts[mark] = inner


def _program(word: Word) -> str:
    if variable := _PROGRAM_VARIABLE.match(word.source):
        return "sh" if variable[1] == "SHELL" else variable[1].lower()
    return os.path.basename(word.text).removesuffix(".exe")


def _has_script(words: list[Word]) -> bool:
    return any(word.text.startswith("./") or is_script(word.text, b"") for word in words)


def _standard_input(command: Command) -> list[Word]:
    """Return the part of a command's input that is written in the template."""
    if command.inputs or not command.piped_from:
        return command.inputs
    words = [word for word in command.piped_from.words if word.source not in KEYWORDS]
    program = words[0].text if words else ""
    if program in ("echo", "printf"):
        return [word for word in words[1:] if not re.fullmatch(r"-[neE]+|%s(\\n)?", word.text)]
    return _standard_input(command.piped_from) if program in ("cat", "tee") else []
