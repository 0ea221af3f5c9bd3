"""Knows which arguments of common programs are code, and which values may go into code.

There is one rule: a value is filled in only if it cannot change the code around it.
"""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from fsdispatch.commands.scripts import POSIX_SHELLS


class Rule(NamedTuple):
    """The values that one position in some code can take. `{}` in the remedy is the placeholder."""

    where: str
    allows: Callable[[str], object]
    allowed: str
    remedy: str
    is_in_string: bool = False


def _rule(where: str, pattern: str, allowed: str, remedy: str) -> Rule:
    return Rule(where, re.compile(pattern).fullmatch, allowed, remedy)


def word_rule(where: str, remedy: str) -> Rule:
    """Return the rule for text that a shell will split into words and expand."""
    return _rule(where, r"[\w./:,+=@%-]+", "a number, or a plain name or path", remedy)


def arithmetic_rule(before: str) -> Rule:
    """Return the rule for shell arithmetic, where `before` is the code up to the value."""
    if re.search(r"(\d#|\b0[xX])$", before):
        pattern, allowed = r"[0-9a-fA-F]{1,18}", "digits"
    elif re.search(r"\w$", before):
        pattern, allowed = r"[0-9]{1,18}", "digits"
    else:
        sign = "" if re.search(r"[^\W\d]\w*-$", before) else "-?"  # `n--1` would decrement n.
        pattern = rf"0|{sign}[1-9][0-9]{{0,17}}"
        allowed = "a whole number with no leading zero (010 is octal there, and a name a variable)"
    remedy = "Write 10#{} for numbers with leading zeros, and compute with fractions in awk."
    return _rule("shell arithmetic", pattern, allowed, remedy)


BRACE_RANGE = _rule(
    "a brace range",
    r"-?[0-9]+|[a-zA-Z]",
    "a whole number or a letter",
    "Use $(seq ...) for others.",
)


def parameter_rule(before: str) -> Rule:
    """Return the rule within `${...}`, where `before` is the text from the brace to the value."""
    if re.match(r"[#!]?\w+(\[[^]]*$|(\[.*\])?:(?![-=+?]))", before):  # It is an index or offset.
        return arithmetic_rule(before)
    remedy = 'Set a variable first, as in v={}; echo "${OTHER:-$v}".'
    if re.match(r"\w+:?[-=+?]", before):
        return word_rule("${...}", remedy)
    return _rule("${...}", r"[\w.][\w.-]*", "a number or a plain name", remedy)


def here_document_rules(end: str, line: str, mark: str) -> list[Rule]:
    remedy = "Pipe it in, as in printf '%s\\n' {} | program."
    rule = word_rule("a here-document", remedy)
    does_not_end_it = rule._replace(
        allows=lambda value: line.replace(mark, value).lstrip("\t") != end,
        allowed="a word that does not end it",
    )
    return [rule, does_not_end_it]


_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_STRING = r"""(?P<quote>["'`])(?:\\.|(?!(?P=quote))[^\\])*(?P=quote)"""
_PATTERN = (
    r"(?<![a-zA-Z_$@%.])(?:s|y|tr)(?P<delimiter>[/|#,:@!%+~=;])"
    r"(?:(?:\\.|(?!(?P=delimiter))[^\\\n])*(?P=delimiter)){2}"
    r"|(?<![\w)\]])(?<![\d)\]] )/(?![ /])(?:\\.|[^\\/\n])*/"
)
_COMMENT = r"(?P<comment>(?<!\S)#[^\n]*)"
# These match the parts of a program that are text to it, by the kind of language.
_LITERALS = {
    "strings": f"{_COMMENT}|{_STRING}",
    "patterns": f"{_COMMENT}|{_STRING}|{_PATTERN}",
    "sed": rf"{_PATTERN}|[aicrw](?:\\\n?| )[^\n]*",
}
_RUNS_STRINGS = re.compile(r"`|\b(?:system2?|popen|subprocess|shell|eval|exec\w*|qx|getline)\b")
_JQ_PAIRS = ("--arg", "--argjson", "--slurpfile", "--rawfile")  # Each takes a name and a value.


