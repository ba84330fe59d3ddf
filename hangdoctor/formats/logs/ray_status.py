"""What Ray's autoscaler logs every 5 s, and `ray status` prints (Ray 2.61, autoscaler/_private/util.py)."""

import re

from hangdoctor.model import PoolDemand, PoolResource, PoolStatus

_HEADER = "======== Autoscaler status:"
_NUMBER = r"\d+(?:\.\d+)?(?:e[+-]?\d+)?"
_AMOUNT = rf"{_NUMBER}(?:[KMGT]iB|B)?"
_UNITS = {"": 1, "B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
_USAGE = re.compile(rf"({_AMOUNT})/({_AMOUNT}) (\S+)(?: \(({_AMOUNT}) used of ({_AMOUNT}) reserved)?")
_BUNDLE = re.compile(r"\{([^{}]*)\}(?: \* (\d{1,6}))?")
_ITEM = re.compile(rf"'([^']+)': ({_NUMBER})")
_MOST_BUNDLES = 4096


def _amount(text: str | None) -> float:
    number = (text or "0").rstrip("KMGTiB")
    return float(number) * _UNITS[(text or "0")[len(number) :]]


def _sections(block: str) -> dict[str, list[str]]:
    """Return the indented lines under each heading. Placeholders such as "(no pending nodes)" are left out."""
    sections: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in block.splitlines():
        if not line.startswith(" "):
            # Older releases write "Usage" and "Demands", and later ones put "Total" or "Pending" before them.
            lines = sections.setdefault(line.rstrip(":").rpartition(" ")[2], [])
        elif line.strip() and not line.startswith(" ("):
            lines.append(line.strip())
    return sections


def _resource(usage: re.Match[str]) -> PoolResource:
    used, total, name, used_of_reserved, reserved = usage.groups()
    return PoolResource(name, _amount(total), _amount(used), _amount(reserved) - _amount(used_of_reserved))


def _demand(line: str) -> PoolDemand:
    bundles: list[dict[str, float]] = []
    for items, count in _BUNDLE.findall(line):
        bundle = {name: float(amount) for name, amount in _ITEM.findall(items)}
        bundles += [bundle] * min(int(count or 1), _MOST_BUNDLES - len(bundles))
    strategy = re.search(r"\(([A-Z_]+)\): \d+\+ pending placement", line)
    return PoolDemand(tuple(bundles), strategy[1] if strategy else None, "using placement groups" in line)


def parse(text: str, age_s: float | None = None) -> PoolStatus | None:
    """Return the last whole status in the text."""
    for block in reversed(text.split(_HEADER)[1:]):
        if "Demands" in (sections := _sections(block)):
            living = (line for name in ("Active", "Healthy", "Idle") for line in sections.get(name, ()))
            return PoolStatus(
                "ray",
                sum(int(nodes[0]) for line in living if (nodes := re.match(r"\d{1,6}(?= )", line))),
                len(sections.get("Pending", ())),
                tuple(_resource(usage) for line in sections.get("Usage", ()) if (usage := _USAGE.match(line))),
                tuple(_demand(line) for line in sections["Demands"] if line.startswith("{")),
                age_s,
            )
    return None
