"""Decides which arguments of a program are code."""

import re
from typing import NamedTuple

from fsdispatch.commands.scanner import Word
from fsdispatch.commands.scripts import POSIX_SHELLS

# This matches text that is code whichever program gets it, up to a value in that text: a call, an
# object, a comparison with a string, or a substitution.
LIKE_CODE = re.compile(
    r"""(?:\w\([^)]*|\{[^}]*[\s"':][^}]*|[=~] *(["'])(?:(?!\1).)*)\Z"""
    r"|\As([/|#,])(?:(?!\2).)*(?:\2(?:(?!\2).)*)?\Z",
    re.DOTALL,
)
_FILE_OPTION = re.compile(r"-[a-zA-Z]*f$|-f|--(from-)?file")
_JQ_PAIR = "--(arg|argjson|slurpfile|rawfile)"  # Each takes a name and a value.


class Runner(NamedTuple):
    """Describes programs that take code in the same way. Its names and options are patterns."""

    names: str
    remedy: str
    code_option: str = "(?!)"  # The code follows, in the same word or in the next.
    valued_option: str = "(?!)"  # The next word is this option's value.
    # These operands are code, unless an option gave some. Where the range is empty, a script and
    # its own arguments begin there.
    operands: slice = slice(0, 0)
    is_shell: bool = False

    def code_in(self, arguments: list[Word]) -> list[Word] | None:
        """Return the code among the arguments, or None if standard input may hold it."""
        found: list[Word] = []
        is_code_next, has_file, values, operands = False, False, 0, 0
        for at, word in enumerate(arguments):
            if option := re.match(self.code_option, word.text):
                is_code_next, values = option[0] == word.text, 0
                found += [] if is_code_next else [word._replace(text=word.text[option.end() :])]
            elif word.text == "-" and self.operands == slice(0, 0):
                break
            elif re.match(r"-|\+o|$", word.text):
                has_file = has_file or bool(_FILE_OPTION.match(word.text))
                values = bool(re.fullmatch(self.valued_option, word.text))
                values += bool(re.fullmatch(_JQ_PAIR, word.text))
            elif values:
                values -= 1
            elif is_code_next:
                found.append(word)
                is_code_next = False
            elif (operands := operands + 1) > self.operands.start:
                if found or (has_file and self.operands.stop):
                    return found
                return arguments[at:][: self.operands.stop]
        return found or None


_AS_ARGUMENT = """Pass it as an argument, as in sh -c 'program "$1"' sh {}."""
_AS_PARAMETER = "Use a script that binds it as a parameter, and pass that {}."
_TO_COMMAND = r"-[a-z]*c[a-z]*$|--?[cC]ommand(=|$)"
_ALL, _FIRST, _ALL_BUT_FIRST, _NONE = slice(0, None), slice(0, 1), slice(1, None), slice(1, 0)
SHELL = Runner("|".join(POSIX_SHELLS), _AS_ARGUMENT, _TO_COMMAND, r"[-+]\w*[oO]", is_shell=True)
_RUNNERS = [
    SHELL,
    SHELL._replace(names="t?csh|fish|pwsh"),
    SHELL._replace(names="su|runuser|flock|script", valued_option="-.*", operands=_NONE),
    Runner("sbatch", "Put it in a script, and pass that {}.", "--wrap(=|$)", "-.*", is_shell=True),
    Runner("eval|trap|alias|watch", "Write it without PROGRAM.", operands=_ALL, is_shell=True),
    Runner(
        "ssh",
        "Pipe it in, as in printf '%s\\0' {} | ssh HOST xargs -0 program.",
        valued_option=r"-[46AaCfNnqTtvXx]*[BbcDEeFIiJLlmOopQRSWw]",
        operands=_ALL_BUT_FIRST,
        is_shell=True,
    ),
    Runner(
        r"(python|pypy|perl|ruby|php|lua)[\d.]*|node(js)?|R(script)?|julia|luajit|octave(-cli)?"
        "|matlab|gnuplot|bc",
        "Pass it as an argument or in a variable, as in V={} PROGRAM ..., for the code to read.",
        code_option=r"-(batch|r|p)$|-[a-dilnpqstuvwBEIOPSTW\d]*[ceE]|--(eval|print)(=|$)",
        valued_option="-[WXIJLdlt]|--(require|import|input-type|threads|procs)",
    ),
    Runner(
        "[gmn]?awk|g?sed",
        """Pass it in a variable, as in V={} awk '{ print ENVIRON["V"] }' or """
        "V={} perl -pe 's/old/$ENV{V}/'. For a path in sed, write s|old|{}|.",
        code_option="-[nrsuzE]*e|--(expression|source)(=|$)",
        valued_option="-[vFfl]|--(assign|field-separator|file)",
        operands=_FIRST,
    ),
    Runner(
        "jq|gojq|yq",
        "Pass it as an argument, as in jq --arg v {} '.name == $v'.",
        valued_option=f"-L|--indent|{_JQ_PAIR}",
        operands=_FIRST,
    ),
    Runner("printf", "Write printf '%s\\n' {}.", valued_option="-v", operands=_FIRST),
    Runner("psql|mysql|mariadb", _AS_PARAMETER, r"-\w*[ce]$|--(command|execute)=?", "-.*", _NONE),
    Runner(
        "sqlite3|duckdb",
        _AS_PARAMETER,
        code_option="--?(cmd|c|s)$",
        valued_option="--?(init|separator|newline|nullvalue|vfs)",
        operands=_ALL_BUT_FIRST,
    ),
]


def runner_of(program: str) -> Runner | None:
    return next((each for each in _RUNNERS if re.fullmatch(each.names, program)), None)
