"""Values that follow a telling name on one line, whatever stands between the two."""

import re
from collections.abc import Iterator

from hangdoctor.redact.secret_names import Name, suspicion_of, telling_names
from hangdoctor.redact.shapes import Suspicion, looks_random
from hangdoctor.redact.spans import Span
from hangdoctor.redact.values import QUOTE, items, judged, quoted, value_at

# What may stand before a name that has the rest of the line to itself.
_LEADS = re.compile(r"(?:^|[\]):|│┃║>*+#-]|\d|\b(?:export|set|ENV|INFO|DEBUG|-x))\s*[`\"']?(?:[A-Z]\w{0,15} ){0,3}$")
VALUE_FOLLOWS = rf"(?i:{QUOTE}?(?:\w{{0,12}}value|val|default|content){QUOTE}?\s?[:=]\s*|<(?:value|string|td)>\s*)"
_SEPARATOR = re.compile(
    rf"(?P<closed>{QUOTE}?(?:\]|\*\*)?)(?:"
    rf"(?P<labelled>(?:</\w{{1,12}}>|[,;])?(?:\s|\\n){{0,40}}(?:type=\w+, )?{VALUE_FOLLOWS})"
    r"|(?P<element>(?: \w{1,20}=\"[^\"]{0,80}\"){0,4}>\s*)"
    r"|(?P<assigned>(?:: ?(?:Optional\[str\]|str|bytes|SecretStr)(?= ?=)"
    r"| '[\w./-]{1,60}'(?= =)| ?\([\w ,.-]{1,40}\)| \[[\w*]{1,40}\]|\[\d+\])?"
    r"\s{0,200}(?:=>|:=|[=!]==?(?= |[\"'])|-{1,3}>|[=\uff1a→]|:(?!:)(?:\*\*)?|%3[DdAa])[ \t]*(?:!!\w+ )?)"
    r"|(?P<ruled>\s{0,200}(?:\.{2,200}|(?:\. ){2,100}|…+|[-_·]{2,200}(?= )|[|│┃║])\s*| - |\s{0,200}\t\s*| {2,})"
    r"|(?P<listed>[,;] ?)|(?P<spaced>[ \0])|(?P<called>(?=\())"
    r")"
)
_LINKING = re.compile(
    r"(?:(?:for|of) \S{1,60} )?(?:is|was|to|as|(?:is |was )?set to|provided|used|value|found|loaded)[ :=]+"
    r"|(?:for|of|from|in) (?:\S{1,60} ){0,2}?\S{1,200}(?:: | = )(?=\S+$)"
)
_SETS_WITH_A_SPACE = re.compile(r"(?:\b(?:login \S+|machine \S+|set|setenv|ENV|ARG|-g?x|config|add-\w+)[ \0]+)$")
_ANOTHER_CELL = re.compile(r"[A-Za-z_ ]{1,40}?\s*[,;|│┃║\t]\s*[^\s|│┃║]")
_STRING_OR_COMMENT = re.compile(r"""#.*|"(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?""")
_VARIABLE = re.compile(r"([a-z_]{1,60})(?:([,)])|$)")
_A_SENTENCE = re.compile(r"(?:[A-Za-z]+ ){1,3}(?:from|in|is|not|to|the|for|was|by|with) ")
_VALUE_BEFORE = re.compile(rf"[{{(]\s?{VALUE_FOLLOWS}(?=.{{1,200}}, ?{QUOTE}?(?:name|key){QUOTE}?[:=] ?{QUOTE}?$)")
_GENERATED = re.compile(r"(?<=[ '\"(])(?=\w*[a-z])(?=\w*[A-Z])(?=\w*\d)[A-Za-z0-9]{12,200}(?![\w/(-]|\.\w)")
_TWO_WORDS = re.compile(r"[A-Za-z]+[:,]? [A-Za-z(\[]")
_PLAIN_WORD = re.compile(r"[^\W\d]+ ")
# The next flag, or the placeholder in a usage line.
_NO_ARGUMENT = re.compile(r"--?[a-z][a-z_-]*(?:[=\s\0]|$)|[A-Z_]+\]")
_A_SETTING = re.compile(r"[\w.-]{1,60}=[^=\s]")
_ADVICE = re.compile(r"[a-z]+ (?!machine |account |login |--)[A-Za-z]|(?:first|variable|again)\b")
_A_HEADING = re.compile(r"(?:[A-Z][a-z]+|[A-Z]+)(?:$|\s)")
_RULES = ("|", "│", "┃", "║")
_LOOK_BACK = 80


