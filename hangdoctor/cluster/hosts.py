"""Host names, from ranges and files. A name becomes an argument of ssh, so it is checked first."""

import re
from collections.abc import Iterable

from hangdoctor.errors import InputError, UsageError
from hangdoctor.formats.text import decode
from hangdoctor.importers.files import read_files

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@/:-]{0,252}")
_MOST_HOSTS = 10_000
_EXAMPLE = "Write hosts as gpu01,gpu02 or 'gpu[01-16]'."


def _most_hosts_in(text: str) -> int:
    """Return an upper bound on the number of hosts, without expanding the ranges."""
    total = 0
    for name in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        count = 1
        for group in re.findall(r"\[([^\]]*)\]", name):
            spans = (abs(int(high) - int(low)) for low, high in re.findall(r"(\d{1,18})-(\d{1,18})", group))
            count *= len(group.split(",")) + sum(spans)
        total += count
    return total


def expand(texts: Iterable[str]) -> list[str]:
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    hosts: dict[str, None] = {}
    words = (word.strip(",") for text in texts for word in re.sub(r",\s+", ",", text).split())
    for text in words:
        if _most_hosts_in(text) + len(hosts) > _MOST_HOSTS:
            raise UsageError(f"{text} names more than {_MOST_HOSTS:,} hosts.", _EXAMPLE)
        try:
            hosts.update(dict.fromkeys(NodeSet(text, resolver=RESOLVER_NOGROUP)))
        except (NodeSetException, ValueError) as error:
            raise UsageError(f"{text!r} is not a list of hosts: {error}.", _EXAMPLE) from None
    if bad := next((name for name in hosts if not _NAME.fullmatch(name)), None):
        raise UsageError(f"{bad!r} is not a host name.", _EXAMPLE)
    if not hosts:
        raise UsageError("No host is named.", _EXAMPLE)
    return list(hosts)


def read_hostfile(path: str) -> list[str]:
    """Return the host on each line, without what MPI and DeepSpeed add after it (`slots=8`, `:8`)."""
    names = []
    for name, data in read_files([path]):
        if (text := decode(data)) is None:
            raise InputError(f"{name} is binary.", "A host file has one host on each line.")
        for line in text.splitlines():
            if words := line.partition("#")[0].split():
                names.append(re.sub(r"^([^:]+):\d+$", r"\1", words[0]))
    return names
