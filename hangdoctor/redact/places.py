"""Secrets that their place gives away: in a URL, a header, or the arguments of a well-known command."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.redact.secret_names import lowered
from hangdoctor.redact.shapes import Suspicion, is_secret
from hangdoctor.redact.spans import Span
from hangdoctor.redact.values import value_at


class _Form(NamedTuple):
    kind: str
    hint: str
    """What the text must hold, in lower case. Most text has no hint, and a search for all hints at once is quick."""
    pattern: str
    """The secret is its group `secret`, or else the value that follows it."""
    suspicion: Suspicion = Suspicion.ANY


# What separates arguments: in a shell, in a process's command line, or in a list that Python has printed.
_GAP = r"""(?:[ \t\0]{1,8}|\\?["'], ?\\?["'])"""
_IN_A_URL = r"""[^\s\0"'<>\\]"""


def _argument(programs: str, before: str, most_between: int = 300) -> _Form:
    between = rf"(?:(?!{programs})[^|;]){{0,{most_between}}}?"
    pattern = rf"\b(?:{programs})\b{between}{_GAP}{before.replace(' ', _GAP)}(?!-[a-z-]+\b)"
    return _Form("secret arguments", programs, pattern)


_URL, _HOOK = "credentials in URLs", "webhooks"
_USER = r"[\"']?[^\s\0:\"']{0,100}"
_FORMS = (
    # A password may hold / and @. Digits before a slash are a port.
    _Form(
        _URL,
        "://",
        r"://(?P<secret>[^\s\0/:\"'\[]{0,200}:(?!\d{1,5}(?:[/,?\"')]|\s|$)|//)(?:(?!://|\", ?\"|', ')[^\s\0]){1,400})"
        r"@(?!sha256:)(?=[\w\[/$<{-]|$)",
    ),
    _Form(_URL, "://", r"://(?P<secret>[\w%.~-]{10,400})@", Suspicion.RANDOM),
    # The line was cut before the @.
    _Form(_URL, "://", r"(?<!docker)://[\w.%-]{0,100}:(?P<secret>[A-Za-z][^\s\0/@\"']{3,400})$", Suspicion.MIXED),
    _Form(_URL, "@", r"(?<![\w/:.-])[\w.-]{1,60}:(?P<secret>[^\s\0/:@]{6,200})@(?!sha256:)[a-z\d]", Suspicion.MIXED),
    _Form(_URL, "jdbc:", r"jdbc:oracle:\w{1,8}:\w{1,60}/(?P<secret>[^\s@]{1,200})@"),
    _Form(
        "signatures in URLs",
        "sig|code=|ticket=",
        rf"(?i)(?:[?&]|&amp;|\\u0026)(?:sig|[\w-]{{0,20}}signature|code|ticket)=(?P<secret>(?:(?!&){_IN_A_URL}){{6,}})",
    ),
    _Form(
        _HOOK, "webhook", rf"(?i)webhook(?:[-_ ]?ur[li])?[\"']?[=:, \0]{{1,8}}[\"']?(?P<secret>https?://{_IN_A_URL}+)"
    ),
    _Form(
        _HOOK,
        r"hook|telegram|hc-ping|trigger",
        r"(?:hooks\.slack\.com|hooks\.zapier\.com|hc-ping\.com|api\.telegram\.org|webhook\.office\.com|webhook\.site"
        rf"|/api/webhooks|\.com/webhook|/bot/v2/hook|maker\.ifttt\.com/trigger)/(?P<secret>{_IN_A_URL}+)",
    ),
    _Form(_HOOK, "hook", r"/(?:web)?hooks?/(?P<secret>[\w/-]{10,})", Suspicion.RANDOM),
    _Form("cookies", "cookie", r"(?i)cookie(?:: |=)(?P<secret>[\w.-]{1,80}=(?:[^\0\"']|(?<==)\"[^\"]*\")+)"),
    _Form(
        "authorization headers",
        "authorization",
        r"(?i)authorization\\?[\"']?[:=] ?\\?[\"']?(?:digest|oauth|aws\S{0,20}|sharedkey) (?P<secret>[^\0']+)",
    ),
    _Form(
        "private keys",
        "private key",
        r"BEGIN [A-Z\d ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----(?P<secret>(?:[^-]|-(?!--)){16,})",
    ),
    _Form("cookies", "cookie", r"<Cookie [\w.-]{1,80}=(?P<secret>\S+)"),
    _Form(_URL, "/t/", r"://[\w.-]{1,100}/t/(?P<secret>[\w-]{10,})/", Suspicion.RANDOM),
    _Form("private keys", "kty", r"\b(?:d|p|q|k|dp|dq|qi)\\?[\"']: ?", Suspicion.MIXED),
    # A line of .pgpass.
    _Form("named secrets", ":5432:", r"[\w*]:5432:[\w*-]{1,60}:[\w.@*-]{1,60}:(?P<secret>\S+)"),
    _Form("secret arguments", "<<<", r"(?:--password-stdin|--with-token|\blogin\b)[^|<]{0,200}<<< ?"),
    _Form("named secrets", "identified", r"(?i)identified (?:with \w{1,40} )?by (?=['\"])"),
    _Form(
        "secret arguments",
        "echo|printf",
        r"\b(?:echo|printf)(?: -n| '%s')? (?P<secret>[^|]{1,400}?) ?\| ?"
        r"(?:[^|]{0,200}(?:--password-stdin|--with-token|\blogin\b)|(?:sudo )?chpasswd|sudo -S)",
    ),
    _argument("login", "-p(?: |=)"),
    _argument("sshpass", "-p(?: )?", 0),
    _argument("mysql|mysqldump|mysqladmin|mariadb|7z|unrar", r"-p(?=[^\s\0])"),
    _argument("mongo|mongosh|mongodump|mongorestore|twine|cqlsh", "-p "),
    _argument("redis-cli|valkey-cli", "-a "),
    _argument("ipmitool|sqlcmd|unzip|zip|mosquitto_pub|mosquitto_sub", "-P "),
    _argument("ldapsearch|ldapadd|ldapmodify", "-w "),
    _argument("openssl", r"(?:-k |-pass\w{0,3} pass:)"),
    _argument("smbclient", rf"-U {_USER}%"),
    _argument("lftp", rf"-u {_USER},"),
    _argument("htpasswd", r"-\w{0,3}b\w{0,3} (?:\S{1,200} ){1,2}(?=\S+$)", 0),
    _argument("wandb|swanlab|vault", r"login (?:--host \S{1,200} |-[\w=:/.-]{1,200} ){0,4}(?=[^\s\0]{10})", 0),
    _argument("mc", r"(?:alias set|config host add) (?:[^\s\0]{1,200} ){3}", 0)._replace(hint="alias|host.add"),
    _Form(
        "secret arguments",
        "curl|http|wget",
        rf"\b(?:curl|wget|https?(?!:))\b(?:(?!curl |wget |http )[^|;]){{0,600}}?"
        rf"{_GAP}(?:-[a-zA-Z]{{0,4}}[uU]|-a|--(?:proxy-)?user)(?:{_GAP}|=)?"
        r"(?:(?:'|(?<='))[^\s:']{0,100}:(?P<secret>[^']+)|(?:\"|(?<=\"))[^\s:\"]{0,100}:(?P<secret2>[^\"]+)"
        r"|[^\s\0:]{0,100}:(?!//)(?P<secret3>[^\s\0]+))",
    ),
    _argument("curl", "-b "),
)
_HINT = re.compile("|".join(dict.fromkeys(hint for form in _FORMS for hint in form.hint.split("|"))))


@functools.lru_cache(maxsize=256)
def _forms_for(hints: frozenset[str]) -> list[tuple[_Form, re.Pattern[str]]]:
    return [(form, re.compile(form.pattern)) for form in _FORMS if any(re.search(form.hint, hint) for hint in hints)]


def placed_secrets(text: str) -> Iterator[Span]:
    for form, pattern in _forms_for(frozenset(_HINT.findall(lowered(text)))):
        for match in pattern.finditer(text):
            if not match.lastgroup:
                start = match.end() - 1 if match[0].endswith(("'", '"')) else match.end()
                yield from (span._replace(kind=form.kind) for span in value_at(text, start, form.suspicion))
            elif is_secret(match[match.lastgroup], form.suspicion):
                yield Span(*match.span(match.lastgroup), form.kind)
