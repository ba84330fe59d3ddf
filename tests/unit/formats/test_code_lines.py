"""Source lines without their contents."""

import io
import tokenize
from pathlib import Path

import pytest

from hangdoctor.formats.code_lines import is_round, lone_line, without_contents
from hangdoctor.observe.files.sources import describe_lines
from tests.support.harness import JOBS


@pytest.mark.parametrize(
    ("line", "left"),
    [
        ('connect(host, "etl", \'a"b\')  # why', "connect(host, \"...\", '...')"),
        ('x = "#" + "" + rb"\\"" if y else None', 'x = "..." + "" + rb"..." if y else None'),
        ('say(f"{row["ann"]:>{width}} {{", 1)', 'say(f"...", 1)'),
        (
            "wait(86400, 0.25, 4096, 904417, 48.858372, 0xBEEF, layer1234)",
            "wait(86400, 0.25, 4096, ..., ..., ..., layer1234)",
        ),
        ('text = ask("""Dear', 'text = ask("..."'),
        ('Ann""", wait())', "..."),
        ("Dear Ann, {wait()}", "..."),
        ("!curl -u ann:pw", "..."),
    ],
)
def test_a_lone_line(line, left):
    assert lone_line(line) == left


def test_a_line_that_begins_inside_a_string_is_known_from_its_file():
    source = 'ask("""\nann@example.test\nInge""", wait())\nif a == "x # y" or \\\n   b == "Berg":  # why\n    go()\n'
    within, ending, guarded = describe_lines("a.py", source, {2, 3, 6})
    assert dict(within.excerpt)[2] == "" and dict(ending.excerpt)[3] == ", wait())"
    assert "Berg" not in lone_line(guarded.guard.text) and "why" not in guarded.guard.text


@pytest.mark.parametrize("path", sorted(JOBS.glob("*.py"))[::4], ids=lambda path: path.name)
def test_the_names_of_real_code_stay_on_their_lines(path: Path):
    def names(text):
        found, depth = [], 0
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            kind = tokenize.tok_name[token.type]
            depth += (kind == "FSTRING_START") - (kind == "FSTRING_END")
            if kind == "NAME" and not depth:
                found.append((token.start[0], token.string))
        return found

    code = "\n".join(without_contents(path.read_text()))
    assert names(code) == names(path.read_text()) and "#" not in code


@pytest.mark.parametrize(("number", "expected"), [("1e-5", True), ("29500", True), ("1234", False), (".", False)])
def test_round_numbers(number, expected):
    assert is_round(number) == expected
