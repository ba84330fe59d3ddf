"""--anonymize: stable aliases for hosts, users, addresses and home paths. The map is not kept."""

import functools
import ipaddress
import re
from collections import Counter
from itertools import islice
from typing import Any

from msgspec.structs import replace

from hangdoctor.model import Capture, Process
from hangdoctor.phrases import ranges
from hangdoctor.redact.identities import MOST_LISTED, RANGES, expanded, named_in
from hangdoctor.redact.texts import distinct_frames, distinct_texts, rewritten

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
_STRING_OR_COMMENT = re.compile(r"""\w*=?["'][^"']*["']|#.*""")
_PART = re.compile(r"([._-])")
_ALIAS = re.compile(r"(?:hosts?|user|domain)-\d+")
# These names identify nobody, and the analysis reads some of them in paths and log lines.
_COMMON = {
    "root", "user", "admin", "ubuntu", "nobody", "localhost", "worker", "master", "main", "node", "gpu", "python",
    "torch", "ray", "server", "train", "test", "app", "data", "lib", "file", "pipe", "socket", "lock", "default",
    "other", "device", "compute", "queue", "futex", "sleep", "read", "write", "host", "nccl", "gloo", "cuda", "rank",
    "timeout", "self", "args", "git", "str",
}  # fmt: skip
# RFC 2544 sets this network aside for tests.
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
        """Return a host's alias, the same with its domain or without. Distinct hosts keep their domains apart."""
        short, _, domain = name.partition(".")
        alias = self.of("host", name if is_distinct else short)
        self.names.setdefault(short, alias)
        # alder-gpu-019 gives alder-gpu-021 away.
        if (stem := _stem(short)) != short and len(stem) > 3 and stem.strip("-_") not in _COMMON:
            self._stems.add(stem)
        if "." in domain:
            self._domains.add(domain)
        return self.names.setdefault(name, alias)

    def address(self, match: re.Match[str]) -> str:
        try:
            address = ipaddress.ip_address(match[0])
        except ValueError:
            return match[0]
        stays = address.is_loopback or address.is_unspecified or match[0].startswith(_ALIAS_NETWORK)
        return match[0] if stays else self.of("address", match[0])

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

    def _is_host(self, name: str) -> bool:
        return (self._alias(name) or "").startswith("host-")

    def _word(self, word: str) -> str:
        """Return a word with aliases for the names in it, as in slurm-alder-gpu-019.out. The longest name wins."""
        parts, start, pieces = _PART.split(word), 0, []
        while start < len(parts):
            ends = range(min(len(parts), start + 2 * _MOST_PARTS - 1), start, -2)
            known = ((end, alias) for end in ends if (alias := self._alias("".join(parts[start:end]))))
            end, alias = next(known, (start + 1, parts[start]))
            pieces += [alias, *parts[end : end + 1]]
            start = end + 1
        return "".join(pieces)

    def _host_range(self, listed: str) -> str:
        if not self._is_host(next(expanded(listed), "")):
            return listed
        if len(hosts := list(islice(expanded(listed), MOST_LISTED + 1))) > MOST_LISTED:
            return self.of("hosts", listed)
        numbers = [self.of_host(host).rpartition("-")[2] for host in hosts]
        return f"host-[{ranges((int(number) for number in numbers if number.isdigit()), len(numbers))}]"

    def _email(self, match: re.Match[str]) -> str:
        """Return the alias for an e-mail address, or for the user of a login on a known host."""
        return f"{self.of('user', match[1])}@{match[2]}" if self._is_host(match[2]) else self.of("user", match[0])

    def text(self, text: str) -> str:
        text = _HOME.sub(lambda match: match[0][: -len(match[1])] + self.of("user", match[1]), text)
        text = _EMAIL.sub(self._email, text) if "@" in text else text
        text = _HOST_RANGE.sub(lambda match: self.host_range(match[0]), text) if "[" in text else text
        text = _GPU_ID.sub(lambda match: self.of("gpu", match[0][:12]), text)
        return _WORD.sub(lambda match: self.word(match[0]), _ADDRESS.sub(self.address, text))


def _words_of_libraries(capture: Capture) -> set[str]:
    """Return the words in frames that the analysis reads, which a guessed name must not replace."""
    frames = distinct_frames(capture)
    texts = {f"{frame.function} {(frame.file or '').partition('/lib/python')[2]} {frame.library}" for frame in frames}
    return set(re.findall(r"[^\W_]+", " ".join(texts)))


def _texts_to_search(capture: Capture, processes: list[Process]) -> list[str]:
    variables = (f"{name}={value}" for process in processes for name, value in (process.environment or {}).items())
    commands = (" ".join(process.command) for process in processes)
    # In code, host=server1 and user=name are variables, so only its strings and comments are searched.
    code = {line.text for snapshot in capture.snapshots for line in snapshot.sources}
    texts = (" ".join(_STRING_OR_COMMENT.findall(text)) if text in code else text for text in distinct_texts(capture))
    return [*dict.fromkeys(variables), *dict.fromkeys(commands), *texts]


def _hosts_of_ranks(capture: Capture, processes: list[Process]) -> list[str]:
    states = (process.rank_state for process in processes)
    hosts = [state.address.rpartition(":")[0].strip("[]") for state in states if state and state.address]
    replies = (reply for snapshot in capture.snapshots for reply in snapshot.ras)
    return hosts + [rank.host for reply in replies for rank in reply.ranks if rank.host]


def _learn(capture: Capture, aliases: _Aliases, wording: frozenset[str]) -> None:
    """Give aliases to the capture's own hosts and users, and then to those that its texts seem to name."""
    processes = [process for snapshot in capture.snapshots for process in snapshot.processes]
    for host in (*(snapshot.host for snapshot in capture.snapshots), *(gap.host for gap in capture.gaps)):
        if host and host != "localhost" and not _ADDRESS.fullmatch(host):
            aliases.of_host(host, is_distinct=True)
    for user in filter(None, (process.user for process in processes)):
        aliases.of("user", user)
    guesses = [("host", host) for host in _hosts_of_ranks(capture, processes)]
    texts = _texts_to_search(capture, processes)
    for first in range(0, len(texts), _TEXTS_AT_A_TIME):
        text = "\n".join(texts[first : first + _TEXTS_AT_A_TIME])
        guesses += [*named_in(text), *(("host", host) for host in _ADDRESS_AS_NAME.findall(text))]
        for user in _HOME.findall(text):
            aliases.of("user", user)
    kept = _COMMON | wording | _words_of_libraries(capture)
    for kind, name in dict.fromkeys(guesses):
        if name and name.partition(".")[0] not in kept and not _ADDRESS.fullmatch(name):
            aliases.of_host(name) if kind == "host" else aliases.of(kind, name)


def anonymized(capture: Capture, removed: Counter[str], wording: frozenset[str]) -> Capture:
    aliases = _Aliases()
    _learn(capture, aliases, wording)

    def renamed(record: Any, field: str) -> Any:
        name = getattr(record, field)
        return replace(record, **{field: aliases.names.get(name, name) if name else None})

    snapshots = []
    for snapshot in capture.snapshots:
        gaps = tuple(renamed(gap, "host") for gap in snapshot.gaps)
        processes = tuple(renamed(process, "user") for process in snapshot.processes)
        snapshots.append(replace(renamed(snapshot, "host"), gaps=gaps, processes=processes))
    gaps = tuple(renamed(gap, "host") for gap in capture.gaps)
    capture = rewritten(replace(capture, snapshots=tuple(snapshots), gaps=gaps), aliases.text)
    removed.update({f"{kind} names": count for kind, count in aliases.counts.items()})
    return capture
