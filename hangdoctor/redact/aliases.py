"""--anonymize: stable aliases for hosts, users, addresses and home paths. The map is not kept."""

import functools
import ipaddress
import re
from collections import Counter
from itertools import islice

from msgspec.structs import replace

from hangdoctor.model import Capture
from hangdoctor.phrases import ranges
from hangdoctor.redact.identities import MOST_LISTED, RANGES, expanded, named_in
from hangdoctor.redact.texts import distinct_texts, rewritten

_HOME = re.compile(r"/(?:home\d?|Users|users|nfs/home)/([\w.@-]{1,64})")
_ADDRESS = re.compile(
    r"(?<![\w.:])(?:[0-9a-fA-F]{1,4}:(?::?[0-9a-fA-F]{1,4}:?){2,7})(?![\w.])|(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)"
)
_EMAIL = re.compile(r"(?<![\w.+-])([\w.+-]{1,64})@([\w-]{1,63}(?:\.[\w-]{1,63}){0,4}\.[a-z]{2,12})\b")
_GPU_ID = re.compile(r"(?:GPU|MIG)-[0-9a-f]{8}[0-9a-f-]{0,28}")
_HOST_RANGE = re.compile(rf"(?<![\w.-])[A-Za-z][\w.-]{{0,60}}(?:{RANGES}(?:[\w.-]{{0,60}}\w)?){{1,3}}")
# AWS names a host after its address.
_ADDRESS_AS_NAME = re.compile(r"\b(?:ip|ec2)(?:-\d{1,3}){4}\b(?:\.[a-z\d-]{1,40}){0,4}")
_WORD = re.compile(r"[A-Za-z0-9_][\w.-]{2,250}")
_PART = re.compile(r"([._-])")
_ALIAS = re.compile(r"(?:hosts?|user|domain)-\d+")
# They identify nobody, and the analysis reads some of them in paths and log lines.
_COMMON = {
    "root", "user", "admin", "ubuntu", "nobody", "localhost", "worker", "master", "main", "node", "gpu", "python",
    "torch", "ray", "server", "train", "test", "app", "data", "lib", "file", "pipe", "socket", "lock", "default",
    "other", "device", "compute", "queue", "futex", "sleep", "read", "write", "host", "nccl", "gloo", "cuda", "rank",
    "timeout", "self", "args", "git", "str",
}  # fmt: skip
# RFC 2544 sets it aside for tests.
_ALIAS_NETWORK = "198.18."
_MOST_PARTS = 12
_TEXTS_AT_A_TIME = 16


def _stem(host: str) -> str:
    return host.rstrip("0123456789")


def _numbered(kind: str, number: int) -> str:
    if kind == "address":
        return f"{_ALIAS_NETWORK}{number >> 8}.{number & 255}"
    return f"GPU-{number:04}" if kind == "gpu" else f"{kind}-{number}"


class _Aliases:
    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self.counts: Counter[str] = Counter()
        self._stems: set[str] = set()
        self._domains: set[str] = set()
        self.word, self.host_range = functools.cache(self._word), functools.cache(self._host_range)

    def of(self, kind: str, name: str) -> str:
        if name not in self.names and not _ALIAS.fullmatch(name):
            self.counts[kind] += 1
            self.names[name] = _numbered(kind, self.counts[kind])
        return self.names.get(name, name)

    def of_host(self, name: str, is_distinct: bool = False) -> str:
        """With its domain or without, it is one host. Those that were captured are told apart by any difference."""
        short, _, domain = name.partition(".")
        alias = self.of("host", name if is_distinct else short)
        self.names.setdefault(short, alias)
        # alder-gpu-019 gives alder-gpu-021 away.
        if (stem := _stem(short)) != short and len(stem) > 3 and stem.strip("-_") not in _COMMON:
            self._stems.add(stem)
        if "." in domain:
            self._domains.add(domain)
        return self.names.setdefault(name, alias)

    def address(self, found: re.Match[str]) -> str:
        try:
            address = ipaddress.ip_address(found[0])
        except ValueError:
            return found[0]
        stays = address.is_loopback or address.is_unspecified or found[0].startswith(_ALIAS_NETWORK)
        return found[0] if stays else self.of("address", found[0])

    def _alias(self, name: str) -> str | None:
        if name in _COMMON or len(name) < 3 or name.isdigit():
            return None
        if name in self.names or name.lower() in self.names:
            return self.names.get(name) or self.names[name.lower()]
        if name[-1].isdigit() and _stem(name) in self._stems:
            return self.of("host", name)
        short, _, domain = name.partition(".")
        if domain in self._domains:
            return self.names.get(short) or self.of("host", short)
        return self.of("domain", name) if name in self._domains else None

    def _word(self, word: str) -> str:
        """A name may be part of a longer one, as in slurm-alder-gpu-019.out. The longest that is known wins."""
        parts, at, done = _PART.split(word), 0, []
        while at < len(parts):
            ends = range(min(len(parts), at + 2 * _MOST_PARTS - 1), at, -2)
            found = ((end, alias) for end in ends if (alias := self._alias("".join(parts[at:end]))))
            end, alias = next(found, (at + 1, parts[at]))
            done += [alias, *parts[end : end + 1]]
            at = end + 1
        return "".join(done)

    def _host_range(self, listed: str) -> str:
        if not (self._alias(next(expanded(listed), "")) or "").startswith("host-"):
            return listed
        if len(hosts := list(islice(expanded(listed), MOST_LISTED + 1))) > MOST_LISTED:
            return self.of("hosts", listed)
        numbers = [self.of_host(each).rpartition("-")[2] for each in hosts]
        return f"host-[{ranges((int(each) for each in numbers if each.isdigit()), len(numbers))}]"

    def _email(self, found: re.Match[str]) -> str:
        """It may be a login on a host."""
        is_login = (self._alias(found[2]) or "").startswith("host-")
        return f"{self.of('user', found[1])}@{found[2]}" if is_login else self.of("user", found[0])

    def text(self, text: str) -> str:
        text = _HOME.sub(lambda found: found[0][: -len(found[1])] + self.of("user", found[1]), text)
        text = _EMAIL.sub(self._email, text) if "@" in text else text
        text = _HOST_RANGE.sub(lambda found: self.host_range(found[0]), text) if "[" in text else text
        text = _GPU_ID.sub(lambda found: self.of("gpu", found[0][:12]), text)
        return _WORD.sub(lambda found: self.word(found[0]), _ADDRESS.sub(self.address, text))


