"""Secrets that only the lines around them give away: key blocks, values on the next line, and columns of tables."""

import functools
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from hangdoctor.redact.lines import in_line, with_colours, without_colours
from hangdoctor.redact.named import VALUE_FOLLOWS
from hangdoctor.redact.secret_names import Name, suspicion_of, telling_names
from hangdoctor.redact.shapes import Suspicion, looks_random
from hangdoctor.redact.spans import REMOVED, Span
from hangdoctor.redact.values import QUOTE, judged, quoted, value_at

Found = Iterator[tuple[int, Span]]
"""Secrets, each with the number of its line."""

_TIME = r"(?:\d{2,4}[-/]\d\d(?:[-/]\d\d)?[T ])?\d\d:\d\d:\d\d[\d.,Z+:]{0,16}"
_LEVEL = "DEBUG|INFO|WARNING|ERROR"
_PREFIX = re.compile(
    rf"(?: {{0,4}}(?:\[(?!removed)\w[^\]\"']{{0,80}}\](?:<std\w+>)?:?|\([^)]{{0,80}}pid=[^)]{{0,80}}\)"
    rf"|(?:{_TIME}|{_LEVEL})(?: [-|])?"
    r"|\d{1,5}:|[a-z][\w.-]{0,60}\d(?::| +\|)|std(?:out|err) [FP]|>)(?: |$)){0,8}"
)
_NOT_THE_WRITER = re.compile(rf"{_TIME}|{_LEVEL}|\W")
_OPENS = re.compile(
    rf"{QUOTE}?(?:\s?(?P<block>[:=]\s?(?:[|>][-+\d]{{0,2}}|\"\"\"|'''))"
    r"|(?P<open>\s?[:=]\s?[\[({\\]?|>| \\)|</\w+>|,)?\s*"
)
_VALUE_FOLLOWS = re.compile(rf"(?:- )?{VALUE_FOLLOWS}")
_KEY = re.compile(rf"{QUOTE}?[\w.-]{{1,80}}{QUOTE}?(?::(?: +|$)| ?= ?(?=[^=\s]))|<[\w:]+>")
_KEY_EDGE = re.compile(r"(BEGIN|END) [A-Z\d ]{0,20}PRIVATE KEY")
_BASE64 = re.compile(r"(?<![\w+/=\\])[A-Za-z0-9+/=]+(?=(?:\\n)?[\s\"',|│\\]{0,200}$)")
_ALONE = re.compile(
    rf"\s*(?:- )?(?P<label>{VALUE_FOLLOWS})?[\"']?(?P<value>[A-Za-z0-9][^\s\"'<,.:(=]+=*)[\"']?,?(?:</value>)?"
)
_CLOSES = re.compile(r"[\])}],?$|</|\"\"\"|'''")
# A mangled symbol or a path is no piece of a secret.
_NO_PIECE = re.compile(r"[:/]/|^[/_]|/\w+\.\w|--")
_DIGIT = re.compile(r"\d")
_REST_OF_VALUE = re.compile(r"([^\s\"']+)(?:([\"'])|[\s|│┃║\\]*$)")
_VALUE_FIRST = re.compile(rf"- {VALUE_FOLLOWS}")
_DATA = re.compile(r"\b(?:data|stringData):$")
_MANIFEST_LINES = 20
_MAY_BE_ALONE = re.compile(r"(?=.*[A-Za-z])[^.(]{6,200}")
_BOX = " \t|│┃║├└─"
_RULES = (r"\s*[|│┃║]\s*", "\t", ",(?! )", ";(?! )", " {2,}")
_HEADING = re.compile(r"\"?([A-Za-z][A-Za-z_ .-]{0,40})\"?|")
_MOST_LINES = 200
_MOST_LINES_BETWEEN_KEY_PARTS = 32
_MOST_UNINDENTED_ENTRIES = 4


