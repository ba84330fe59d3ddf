"""Reads text that is nothing but `py-spy dump`'s output, exactly as it was printed.

Such text needs none of the repairs in `formats/paste`, and the thousands of ranks of a large job share a few stacks.
So each distinct stack is parsed once, and not line by line for each rank.
"""

import functools
import re

from hangdoctor.formats.stacks.dumps import MOST_FRAMES, Dump, DumpedThread
from hangdoctor.formats.stacks.stack_lines import FrameLine, classify, spy_thread

# Printable ASCII, less the signs with which HTML's and Markdown's escapes and a lost colour code begin.
_PLAIN = r"[ -%'-Z\]-~]"
_PROCESS = re.compile(
    rf"Process (\d{{1,8}}): ({_PLAIN}{{1,3900}})\nPython v(\d[\w.+]{{1,16}}) \({_PLAIN}+\)\n"
    r"(?:Parent Process (\d{1,8})\n)?\n*"
)
_THREAD = re.compile(
    r'Thread (\d{1,18}|0x[0-9A-F]{1,16}) \((active|idle)(\+gil)?\)(?:: "([\w ().:-]{1,200})")?\n((?:    .*\n)+)\n*'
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
    return tuple(frames[:MOST_FRAMES])


def read_clean_dumps(text: str) -> list[Dump]:
    """Return the dumps in the text, or none if it holds anything else."""
    if not text.startswith(("Process ", "Thread ")):
        return []
    text = text.replace("\r\n", "\n")
    dumps: list[Dump] = []
    position = 0
    while position < len(text):
        if match := _PROCESS.match(text, position):
            pid, command, python, parent = match.groups()
            dumps.append(Dump(int(pid), command.strip(), int(parent) if parent else None, python))
        elif (match := _THREAD.match(text, position)) and (frames := _frames(match[5])):
            header = spy_thread(*match.groups()[:4])
            if not dumps or not dumps[-1].can_take(header):
                dumps.append(Dump())
            dumps[-1].add(DumpedThread(header, list(frames)))
        else:
            return []
        position = match.end()
    return [dump for dump in dumps if dump.threads]
