"""Reads text that is nothing but `py-spy dump`'s output, exactly as it was printed.

Such text needs none of the repairs in `formats/paste`, and the thousands of ranks of a large job share a few stacks.
So each distinct stack is parsed once, and not line by line for each rank.
"""

import functools
import re

from hangdoctor.formats.stacks.dumps import DumpReader
from hangdoctor.formats.stacks.stack_lines import FrameLine, classify

# Printable ASCII, less the signs with which HTML's and Markdown's escapes and a lost colour code begin.
_PLAIN = r"[ -%'-Z\]-~]"
_SECTION = re.compile(
    rf"(?P<process>Process \d{{1,8}}: {_PLAIN}+\nPython v\d[\w.+]{{1,16}} \({_PLAIN}+\)\n"
    r"(?:Parent Process \d{1,8}\n)?)\n*"
    r'|(?P<thread>Thread (?:\d{1,18}|0x[0-9A-F]{1,16}) \((?:active|idle)(?:\+gil)?\)(?:: "[\w ().:-]{1,200}")?)\n'
    r"(?P<stack>(?:    .*\n)+)\n*"
)
_FRAME = re.compile(
    r"    (?:[\w.<>]{1,200} \((?:[\w./+-]{1,400}\.py|<[\w .]{1,80}>):\d{1,7}\)"
    r"|[\w:~.]{1,300} \([\w./+-]{1,120}\.so[\d.]{0,24}\))",
    re.ASCII,
)


@functools.lru_cache(maxsize=256)
def _frames(stack: str) -> tuple[FrameLine, ...]:
    """Return the frames on a thread's indented lines, or none if any of the lines is something else."""
    frames = []
    for line in stack.split("\n")[:-1]:
        frame = classify(line.strip()) if _FRAME.fullmatch(line) else None
        if not isinstance(frame, FrameLine):
            return ()
        frames.append(frame)
    return tuple(frames)


def read_clean_dumps(text: str) -> DumpReader | None:
    """Return a reader that has taken the whole text, or None if the text holds anything else or has no thread."""
    if not text.startswith(("Process ", "Thread ")):
        return None
    text = text.replace("\r\n", "\n")
    reader, position = DumpReader(), 0
    while position < len(text):
        section = _SECTION.match(text, position)
        if not section:
            return None
        if section["process"]:
            for line in section["process"].splitlines():
                reader.feed(line)
        elif frames := _frames(section["stack"]):
            reader.feed(section["thread"])
            reader.add_stack(frames)
        else:
            return None
        position = section.end()
    return reader if reader.forms else None