class Language(NamedTuple):
    """How a program is given code. Each text but the remedy is a regular expression."""

    programs: str
    kind: Literal["shell", "strings", "patterns", "sed", "format"]
    remedy: str
    code_option: str = "(?!)"  # The code follows, in the same word or in the next.
    file_option: str = "(?!)"  # The code is in a file.
    valued_option: str = "(?!)"  # The next word is this option's value.
    operands: slice = slice(0, 0)  # These are code if no option gave any.
    has_script: bool = False  # The first operand is a script or command, and the rest are its own.
    has_octal: bool = False

    def find_code(self, arguments: Sequence[str]) -> list[tuple[int, int]] | None:
        """Return the index of each argument that holds code, and the offset where that begins.

        None means that the program reads its code from standard input.
        """
        found: list[tuple[int, int]] = []
        operands: list[int] = []
        has_file, at = False, 0
        while at < len(arguments):
            word = arguments[at]
            has_file = has_file or bool(re.fullmatch(self.file_option, word))
            if option := re.match(self.code_option, word):
                at += option[0] == word
                found.append((at, 0 if option[0] == word else option.end()))
            elif re.fullmatch(self.valued_option, word):
                at += 2 if word in _JQ_PAIRS else 1
            elif word == "-" and self.has_script:
                break
            elif word == "--" or not word.startswith("-"):
                is_last = self.has_script and len(operands) >= self.operands.start
                if word == "--" or is_last:
                    operands += range(at + (word == "--"), len(arguments))
                    break
                operands.append(at)
            at += 1
        if not (found or has_file):
            found = [(at, 0) for at in operands[self.operands]]
        if not (found or has_file or (self.has_script and operands[self.operands.start :])):
            return None
        return [(at, offset) for at, offset in found if at < len(arguments)]

    def rule(self, program: str, code: str, at: int) -> Rule:
        """Return the rule for the value that stands at this offset in the code."""
        where, remedy = f"code for {program}", self.remedy.replace("PROGRAM", program)
        if self.kind == "shell":
            return word_rule(where, remedy)
        if self.kind == "format":
            return _rule(f"the format of {program}", r"[^%\\]*", "text without % or \\", remedy)
        literals = re.finditer(_LITERALS[self.kind], code, re.DOTALL)
        if literal := next((each for each in literals if each.start() < at < each.end()), None):
            parts = literal.groupdict()
            punctuation = "._-/:,=" + " " * (not _RUNS_STRINGS.search(code))
            if parts.get("quote"):
                punctuation += "+"
            elif parts.get("delimiter") or literal[0].startswith("/"):
                punctuation = punctuation.replace(parts["delimiter"] or "/", "")
            rule = _rule(
                where,
                rf"[\w{re.escape(punctuation)}]*|[-+]?{_NUMBER}",
                f"text of letters, digits{', spaces' * (' ' in punctuation)} "
                f"and {' '.join(punctuation.replace(' ', ''))}",
                remedy,
            )
            return rule._replace(is_in_string=bool(parts.get("quote")))
        if self.kind == "sed":  # There every letter is a command.
            return _rule(where, r"\d+", "a line number", remedy)
        before, after = code[:at], code[at + 1 :]
        if re.search(r"[\w.]$", before):
            sign = "[-+]?" if re.search(r"\d[eE]$", before) else ""
            return _rule(where, rf"\w+|{sign}{_NUMBER}", "a number or a plain name", remedy)
        # In SQL `1--2` begins a comment, in R `x<-2` assigns, and nearly everywhere `-2**2` is -4.
        joins_a_sign = r"(?<!<)-$|<$" if program in ("R", "Rscript") else r"-$"
        if re.search(joins_a_sign, before) or re.match(r" *(\*\*|\^)", after):
            sign, number, remedy = "", "a number with no sign", f"Write ({{}}) for one. {remedy}"
        else:
            sign, number = "[-+]?", "a number"
        if self.has_octal:
            sign, number = sign + r"(?!0\d)", number + " that has no leading zero"
        return _rule(where, rf"{sign}{_NUMBER}|[^\W\d]\w*", f"a plain name or {number}", remedy)


