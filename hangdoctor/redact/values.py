"""Where a value ends, given where it begins: at its quote, its bracket, or the next setting."""

import functools
import re
from collections.abc import Iterator

from hangdoctor.redact.shapes import JUDGED_CHARACTERS, Suspicion, is_placeholder, is_secret, looks_random
from hangdoctor.redact.spans import REMOVED, Span

QUOTE = r"""(?:\\{0,15}["'`]|&quot;|&#39;|%22|[\u2018\u2019\u201c\u201d])"""

_OPENING = re.compile(rf"(?:[bfru]{{1,2}}(?=[\"'])|\$(?='))?(?P<quote>\"\"\"|'''|{QUOTE}|<!\[CDATA\[)")
_CLOSERS = {"\u2018": "\u2019", "\u201c": "\u201d", "<![CDATA[": "]]>"}
_AFTER_A_STRING = re.compile(r"\s*(?:[),+%\]}]|\.format|$)")
_SCHEME = re.compile(r"(?i:bearer|basic|token|apikey|api-key|negotiate|digest|bot) +(?=[^\s|])")
_CALL = re.compile(
    r"(?:await )?(?P<name>[A-Za-z_][\w.]{0,80})[(\[](?P<inside>[)\"'*\[]|$|(?:[a-z_][a-z_.]*[A-Z_]*|[A-Z_]+)[,)=\](])?"
)
_REFERENCE = re.compile(r"(?:self|cls|args|opts?|cfg|conf|config|settings|os|FLAGS)\.[A-Za-z_.]+$|lambda$")
_WORD = re.compile(r"[^\s\0]+")
_NEXT_SETTING = re.compile(
    r"[\0\n\t]| [|│┃║#]|[│┃║]| \\$| --?[A-Za-z]| &&| {3}|[,;]? [\"']?[A-Za-z_][\w.-]{0,60}[\"']?(?:=|: )"
    r"| (?:\S{0,200}/)?(?:python[\d.]*|torchrun|srun|bash|sh|mpirun|deepspeed|accelerate)(?: |$)"
)
_ITEM = re.compile(rf"(?P<quoted>{_OPENING.pattern})|(?P<open>[(\[{{])|(?P<close>[)\]}}])|[^\s,()\[\]{{}}\"'\\=]+")
_IS_A_KEY = re.compile(rf"{QUOTE}? ?[:=(]")
# A bracket and what shows it to open a container, since a password may begin with a bracket too.
_A_CONTAINER = re.compile(r".\s?(?:[bfru]?\\*[\"'(\[{]|[^\s,]+[,:] )")
_MOST_ITEMS, _DEEPEST = 256, 6


@functools.cache
def _content(quote: str) -> re.Pattern[str]:
    if quote in ("'", '"'):
        # The shell's two ways to put a quote in quotes; an escape; SQL's and CSV's doubled quote; an apostrophe.
        return re.compile(rf"""(?:[^{quote}\\\0]+|'\\''|'"'"'|\\.?|{quote}{quote}(?![,}}\])]|$)|{quote}(?=\w))*""")
    return re.compile(rf"[^\0]*?(?=(?<!\\){re.escape(_CLOSERS.get(quote, quote))}|\0|$)")


def quoted(text: str, at: int) -> tuple[Span, int] | None:
    """Return the text between the quotes at `at`, and where the quotes end. A line that was cut has only one."""
    if not (opening := _OPENING.match(text, at)):
        return None
    quote, start = opening["quote"], opening.end()
    content = None if text.startswith(quote, start) and quote != "'" else _content(quote).match(text, start)
    end = content.end() if content else start
    return Span(start, end), end + len(_CLOSERS.get(quote, quote))


def judged(text: str, span: Span, suspicion: Suspicion) -> Iterator[Span]:
    """Yield the span if it holds a secret, less a scheme such as Bearer."""
    if scheme := _SCHEME.match(text, span.start, span.end):
        span, suspicion = span._replace(start=scheme.end()), max(suspicion, Suspicion.MIXED)
    if is_secret(text[span.start : min(span.end, span.start + JUDGED_CHARACTERS)], suspicion):
        yield span


