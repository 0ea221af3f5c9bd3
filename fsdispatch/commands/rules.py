"""Says which values may go into each position in code: only those that cannot change that code."""

import re
from typing import NamedTuple


class Rule(NamedTuple):
    """Says which values one position in some code can take."""

    where: str
    pattern: str  # A value must match all of this regular expression.
    allowed: str  # This says the same in words.
    remedy: str  # `{}` in it stands for the placeholder.
    is_in_string: bool = False


def in_shell_text(where: str, remedy: str) -> Rule:
    return Rule(where, r"[\w./:,+=@%-]+", "a number, or a plain name or path", remedy)


def in_here_document(end: str, before: str, after: str) -> Rule:
    """Return the rule for a value between two texts on a line, which must not become `end`."""
    rule = in_shell_text("a here-document", "Pipe it in, as in printf '%s\\n' {} | program.")
    if ending := re.fullmatch(f"{re.escape(before)}(.+){re.escape(after)}", end):
        pattern = f"(?!{re.escape(ending[1])}$){rule.pattern}"
        return rule._replace(pattern=pattern, allowed=f"{rule.allowed} other than {ending[1]}")
    return rule


def in_arithmetic(before: str) -> Rule:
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
    return Rule("shell arithmetic", pattern, allowed, remedy)


def in_parameter(before: str) -> Rule:
    """Return the rule within `${...}`, where `before` is the text from the brace to the value."""
    if re.match(r"[#!]?\w+(\[[^]]*$|(\[.*\])?:(?![-=+?]))", before):  # It is an index or offset.
        return in_arithmetic(before)
    remedy = 'Set a variable first, as in v={}; echo "${OTHER:-$v}".'
    if re.match(r"\w+:?[-=+?]", before):
        return in_shell_text("${...}", remedy)
    return Rule("${...}", r"[\w.][\w.-]*", "a number or a plain name", remedy)


IN_BRACE_RANGE = Rule(
    "a brace range", r"-?[0-9]+|[a-zA-Z]", "a whole number or a letter", "Use $(seq ...) instead."
)
IN_AWK_VARIABLE = Rule(
    "a variable of awk",
    r"[^\\\n]*",  # awk reads escapes there, as it does in a string.
    "one line with no backslash",
    """Pass it in the environment, as in V={} awk '{ print ENVIRON["V"] }'.""",
)

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# These match the parts of a program that are text to it. A quote in a comment begins no string.
_STRING = r"""(?<!\S)#[^\n]*|(?P<quote>["'`])(?:\\.|(?!(?P=quote))[^\\])*(?P=quote)"""
_PATTERN = (
    r"(?<![a-zA-Z_$@%.])(?:s|y|tr)(?P<delimiter>[/|#,:@!%+~=;])"
    r"(?:(?:\\.|(?!(?P=delimiter))[^\\\n])*(?P=delimiter)){2}"
    r"|(?<![\w)\]])(?<![\d)\]] )(?P<slash>/)(?![ /])(?:\\.|[^\\/\n])*/"
)
_SED_TEXT = r"[aicrw](?:\\\n?| )[^\n]*"
_RUNS_STRINGS = re.compile(r"`|\b(?:system2?|popen|subprocess|shell|eval|exec\w*|qx|getline)\b")


def in_program(language: str, code: str, at: int, remedy: str) -> Rule:
    """Return the rule for the value that stands at this offset in a language's code."""
    where, before, after = f"code for {language}", code[:at], code[at + 1 :]
    if language == "printf":
        return Rule("the format of printf", r"[^%\\]*", "text without % or \\", remedy)
    is_sed = language in ("sed", "gsed")
    texts = _SED_TEXT if is_sed else _STRING
    if is_sed or re.search("awk|perl|ruby|node", language) or re.match("s[/|#,]", code):
        texts += f"|{_PATTERN}"
    for text in re.finditer(texts, code, re.DOTALL):
        if text.start() < at < text.end():
            ends = text.groupdict()
            signs = [sign for sign in "._-/:,=" if sign not in ends.values()]
            signs += ["+"] * bool(ends.get("quote"))
            space = "" if _RUNS_STRINGS.search(code) else " "
            pattern = rf"[\w{space}{re.escape(''.join(signs))}]*|[-+]?{_NUMBER}"
            allowed = f"text of letters, digits{space and ', spaces'} and {' '.join(signs)}"
            return Rule(where, pattern, allowed, remedy, is_in_string=bool(ends.get("quote")))
    if is_sed:  # There every letter is a command.
        return Rule(where, r"\d+", "a line number", remedy)
    if re.search(r"[\w.]$", before):
        sign = "[-+]?" if re.search(r"\d[eE]$", before) else ""
        return Rule(where, rf"\w+|{sign}{_NUMBER}", "a number or a plain name", remedy)
    sign, number = "[-+]?", "a number"
    # In SQL `1--2` begins a comment, in R `x<-2` assigns, and nearly everywhere `-2**2` is -4.
    joins_a_sign = r"(?<!<)-$|<$" if language in ("R", "Rscript") else r"-$"
    if re.search(joins_a_sign, before) or re.match(r" *(\*\*|\^)", after):
        sign, number, remedy = "", "a number with no sign", f"Write ({{}}) for one. {remedy}"
    if re.search("awk|perl|ruby|node|python|pypy|php", language):  # There 010 is not ten.
        sign, number = sign + r"(?!0\d)", number + " that has no leading zero"
    return Rule(where, rf"{sign}{_NUMBER}|[^\W\d]\w*", f"a plain name or {number}", remedy)