_BY_VARIABLE = "Pass it in a variable, as in V={} PROGRAM ..., and have the code read V."
SHELL = Language(
    "|".join(sorted(POSIX_SHELLS)),
    "shell",
    """Pass it as an argument, as in sh -c 'program "$1"' sh {}.""",
    valued_option=r"[-+]\w*[oO]",
    has_script=True,
)
LANGUAGES = [
    SHELL,
    Language("t?csh|fish|pwsh", "shell", SHELL.remedy, r"-(?i:[a-z]?c|command)$", has_script=True),
    Language("su|runuser|flock|script", "shell", SHELL.remedy, r"-[a-z]?c$|--command(=|$)", ".*"),
    Language(
        "sbatch",
        "shell",
        "Put the code in a script, and pass that {}.",
        "--wrap(=|$)",
        has_script=True,
    ),
    Language(
        "eval|trap|alias|watch",
        "shell",
        "Write the command without PROGRAM.",
        operands=slice(0, None),
        has_script=True,
    ),
    Language(
        "ssh",
        "shell",
        "Pipe it in, as in printf '%s\\0' {} | ssh HOST xargs -0 program.",
        valued_option=r"-[46AaCfNnqTtvXx]*[BbcDEeFIiJLlmOopQRSWw]",
        operands=slice(1, None),
        has_script=True,
    ),
    Language(
        "printf",
        "format",
        "Pass it as an argument, as in printf '%s\\n' {}.",
        valued_option="-v",
        operands=slice(0, 1),
        has_script=True,
    ),
    Language(
        r"(python|pypy)[\d.]*",
        "strings",
        "Pass it as an argument, as in PROGRAM -c 'import sys; print(sys.argv[1])' {}.",
        code_option="-[bBdEiIOPqsSuv]*c",
        valued_option="-[WX]",
        has_script=True,
        has_octal=True,
    ),
    Language(
        r"(perl|ruby)[\d.]*",
        "patterns",
        _BY_VARIABLE,
        code_option=r"-[acilnpstTwW\d]*[eE]",
        valued_option="-[Ir]",
        has_script=True,
        has_octal=True,
    ),
    Language(
        "node|nodejs",
        "patterns",
        _BY_VARIABLE,
        code_option="-(pe|e|p)$|--(eval|print)(=|$)",
        valued_option="-r|--require|--import|--input-type",
        has_script=True,
        has_octal=True,
    ),
    Language(
        r"php[\d.]*", "strings", _BY_VARIABLE, "-r", "-f", "-d", has_script=True, has_octal=True
    ),
    Language(
        r"Rscript|R|julia|lua[\d.]*|luajit|octave|octave-cli|matlab|gnuplot",
        "strings",
        _BY_VARIABLE,
        code_option="-[eE]$|--eval(=|$)|-(batch|r)$",
        file_option="-f|--file=.*",
        valued_option="-[tpJLl]|--threads|--procs",
        has_script=True,
    ),
    Language(
        "[gmn]?awk",
        "patterns",
        """Pass it in a variable, as in V={} awk '{ print ENVIRON["V"] }'.""",
        code_option="-e|--source(=|$)",
        file_option="-[fE].*|--file.*",
        valued_option="-[vFfEil]|--assign|--field-separator|--file",
        operands=slice(0, 1),
        has_script=True,
        has_octal=True,
    ),
    Language(
        "g?sed",
        "sed",
        "For a path, choose another delimiter, as in s|old|{}|. "
        "For any text, use V={} perl -pe 's/old/$ENV{V}/'.",
        code_option="-[nrsuzE]*e|--expression(=|$)",
        file_option="-[nrsuzE]*f.*|--file.*",
        valued_option="-[nrsuzE]*[fl]|--file|",  # The empty word follows -i on macOS.
        operands=slice(0, 1),
    ),
    Language(
        "jq|gojq|yq",
        "strings",
        "Pass it as an argument, as in jq --arg v {} '.name == $v'.",
        file_option="-[a-zA-Z]*f|--from-file",
        valued_option="-L|--indent|" + "|".join(_JQ_PAIRS),
        operands=slice(0, 1),
    ),
    Language(
        "sqlite3|duckdb",
        "strings",
        "Use a script that binds it as a parameter, and pass that {}.",
        code_option="--?(cmd|c|s)$",
        valued_option="--?(init|separator|newline|nullvalue|vfs)",
        operands=slice(1, None),
    ),
    Language(
        "psql|mysql|mariadb",
        "strings",
        "Use a script that binds it as a parameter, and pass that {}.",
        code_option="-[AtqXNBs]*[ce]$|--(command|execute)(=|$)",
        file_option="-f|--file.*",
    ),
    Language("bc", "strings", "Give it a number."),
]


def language_of(program: str) -> Language | None:
    return next((each for each in LANGUAGES if re.fullmatch(each.programs, program)), None)