def _stop(before: str, name: str) -> str:
    """Return the pattern that ends the value: the separator that precedes its name."""
    if before.endswith(("?", "&", "&amp;")):
        return r"&[\w.;-]{1,60}=|[\"'<>]"
    if before.endswith(("%3F", "%26")):
        return "%26"
    if before.endswith((";", ",")) or name in ("AccountKey", "SharedAccessKey"):
        return r"[;,][A-Za-z][\w ]{0,40}=|;$"
    if before.endswith(("'", '"')):
        return rf"\\*{before[-1]}(?:[\s,)\]}}]|$)"
    return r"(?:\\r)?\\n[\w -]{1,60}[=:]" if "\\n" in before else r"\"[,}] ?(?:\"|$)"


def _is_passed_on(text: str, name: Name, separator: re.Match[str]) -> bool:
    """Return whether the value is only a variable, as in a traceback's api_key=api_key or self.token = hub_token."""
    variable = _VARIABLE.match(text, separator.end())
    if not variable or not suspicion_of(variable[1]):
        return False
    is_stored = name.word.startswith("self.") or separator["closed"].endswith("]")
    return variable[1] == name.word if variable[2] else is_stored


def _assigned(text: str, name: Name, separator: re.Match[str], before: str, is_code: bool) -> Iterator[Span]:
    at, suspicion = separator.end(), name.suspicion
    is_empty = separator[0].startswith("= ") and _A_SETTING.match(text, at)
    if is_empty or _is_passed_on(text, name, separator):
        return
    leads = _LEADS.search(before)
    # As in "Could not refresh the access token: Connection reset by peer".
    is_in_prose = not leads and before.endswith(" ") and separator[0].startswith(": ")
    is_a_sentence = suspicion is Suspicion.TEXT and _A_SENTENCE.match(text, at)
    if is_a_sentence or (is_in_prose and _TWO_WORDS.match(text, at)):
        suspicion = min(suspicion, Suspicion.MIXED)
    # requests takes auth=(user, password).
    if suspicion is Suspicion.MIXED and name.word.lower().endswith("auth") and text.startswith(("('", '("'), at):
        suspicion = Suspicion.TEXT
    is_phrase = suspicion is Suspicion.ANY and _PLAIN_WORD.match(text, at)
    has_spaces = bool(leads or is_phrase or before.endswith((";", "\0")))
    yield from value_at(text, at, suspicion, stop=_stop(before, name.word), has_spaces=has_spaces, is_code=is_code)


def _listed(text: str, name: Name, separator: re.Match[str], before: str) -> Iterator[Span]:
    """Yield a pair's second item, a flag's argument, or a CSV cell. A longer list's next item is just another name."""
    at = separator.end()
    if separator["closed"] and (string := quoted(text, at)):
        content, end = string
        is_argument = name.is_flag and not text.startswith("-", content.start)
        is_pair = before.rstrip("\\\"'b").rstrip()[-1:] in ("(", "[", "") and text[end : end + 1] in (")", "]", "")
        yield from judged(text, content, name.suspicion_if(is_argument or is_pair))
    elif not separator[0].endswith(" "):
        is_row = _LEADS.search(before) and not _ANOTHER_CELL.match(text, at)
        yield from value_at(text, at, name.suspicion_if(is_row), stop="$" if is_row else "[,;]", has_spaces=True)


def _ruled(text: str, name: Name, separator: re.Match[str], before: str) -> Iterator[Span]:
    """Yield the next cell of a table's row. In the first row, that cell is only another heading."""
    at, rule = separator.end(), separator[0].strip()
    is_heading = _ANOTHER_CELL.match(text, at) or _A_HEADING.match(text, at)
    suspicion = name.suspicion_if(_LEADS.search(before) and not is_heading)
    closing = f" {rule}" if separator[0].endswith(" ") else rule
    end = text.find(closing, at - 1) if rule in _RULES else -1
    if end >= 0 and text[at : at + 1] not in "'\"`[":
        yield from judged(text, Span(at, at + len(text[at:end].rstrip())), suspicion)
    else:
        yield from value_at(text, at, suspicion, has_spaces=True)