@functools.lru_cache(maxsize=1024)
def _split(line: str) -> tuple[str, int]:
    """Return who wrote a line, by its prefix, and where that prefix ends."""
    prefix = _PREFIX.match(line)
    end = prefix.end() if prefix else 0
    return _NOT_THE_WRITER.sub("", line[:end]), end


def _shape(text: str) -> str:
    return re.sub(r"\d", "0", text)


def _following(lines: Sequence[str], number: int, head: str = "") -> Iterator[tuple[int, int, int]]:
    """Yield the same writer's next lines: the number, the indent, and where the text begins.

    `head` is the first line up to the secret's name. Where a line repeats the head, that is its prefix.
    """
    writer, prefix_end = _split(lines[number])
    head = _shape(head.rstrip(" -\"'<")) + " "
    for at in range(number + 1, min(len(lines), number + _MOST_LINES)):
        line, (line_writer, start) = lines[at], _split(lines[at])
        if len(head) > prefix_end + 1 and _shape(line[: len(head)]) == head:
            start = len(head)
        if line_writer in (writer, "") and (body := line[start:].lstrip(_BOX)):
            yield at, len(line) - len(body) - start, len(line) - len(body)


def _is_one_word(line: str, start: int) -> bool:
    return " " not in line[start:].rstrip(_BOX + "\\")


def _block_lines(lines: Sequence[str], number: int, name: Name, is_text: bool) -> Iterator[tuple[int, int, bool, bool]]:
    """Yield a block's lines: the number, where the text begins, and whether it is a list item and is indented."""
    head = lines[number][: name.start]
    has_prefix = _split(head)[1] > 0 or bool(head.strip(" \"'<"))
    own_indent = max(0, len(head) - len(head.rstrip(" \"'<")) - has_prefix)
    # Pasted lines have lost their indents.
    may_lack_indents = name.suspicion >= Suspicion.TEXT or lines[number].endswith("{")
    most_unindented = _MOST_UNINDENTED_ENTRIES if may_lack_indents else 0
    is_indented = False
    for count, (at, indent, start) in enumerate(_following(lines, number, head)):
        is_item, is_deeper = lines[at].startswith("- ", start), indent > own_indent
        start += len("- ") if is_item else 0
        key = _KEY.match(lines[at], start)
        is_indented = is_indented if count else is_deeper
        is_outside = (count and (key or is_item)) if is_text else (key and not is_item and count >= most_unindented)
        has_ended = not is_deeper and (is_indented or is_outside)
        if has_ended or _CLOSES.match(lines[at], start):
            return
        yield at, start, is_item, is_deeper


def _block(lines: Sequence[str], number: int, name: Name, is_text: bool) -> Found:
    """Yield the secrets in YAML's block or list under a name, or in a list that was printed an item to a line."""
    is_secret_data = _DATA.fullmatch(lines[number], name.start)
    for count, (at, start, is_item, is_deeper) in enumerate(_block_lines(lines, number, name, is_text)):
        line, key = lines[at], _KEY.match(lines[at], start)
        is_first_indented = is_deeper and not count and not line.startswith("File ", start)
        if is_text and (is_deeper or not count):
            spans = judged(line, Span(start, len(line.rstrip(_BOX))), name.suspicion)
        elif key and is_secret_data and re.match(r"(?:kind|type|metadata|apiVersion):", key[0]):
            return
        elif key:
            is_its_value = is_secret_data or _VALUE_FOLLOWS.match(line, start)
            spans = value_at(line, key.end(), name.suspicion if is_its_value else min(name.suspicion, Suspicion.RANDOM))
        elif is_item or is_first_indented or quoted(line, start):
            spans = value_at(line, start, name.suspicion, has_spaces=True)
        elif _is_one_word(line, start):
            spans = value_at(line, start, min(name.suspicion, Suspicion.MIXED))
        else:
            return
        yield from ((at, span) for span in spans)