def items(text: str, at: int, suspicion: Suspicion, is_code: bool = False) -> Iterator[Span]:
    """Yield the secrets in the list, tuple, dict or call that opens at `at`. A dict's values have their own names."""
    depth, is_named = 0, False
    for _ in range(_MOST_ITEMS):
        if not (token := _ITEM.search(text, at)):
            return
        string = quoted(text, token.start()) if token["quoted"] else None
        span, at = string or (Span(*token.span()), token.end())
        depth += bool(token["open"]) - bool(token["close"])
        if not 0 < depth <= _DEEPEST:
            return
        if token["open"] or token["close"] or token[0] in (":", "removed"):
            continue
        if token[0].endswith(":") or _IS_A_KEY.match(text, at):
            is_named = text[span.start : span.end].rstrip(":") != "value"
        elif string or not is_code:
            yield from judged(text, span, min(suspicion, Suspicion.MIXED) if is_named or depth > 1 else suspicion)


def _without_closers(text: str, start: int, end: int) -> int:
    """Return a value's end without the signs that follow it in Namespace(password=abc), or in a sentence."""
    word = text[start:end]
    while word and word != REMOVED and end - start - len(word) <= 8:
        last = word[-1]
        opener = {")": "(", "]": "[", "}": "{"}.get(last)
        is_unpaired = word.count(opener) < word.count(last) if opener else last in "\"'" and word.count(last) % 2
        if last not in ",;" and not is_unpaired:
            break
        word = word[:-1]
    return start + len(word)


def _word_end(text: str, at: int, stop: str, most: int) -> int:
    word = _WORD.match(text, at, most)
    end = word.end() if word else at
    early = re.compile(stop).search(text, at, min(len(text), end + 40))
    return _without_closers(text, at, min(end, early.start()) if early else end)


def _unquoted(text: str, at: int, suspicion: Suspicion, stop: str, has_spaces: bool) -> Iterator[Span]:
    if scheme := _SCHEME.match(text, at):
        at, suspicion, has_spaces = scheme.end(), max(suspicion, Suspicion.MIXED), False
    first = text[at : _word_end(text, at, stop, at + JUDGED_CHARACTERS)]
    # A passphrase may begin with a sign or a number.
    is_password, is_sign = suspicion is Suspicion.ANY, 0 < len(first) < 4 and not first.isalpha()
    may_go_on = has_spaces and is_password and is_sign
    if (not is_secret(first, suspicion) and not may_go_on) or _REFERENCE.match(first):
        return
    end = _word_end(text, at, stop, len(text))
    if suspicion >= Suspicion.TEXT and text[end : end + 2].lstrip(",;")[:1] == " ":
        following = re.compile(f"{_NEXT_SETTING.pattern}|{stop}").search(text, end)
        limit = following.start() if following else len(text)
        if has_spaces and (is_password or not looks_random(first)):
            end = _without_closers(text, at, at + len(text[at:limit].rstrip()))
        else:
            words = _WORD.finditer(text, end, min(limit, end + 80))
            ends = [word.end() for word in words if is_secret(word[0], Suspicion.MIXED)]
            end = _without_closers(text, at, ends[-1]) if ends and (has_spaces or is_password) else end
    if not is_placeholder(text[at:end]):
        yield Span(at, end)


def _is_call(call: re.Match[str]) -> bool:
    is_code = call["inside"] is not None or re.fullmatch(r"[a-z_]+\.[\w.]+|tensor|[aA]rray", call["name"])
    return bool(is_code) and not looks_random(call["name"])


def value_at(
    text: str, at: int, suspicion: Suspicion, *, stop: str = "$", has_spaces: bool = False, is_code: bool = False
) -> Iterator[Span]:
    """Yield the secrets in the value at `at`. The pattern `stop` ends an unquoted value, which in code is no secret."""
    if at and text[at - 1] == "\0":
        end = text.find("\0", at)
        yield from judged(text, Span(at, len(text) if end < 0 else end), suspicion)
    elif string := quoted(text, at):
        # In input("Password: "), the quote ends a string.
        closes = text.count(text[at], max(0, at - JUDGED_CHARACTERS), at) % 2 and _AFTER_A_STRING.match(text, at + 1)
        if not closes:
            yield from judged(text, string[0], suspicion)
    elif text.startswith(REMOVED, at):
        return
    elif text[at : at + 1] in ("[", "(", "{") and _A_CONTAINER.match(text, at):
        yield from items(text, at, suspicion, is_code)
    elif (call := _CALL.match(text, at)) and (is_code or _is_call(call)):
        yield from items(text, call.end("name"), min(suspicion, Suspicion.MIXED), is_code=True)
    elif not is_code or (suspicion is Suspicion.ANY and text[at : at + 4].isdigit()):
        yield from _unquoted(text, at, suspicion, stop, has_spaces and not is_code)