def _spaced(text: str, name: Name, at: int, before: str) -> Iterator[Span]:
    """Yield a flag's argument, a value in .netrc, or a value in a sentence."""
    if name.is_flag or _SETS_WITH_A_SPACE.search(before):
        if not _NO_ARGUMENT.match(text, at):
            # Advice, such as "Please set HF_TOKEN before you start", sets nothing.
            yield from value_at(text, at, name.suspicion_if(name.is_flag or not _ADVICE.match(text, at)))
    elif text[at - 1] == " " and not (name.word == "key" and "cache" in before.lower()):
        link = _LINKING.match(text, at)
        at = link.end() if link else at
        is_last, is_password = text.find(" ", at) < 0, name.suspicion is Suspicion.ANY
        if link and is_last:
            is_sure = link[0].endswith(": ") if is_password else "_" in name.word and "to " in link[0]
        else:
            is_whole_line = is_last and not before.strip()
            is_sure = is_password and bool(is_whole_line or quoted(text, at))
        if not _A_SETTING.match(text, at):
            yield from value_at(text, at, name.suspicion_if(is_sure))


def _called(text: str, name: Name) -> Iterator[Span]:
    """Yield a call's random strings, and the password that ends HTTPBasicAuth("lab", "...") or login("lab", "...")."""
    word = name.word.lower()
    strings = list(items(text, name.end, Suspicion.TEXT, is_code=True))
    takes_password = word.endswith(("auth", "login", "credentials")) and len(strings) > 1
    if takes_password or ("set" in word and name.suspicion >= Suspicion.TEXT):
        yield from strings[-1:]
    yield from (string for string in strings if looks_random(text[string.start : string.end]))


def _element(text: str, at: int, suspicion: Suspicion) -> Iterator[Span]:
    if text.startswith("<![", at) and (string := quoted(text, at)):
        yield from judged(text, string[0], suspicion)
    elif (end := text.find("</", at)) < 0:
        # The line was cut, or this is a placeholder such as <HUB_TOKEN>.
        yield from value_at(text, at, min(suspicion, Suspicion.MIXED))
    elif text[at] != "<":
        yield from judged(text, Span(at, end), suspicion)


def _nearby(text: str, name: Name) -> Iterator[Span]:
    """Yield a value that came before its name, or a generated word later in the sentence."""
    is_quoted = text.endswith(("'", '"'), 0, name.start)
    if is_quoted and (value := _VALUE_BEFORE.search(text, max(0, name.start - 300), name.start)):
        yield from value_at(text, value.end(), name.suspicion)
    if text.startswith(" ", name.end):
        for word in _GENERATED.finditer(text, name.end, name.end + _LOOK_BACK):
            yield from judged(text, Span(*word.span()), Suspicion.RANDOM)


def _after(text: str, name: Name, is_code: bool) -> Iterator[Span]:
    if not (separator := _SEPARATOR.match(text, name.end)):
        return
    at, before = separator.end(), text[max(0, name.start - _LOOK_BACK) : name.start]
    if separator["element"] is not None or (separator["labelled"] and separator[0].rstrip().endswith(">")):
        if separator["labelled"] or separator["closed"] or re.search(r"<(?:\w+:)?$", before):
            yield from _element(text, at, name.suspicion)
    elif separator["labelled"] or separator["assigned"]:
        yield from _assigned(text, name, separator, before, is_code and not separator["labelled"])
    elif separator["called"] is not None:
        yield from _called(text, name)
    elif separator["listed"] and (separator["closed"] or not is_code):
        yield from _listed(text, name, separator, before)
    elif is_code:
        return
    elif separator["ruled"]:
        yield from _ruled(text, name, separator, before)
    else:
        yield from _spaced(text, name, at, before)


def named_secrets(text: str, is_code: bool = False) -> Iterator[Span]:
    """Yield the value of each telling name. In source code, only strings and comments can hold a secret."""
    prose = [match.span() for match in _STRING_OR_COMMENT.finditer(text)] if is_code else []
    last = Span(0, 0)
    for name in telling_names(text):
        if not last.start <= name.start < last.end:
            in_code = is_code and not any(start <= name.end + 1 < end for start, end in prose)
            spans = list(_after(text, name, in_code))
            if spans:
                last = spans[-1]
                yield from spans
            elif name.suspicion >= Suspicion.TEXT and not in_code:
                yield from _nearby(text, name)
