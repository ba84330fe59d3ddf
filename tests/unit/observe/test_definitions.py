"""One function, parsed alone, says the same of its lines as the whole file does."""

import ast
import contextlib
import inspect

import pytest

from hangdoctor.observe.files import syntax
from hangdoctor.observe.files.definitions import SourceFile

AWKWARD = '''
import time

@decorated(
    width,
)
async def first(
    items,
):
    text = """
def inside_a_string(x):
at the margin
"""
# a comment at the margin
    for item in items:
        total = item.size + \\
carried
    def inner():
        nonlocal total
        while total:
            total -= step.size
    return [inner() for _ in items]

class Second:
\tlimit = top
\t@property
\tdef method(self):
\t\treturn self.limit
\tdef short(self): return self.other

if __name__ == "__main__":
    while running:
        time.sleep(pause)
'''


@pytest.mark.parametrize("text", [AWKWARD, AWKWARD.replace("\n", "\r\n"), inspect.getsource(contextlib.ExitStack)])
def test_every_line(text):
    whole, file = ast.parse(text), SourceFile(text)
    for line in range(1, text.count("\n") + 1):
        assert syntax.names_at_line(file.around(line), line) == syntax.names_at_line(whole, line), line
        if used := syntax.names_of_function(whole, line):
            assert syntax.names_of_function(file.starting_at(line), line) == used, line


def test_the_rest_of_the_file_is_not_parsed():
    file = SourceFile("def work():\n    step.run()\n\nthe syntax of a later Python\n")
    assert syntax.names_at_line(file.around(2), 2).variables == {"step"}
    assert syntax.names_of_function(file.starting_at(1), 1).attributes == {"run"}
