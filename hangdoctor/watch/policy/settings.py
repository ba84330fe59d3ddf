"""What a watchdog is told to do. It travels as JSON to the watcher's own process."""

import re
import urllib.parse

import msgspec

from hangdoctor.errors import UsageError

DEFAULT_TIMEOUT_S = 300.0
DEFAULT_KILL_GRACE_S = 30.0

_EXAMPLE = r"--progress 'step (\d+)'"
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"(\d{1,9}(?:\.\d{1,9})?|\.\d{1,9}) ?(ms|s|min|m|h|d)"


def seconds(value: str | float, name: str) -> float:
    text = str(value).strip().lower()
    if text.replace(".", "").isdigit():
        text += "s"
    if not re.fullmatch(f"(?:{_PART} ?)+", text):
        raise UsageError(f"{name} cannot be {value!r}.", "Give a duration such as 90, 90s, 5m or 1h30m.")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))


def is_auto(timeout: str | float) -> bool:
    return str(timeout).strip().lower() == "auto"


def timeout_seconds(timeout: str | float, name: str) -> float:
    return DEFAULT_TIMEOUT_S if is_auto(timeout) else seconds(timeout, name)


def _is_a_web_address(url: str) -> bool:
    try:
        parts = urllib.parse.urlsplit(url)
        has_a_host = bool(parts.hostname) and parts.port != 0
        return parts.scheme in ("http", "https") and has_a_host and url.isascii()
    except ValueError:
        return False


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    timeout_s: float = DEFAULT_TIMEOUT_S
    learns: bool = False
    """`--timeout auto`. `timeout_s` then holds until the job's rhythm is known, and for `--kill`."""
    grace_s: float = 0
    heartbeat: str | None = None
    log: str | None = None
    progress: str | None = None
    output_dir: str = "."
    command: str | None = None
    command_limit_s: float = 60
    kill: bool = False
    kill_grace_s: float = DEFAULT_KILL_GRACE_S
    restarts: int = 0
    once: bool = False
    keep: int | None = None
    json: bool = False
    ask_nccl: bool = False
    full: bool = False
    anonymize: bool = False
    logs: bool = True
    source: bool = True
    rules: tuple[str, ...] = ()
    webhook: str | None = None
    metrics: str | None = None

    @property
    def declares_progress(self) -> bool:
        return bool(self.heartbeat or self.log)

    @property
    def tick_s(self) -> float:
        return min(1.0, max(0.05, self.timeout_s / 8))

    def __post_init__(self) -> None:
        if self.timeout_s <= 0:
            remedy = "Give a timeout longer than the job's longest normal pause, such as 5m."
            raise UsageError("The timeout must be more than 0.", remedy)
        if self.restarts < 0:
            remedy = "Give the number of restarts to allow, such as 3."
            raise UsageError("--restarts cannot be negative.", remedy)
        if self.restarts and not self.kill:
            raise UsageError("--restarts starts a job again after --kill has ended it.", "Add --kill.")
        if self.restarts and self.once:
            raise UsageError(
                "--once stops watching at the first hang, so it cannot be used with --restarts.", "Leave out --once."
            )
        if self.keep is not None and self.keep < 1:
            raise UsageError("--keep must be at least 1.", "Leave it out to keep every bundle.")
        if self.webhook is not None and not _is_a_web_address(self.webhook):
            raise UsageError("--webhook is not a web address.", "Give the whole URL, which begins with https://.")
        if (self.log is None) != (self.progress is None):
            raise UsageError(
                "--log and --progress must be given together.", f"For example: --log train.log {_EXAMPLE}."
            )
        try:
            re.compile(self.progress or "")
        except re.error as error:
            raise UsageError(f"--progress is not a regular expression: {error}.", f"For example: {_EXAMPLE}.") from None
