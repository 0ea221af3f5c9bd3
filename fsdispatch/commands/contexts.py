"""Finds the context of each mark in a template: the quotes around it, and any code it is in."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from fsdispatch.commands import code
from fsdispatch.commands.code import Language
from fsdispatch.commands.scanner import MARK, Command, MarkContext, Scanner, Word, single_quoted
from fsdispatch.commands.scripts import is_script
from fsdispatch.errors import FarmError
from fsdispatch.system.shells import KEYWORDS, word_set

_PROGRAM_VARIABLE = re.compile(r'"?\$\{?(SHELL|BASH|PYTHON|PERL|AWK|SED)\d?\b(?!\}?/)')
_DROP_VARIABLES = word_set("sudo doas docker podman kubectl ssh -i --cleanenv")
_RUN_THEIR_ARGUMENTS = _DROP_VARIABLES | word_set(
    """env exec nice ionice nohup time timeout stdbuf taskset xargs find srun mpirun mpiexec
    sshpass apptainer singularity conda mamba micromamba pixi uv busybox"""
)
_COMPARISONS = word_set("-eq -ne -lt -le -gt -ge")
_LIKE_A_PATH = re.compile("[\\w./\ud800-\udbff-]*")
_ASSIGNMENT = re.compile(r"\w+(\[.*\])?\+?=", re.DOTALL)


def find_contexts(script: str) -> dict[str, MarkContext]:
    """Return each mark's context, unless it is escaped or in a comment. Raises FarmError."""
    return _Inspection(script).contexts


class _Inspection:
    def __init__(self, script: str) -> None:
        self._has_comparisons = "[[" in script
        scanner = Scanner(script)
        self.contexts = scanner.scan()
        for command in scanner.commands:
            self._inspect(command)

    def _in(self, text: Iterable[str]) -> list[MarkContext]:
        return [self.contexts[mark] for mark in text if mark in self.contexts]

    def _inspect(self, command: Command) -> None:
        words = command.words
        while words and (words[0].source in KEYWORDS or _ASSIGNMENT.match(words[0].source)):
            assignment = _ASSIGNMENT.match(words[0].text)
            for context in self._in(words[0].text):
                context.takes_one_word = True
            self._arithmetic((assignment and assignment[1]) or "")
            words = words[1:]
        while len(words) > 1 and words[0].text in ("command", "builtin"):
            words = words[1:]
        if not words:
            return
        for context in self._in(words[0].text):
            context.is_command = True
        names = list(map(_program, words))
        if names[0] == "let" or (names[0] in ("declare", "typeset", "local") and "-i" in names):
            self._arithmetic(" ".join(word.text for word in words))
        elif names[0] not in ("[", "test", "echo", "grep"):
            self._inspect_arguments(words, names, _standard_input(command))

    def _inspect_arguments(self, words: list[Word], names: list[str], stdin: list[Word]) -> None:
        for n, name in enumerate(names):
            rest = words[n + 1 :]
            if name in _COMPARISONS and n and rest and self._has_comparisons:
                self._arithmetic(f"{words[n - 1].text} {rest[0].text}")
            language = code.language_of(name)
            if not language or (n and name in ("eval", "trap", "alias")):
                continue
            if language is code.SHELL and (script := _shell_script(rest)):
                if _DROP_VARIABLES.isdisjoint(names[:n]):
                    self._nested_shell(name, script)
                else:
                    self._code(name, language, [script])
                return
            found = language.find_code([word.text for word in rest])
            parts = [Word(rest[at].source, rest[at].text[offset:]) for at, offset in found or []]
            # After an unknown program the name may be a mere argument, and so may a path after it.
            is_run = n == 0 or (names[0] in _RUN_THEIR_ARGUMENTS and not _runs_a_script(words[:n]))
            if is_run or not all(_LIKE_A_PATH.fullmatch(part.text) for part in parts):
                for each in [parts] if language.kind == "shell" else ([part] for part in parts):
                    self._code(name, language, each)
            if found is None and is_run and "xargs" not in names[:n]:
                self._code(name, language, stdin)

    def _arithmetic(self, text: str) -> None:
        for mark in MARK.finditer(text):
            for context in self._in(mark[0]):
                context.rules.append(code.arithmetic_rule(text[: mark.start()]))

    def _code(self, program: str, language: Language, words: list[Word]) -> None:
        """Give a rule to each mark in words that become a program's code."""
        text = " ".join(word.text for word in words)
        self._substitutions(program, words)
        for mark in MARK.finditer(text):
            for context in self._in(mark[0]):
                context.in_other_language |= language.kind not in ("shell", "format")
                # In `ssh host {}` or `sed {} file` the value is the code, as the user asked.
                if text != mark[0] or program == "eval":
                    context.rules.append(language.rule(program, text, mark.start()))
                    context.takes_one_word |= language.kind != "shell"
        if language.kind == "shell" and MARK.search(text):
            with suppress(FarmError):  # The code may be for another kind of shell.
                for each, inner in find_contexts(text).items():
                    for context in self._in(each):
                        context.rules += inner.rules
                        context.in_other_language |= inner.in_other_language

    def _substitutions(self, program: str, words: list[Word]) -> None:
        """Give a rule to the marks in substitutions, such as $(basename {}), that yield code."""
        where = f"a substitution whose output is code for {program}"
        for word in words:
            for context in self._in(set(word.source).difference(word.text)):
                context.rules.append(code.word_rule(where, "Put that code in single quotes."))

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


def _standard_input(command: Command) -> list[Word]:
    """Return the part of a command's input that is written in the template."""
    if command.inputs or not command.piped_from:
        return command.inputs
    words = [word for word in command.piped_from.words if word.source not in KEYWORDS]
    program = words[0].text if words else ""
    if program in ("echo", "printf"):
        return [word for word in words[1:] if not re.fullmatch(r"-[neE]+|%s(\\n)?", word.text)]
    return _standard_input(command.piped_from) if program in ("cat", "tee") else []


def _runs_a_script(words: list[Word]) -> bool:
    return any(word.text.startswith("./") or is_script(word.text, b"") for word in words)


def _shell_script(arguments: list[Word]) -> Word | None:
    """Return the argument that a shell runs because of -c."""
    has_c = takes_value = False
    for word in arguments:
        if takes_value:
            takes_value = False
        elif not word.text.startswith(("-", "+")):
            return word if has_c else None
        elif not word.text.startswith("--"):
            has_c = has_c or "c" in word.text
            takes_value = "o" in word.text.lower()
    return None