def _on_other_lines(lines: Sequence[str], number: int, name: Name) -> Found:
    """Yield the value of a name that ends its line."""
    line, before = lines[number], lines[number][: name.start]
    opens = _OPENS.fullmatch(line.rstrip(" │┃║"), name.end)
    # Neither a closing tag nor the end of a path opens anything.
    if not opens or re.search(r"</(?:\w+:)?$|[\w.]/$", before[-20:]):
        return
    if opens["block"] or (opens["open"] and not name.is_flag):
        yield from _block(lines, number, name, is_text=bool(opens["block"]))
        return
    label = re.search(r"(?i)(?:- |[<\"'])?(?:name|key)\W{1,4}$", before)
    # With sorted keys, or in a manifest that was written so, the value comes first.
    may_follow_value = label and number and "- " not in label[0]
    if may_follow_value and (value := _VALUE_FIRST.search(lines[number - 1])):
        yield from ((number - 1, span) for span in value_at(lines[number - 1], value.end(), name.suspicion))
    yield from _value_below(lines, number, name, before[: label.start()] if label else before)


def _value_below(lines: Sequence[str], number: int, name: Name, head: str) -> Found:
    """Yield a value that is labelled in one of the next two lines, or is alone on the next."""
    is_in_tree = lines[number].endswith("── ", 0, name.start)
    for count, (at, _, start) in enumerate(islice(_following(lines, number, head), 2)):
        line = lines[at]
        if label := _VALUE_FOLLOWS.match(line, start):
            if re.fullmatch(r"[|>][-+]?", line[label.end() :]):
                yield from _block(lines, at, Name(start, label.end(), name.suspicion), is_text=True)
            else:
                spans = value_at(line, label.end(), name.suspicion, stop="</", has_spaces=True)
                yield from ((at, span) for span in spans)
            return
        start += len("- ") if line.startswith("- ", start) else 0
        is_alone = quoted(line, start) or _is_one_word(line, start)
        is_a_name = _KEY.match(line, start) or line[start:].lstrip("\"'").startswith("-")
        if not count and is_alone and not is_a_name:
            is_its_value = name.is_flag or (is_in_tree and start > name.start)
            if not is_its_value and _NO_PIECE.search(line[start:]):
                return
            yield from ((at, span) for span in value_at(line, start, name.suspicion_if(is_its_value)))


def _cells(line: str, rule: str) -> list[Span]:
    start = _split(line)[1]
    # A rule between quotes divides no cells.
    edges = [match.span() for match in re.compile(rf'"[^"]*"|({rule})').finditer(line, start) if match[1]]
    starts, ends = [start, *(end for _, end in edges)], [*(start for start, _ in edges), len(line)]
    return list(map(Span, starts, ends))


def _columns(lines: Sequence[str], number: int) -> Found:
    """Yield the cells below telling headings, if this line is a table's first row."""
    line, start = lines[number], _split(lines[number])[1]
    if _DIGIT.search(line, start):
        return
    if not (rule := next((rule for rule in _RULES if re.compile(rule).search(line, start)), None)):
        return
    headings = [_HEADING.fullmatch(line[cell.start : cell.end].strip()) for cell in _cells(line, rule)]
    suspicions = [suspicion_of(heading[1] or "") for heading in headings if heading]
    if not all(headings) or not any(suspicions):
        return
    for at, _, _ in _following(lines, number):
        if len(cells := _cells(lines[at], rule)) == len(headings):
            for cell, suspicion in zip(cells, suspicions, strict=True):
                yield from ((at, span) for span in judged(lines[at], cell, min(suspicion, Suspicion.MIXED)))
        elif re.search(r"\w", lines[at][_split(lines[at])[1] :]):
            return


