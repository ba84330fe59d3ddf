"""Makes a phrase of a wait's label, which may be a thing ("a lock"), a call ("all_reduce") or a state ("stopped")."""

from hangdoctor.knowledge import toml

_GRAMMAR = toml.own_file("report/wording/wait_labels.toml")


def is_a_thing(label: str) -> bool:
    return label.startswith(tuple(_GRAMMAR["things"])) or "'s " in label


def in_or_for(label: str) -> str:
    """Return a phrase such as "for a lock", "in all_reduce" or "while opening a named pipe"."""
    usual = "for " if is_a_thing(label) else "in "
    return f"{_GRAMMAR['prepositions'].get(label.partition(' ')[0], usual)}{label}"


def inside(label: str) -> str:
    for words, replacement in _GRAMMAR["inside"].items():
        label = label.replace(words, replacement)
    return label


def _phrases(label: str) -> list[str]:
    if label.startswith(tuple(_GRAMMAR["endings"])):
        return [label, f"has {label}"]
    return _GRAMMAR["states"].get(label) or [f"waiting {in_or_for(label)}", f"waits {in_or_for(label)}"]


def activity(label: str) -> str:
    """Return a phrase for a list, such as "waiting for a lock" or "running"."""
    return _phrases(label)[0]


def predicate(label: str) -> str:
    """Return a phrase for a sentence, such as "waits for a lock" or "is running"."""
    return _phrases(label)[1]


def motion_name(motion: str) -> str:
    """Return the words for a thread's motion, such as "not moving"."""
    return str(_GRAMMAR["motions"][motion])
