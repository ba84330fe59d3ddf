"""A command line's shape: its program, its script and the names of its options."""

import functools
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from hangdoctor.formats.code_lines import is_round
from hangdoctor.formats.logs.log_shapes import CUT
from hangdoctor.knowledge.libraries import AnyOf
from hangdoctor.knowledge.vocabulary import listed
from hangdoctor.model import GpuHolder, Process
from hangdoctor.postable.cutting import Matches, cut_down
from hangdoctor.postable.names import Names
from hangdoctor.report.wording.names import NAME_LENGTH

_PROGRAM = re.compile(r"[\w.+/\\:~-]{1,300}")
_INTERPRETER = re.compile(r"(?:.*[/\\])?(?:python|pypy|(?:ba|da|z)?sh)[\d.]*t?(?:\.exe)?")
_LAUNCHER = AnyOf(lambda library: library.processes.launchers)
_SCRIPT = re.compile(r"[\w.+/\\:~-]{1,300}\.(?:py|sh)")
_INLINE_OPTION = re.compile(r"-[a-zA-Z]*c")
_MODULE = re.compile(r"[A-Za-z_][\w.]{0,120}")
_LONG_OPTION = re.compile(r"(--[a-z][a-z\d_.-]{0,60})(?:=(.*))?", re.S)
# A value may follow a short option with no space, as in `-psecret`.
_SHORT_OPTION = re.compile(r"(-(?:np|[A-Za-z]))(.*)", re.S)
# As Hydra and `env` take them. A key in base64 may end in `=` too, but no value follows that.
_ASSIGNMENT = re.compile(r"([+~]{0,2}[a-z_]+\d?(?:[./_-][a-z_]+\d?)*|[A-Z]+\d?(?:_[A-Z]+\d?)*)=([^=].*)", re.S)
_COUNTING_OPTION = re.compile(
    r"(?<![a-z])(?:rank|port|nnodes|nodes|node|size|steps|epochs|workers|timeout|len|length)$"
)
_COUNT = re.compile(r"\d{1,7}(?::\d{1,4})?")
# The analysis looks for these in a command, beside the patterns of the role rows.
_READ_WORDS = re.compile(r"multiprocessing\.forkserver|mps-server")


class Commands:
    def __init__(self, names: Names, patterns: Sequence[re.Pattern[str]]) -> None:
        self._names, self._patterns, self._matches = names, [*patterns, _READ_WORDS], Matches()
        self._arguments_of = functools.cache(lambda words: tuple(self._arguments(words)))

    def _title(self, word: str, is_python: bool) -> str:
        """Return a program's name or path. A Python process may have set its title to any text."""
        is_a_title = is_python and not (_INTERPRETER.fullmatch(word) or word.startswith("/"))
        return word if _PROGRAM.fullmatch(word) and not is_a_title else self._names.name(word)

    def program(self, name: str, owner: Process | GpuHolder) -> str:
        if isinstance(owner, GpuHolder):
            # The driver lists any user's processes, with their folders and sometimes their arguments.
            return self._title(re.split(r"[/\\]", name.partition(" ")[0])[-1], is_python=False)
        title = "".join(owner.command[:1])
        if len(name) == NAME_LENGTH and title.startswith(name):
            # The kernel's name stays the start of the title, by which a report finds the whole of that.
            return self._title(title, bool(owner.python))[:NAME_LENGTH]
        return self._title(name, bool(owner.python))

    def command(self, words: tuple[str, ...], process: Process) -> tuple[str, ...]:
        return (self._title(words[0], bool(process.python)), *self._arguments_of(words))

    def _value(self, value: str, option: str) -> str:
        is_count = _COUNTING_OPTION.search(option) and _COUNT.fullmatch(value)
        is_choice = not value or value.lower() in listed("choices")
        if is_count or is_choice or is_round(value):
            return value
        wording = self._matches.wording_in(value, self._patterns)
        return cut_down(value, wording) if wording else CUT

    def _argument(self, word: str, before: str) -> str:
        if found := _LONG_OPTION.fullmatch(word) or _ASSIGNMENT.fullmatch(word):
            return word if found[2] is None else f"{found[1]}={self._value(found[2], found[1])}"
        if found := _SHORT_OPTION.fullmatch(word):
            return found[1] + self._value(found[2], found[1])
        if word in ("-", "--"):
            return word
        return self._value(word, before if before.startswith("--") else "")

    def _arguments(self, words: tuple[str, ...]) -> Iterator[str]:
        """Yield the words after the program. Once the script is named, all that follows is the script's own."""
        runner: str | None = words[0]
        for before, word in pairwise(words):
            if runner is not None and _names_code(word, before, runner):
                yield word
                runner = word if _INTERPRETER.fullmatch(word) or _is_launcher(word) else None
            else:
                yield self._argument(word, before)
                is_inline = word == "-" or _INLINE_OPTION.fullmatch(before)
                if is_inline and _INTERPRETER.fullmatch(runner or ""):
                    runner = None


def _is_launcher(word: str) -> bool:
    return bool(_LAUNCHER.fullmatch(word.rpartition("/")[2]))


def _names_code(word: str, before: str, runner: str) -> bool:
    """Return whether a word is the script, module or further program that `runner` is to start."""
    is_interpreted = bool(_INTERPRETER.fullmatch(runner))
    if word.startswith("-") or (is_interpreted and _INLINE_OPTION.fullmatch(before)):
        return False
    if before == "-m":
        return (is_interpreted or _is_launcher(runner)) and bool(_MODULE.fullmatch(word))
    if is_interpreted:
        return bool(_PROGRAM.fullmatch(word))
    return bool(_SCRIPT.fullmatch(word) or _INTERPRETER.fullmatch(word) or _is_launcher(word))
