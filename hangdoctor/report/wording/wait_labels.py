"""Makes a phrase of a wait's label, which may be a thing ("a lock"), a call ("all_reduce") or a state ("stopped")."""

# The labels that name no wait, each as it follows a name in a list and in a sentence.
_STATES = {
    "running": ("running", "is running"),
    "one regular expression": ("in one regular expression", "is in one regular expression"),
    "sleep": ("sleeping", "sleeps"),
    "stopped": ("stopped", "is stopped"),
    "frozen": ("frozen", "is frozen"),
    "ended": ("ended", "has ended"),
    "not known": ("state not known", "is in a state that is not known"),
}


def is_a_thing(label: str) -> bool:
    return label.startswith(("a ", "an ", "the ", "its ", "something")) or "'s " in label


def in_or_for(label: str) -> str:
    """For a lock; in all_reduce; while opening a named pipe."""
    first = label.partition(" ")[0]
    if first == "inside":
        return label
    if first in ("opening", "forming", "moving", "running"):
        return f"while {label}"
    return f"{'for' if is_a_thing(label) else 'in'} {label}"


def _phrases(label: str) -> tuple[str, str]:
    if label.startswith("ended with"):
        return label, f"has {label}"
    return _STATES.get(label) or (f"waiting {in_or_for(label)}", f"waits {in_or_for(label)}")


def activity(label: str) -> str:
    """Waiting for a lock; running."""
    return _phrases(label)[0]


def predicate(label: str) -> str:
    """Waits for a lock; is running."""
    return _phrases(label)[1]