def _key_block(lines: Sequence[str], number: int, direction: int) -> Found:
    """Yield a private key's lines from one edge, as a log's tail may lack the other. Other lines may lie between."""
    last = number
    for at in range(number + direction, max(-1, min(len(lines), number + direction * _MOST_LINES)), direction):
        line, start = lines[at], _split(lines[at])[1]
        if _KEY_EDGE.search(line) or abs(at - last) > _MOST_LINES_BETWEEN_KEY_PARTS:
            return
        if (part := _BASE64.search(line, start)) and not re.fullmatch(r"[0-9a-f]{16,}", part[0]):
            is_beside_edge = abs(at - number) == 1 and not line[start : part.start()].strip(_BOX + "\"'")
            is_encoded = len(part[0]) >= 40 or part[0].endswith("=") or looks_random(part[0])
            if is_beside_edge or is_encoded:
                last = at
                yield at, Span(*part.span(), "private keys")


def _wrapped(lines: Sequence[str], number: int, span: Span) -> Found:
    """Yield the rest of a value that reached the edge of a terminal or of a table's cell."""
    if lines[number][span.end :].strip(_BOX + "\\") or lines[number][span.start : span.end] == REMOVED:
        return
    is_open = lines[number][span.start - 1 : span.start] in ("'", '"')
    for at, _, start in _following(lines, number):
        rest = _REST_OF_VALUE.match(lines[at], start)
        if not rest or _KEY.match(lines[at], start) or _NO_PIECE.search(rest[1]):
            return
        closes_quote = is_open and rest[2]
        if not closes_quote and (rest[1].islower() or not looks_random(rest[1])):
            return
        yield at, Span(*rest.span(1), span.kind)
        if rest[2]:
            return


def _orphan(line: str, is_first: bool) -> Iterator[Span]:
    """Yield a value that is alone on its line, as its name may be in the lines that were cut off."""
    if alone := _ALONE.fullmatch(line, _split(line)[1]):
        value = alone["value"]
        is_mixed = not (value.islower() or value.isupper() or value.isalpha())
        if is_first and alone["label"]:
            yield from judged(line, Span(*alone.span("value")), Suspicion.MIXED)
        elif is_mixed and len(value) >= 12 and "_" not in value:
            yield from judged(line, Span(*alone.span("value")), Suspicion.RANDOM)


def _around(lines: Sequence[str], number: int) -> Found:
    """Yield the secrets that one line gives away in the lines around it."""
    line = lines[number]
    if _MAY_BE_ALONE.fullmatch(line.rpartition(" ")[2]):
        yield from ((number, span) for span in _orphan(line, is_first=not number))
    if "PRIVATE KEY" in line and (edges := _KEY_EDGE.findall(line)):
        yield from _key_block(lines, number, 1) if edges[-1] == "BEGIN" else ()
        yield from _key_block(lines, number, -1) if edges[0] == "END" else ()
    elif names := telling_names(line):
        for name in names[-2:]:
            yield from _on_other_lines(lines, number, name)
        if line.endswith("kind: Secret"):
            # A Kubernetes Secret's data may have any names, and kubectl prints the data before the kind.
            for at in range(max(0, number - _MANIFEST_LINES), min(len(lines), number + _MANIFEST_LINES)):
                if data := _DATA.search(lines[at]):
                    yield from _block(lines, at, Name(data.start(), data.end() - 1, Suspicion.ANY), is_text=False)
        yield from _columns(lines, number)


def in_log(coloured: Sequence[str]) -> dict[int, list[Span]]:
    """Return the secrets by the numbers of their lines."""
    lines = list(map(without_colours, coloured))
    secrets: dict[int, list[Span]] = {}
    for number, line in enumerate(lines):
        own = in_line(line, line_before=lines[number - 1] if number else "")
        wrapped = _wrapped(lines, number, max(own)) if own else ()
        for at, span in (*((number, span) for span in own), *wrapped, *_around(lines, number)):
            secrets.setdefault(at, []).append(span)
    return {at: with_colours(coloured[at], spans) for at, spans in secrets.items()}