def _words_of_libraries(capture: Capture) -> set[str]:
    """The analysis reads these, so a name that was only guessed must not be one."""
    frames = {frame for each in capture.snapshots for stack in each.stacks for frame in stack}
    texts = {f"{each.function} {(each.file or '').partition('/lib/python')[2]} {each.library}" for each in frames}
    return set(re.findall(r"[^\W_]+", " ".join(texts)))


def _learn(capture: Capture, aliases: _Aliases, wording: frozenset[str]) -> None:
    processes = [process for each in capture.snapshots for process in each.processes]
    for host in (*(each.host for each in capture.snapshots), *(gap.host for gap in capture.gaps)):
        if host and host != "localhost" and not _ADDRESS.fullmatch(host):
            aliases.of_host(host, is_distinct=True)
    states = (process.rank_state for process in processes)
    found = [("host", each.address.rpartition(":")[0].strip("[]")) for each in states if each and each.address]
    replies = (reply for each in capture.snapshots for reply in each.ras)
    found += [("host", each.host) for reply in replies for each in reply.ranks if each.host]
    for user in filter(None, (process.user for process in processes)):
        aliases.of("user", user)
    texts = [
        *dict.fromkeys(f"{name}={value}" for each in processes for name, value in (each.environment or {}).items()),
        *dict.fromkeys(" ".join(each.command) for each in processes),
    ]
    # In code, host=server1 and user=name are variables.
    code = {line.text for each in capture.snapshots for line in each.sources}
    texts += [
        " ".join(re.findall(r"""\w*=?["'][^"']*["']|#.*""", text)) if text in code else text
        for text in distinct_texts(capture)
    ]
    for at in range(0, len(texts), _TEXTS_AT_A_TIME):
        text = "\n".join(texts[at : at + _TEXTS_AT_A_TIME])
        found += [*named_in(text), *(("host", each) for each in _ADDRESS_AS_NAME.findall(text))]
        for user in _HOME.findall(text):
            aliases.of("user", user)
    kept = _COMMON | wording | _words_of_libraries(capture)
    for kind, name in dict.fromkeys(found):
        if name and name.partition(".")[0] not in kept and not _ADDRESS.fullmatch(name):
            aliases.of_host(name) if kind == "host" else aliases.of(kind, name)


def anonymized(capture: Capture, removed: Counter[str], wording: frozenset[str]) -> Capture:
    aliases = _Aliases()
    _learn(capture, aliases, wording)

    def named(name: str | None) -> str | None:
        return aliases.names.get(name, name) if name else None

    snapshots = tuple(
        replace(
            each,
            host=named(each.host),
            gaps=tuple(replace(gap, host=named(gap.host)) for gap in each.gaps),
            processes=tuple(replace(process, user=named(process.user)) for process in each.processes),
        )
        for each in capture.snapshots
    )
    capture = replace(
        capture, snapshots=snapshots, gaps=tuple(replace(gap, host=named(gap.host)) for gap in capture.gaps)
    )
    capture = rewritten(capture, aliases.text)
    removed.update({f"{kind} names": count for kind, count in aliases.counts.items()})
    return capture
