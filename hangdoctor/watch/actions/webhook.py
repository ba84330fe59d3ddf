"""Posts a verdict to a URL. The URL is a secret, so no message repeats it."""

import base64
import contextlib
import email.utils
import json
import random
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from typing import NamedTuple

from hangdoctor.model import Verdict
from hangdoctor.report.render import shared_lines
from hangdoctor.version import __version__
from hangdoctor.watch.actions.webhook_bodies import Message, body_for

LIMIT_S = 10.0
# The watchdog waits for its retry before it exits.
_LONGEST_WAIT_S = 30.0
# The watchdogs of one job's nodes are refused together, and must not come back together.
_SPREAD_S = 3.0
_TOO_MANY_REQUESTS, _UNAVAILABLE = 429, 503


class _Failure(NamedTuple):
    why: str
    retry_after_s: float | None = None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow a redirect with a GET, and the message would be lost without a word."""

    def redirect_request(self, *_: object) -> None:
        return None


def payload(verdict: Verdict, job: str) -> Message:
    """Return what there is to tell. `post` gives it the shape that the hook takes."""
    culprit = verdict.culprit
    place = f"{culprit.file}:{culprit.line}" if culprit.file else None
    rank = None if culprit.rank is None else f"rank {culprit.rank}"
    facts = ", ".join(filter(None, (verdict.cause, rank, culprit.host, place)))
    details = [f"Cause: {facts}"]
    if verdict.bundle:
        details.append(f"Bundle: {verdict.bundle}")
    title = f"hangdoctor, {job}: {shared_lines.headline(verdict)}: {verdict.summary}"
    return Message(verdict, shared_lines.visible(title), tuple(map(shared_lines.visible, details)))


def _request(url: str, body: bytes) -> urllib.request.Request:
    parts = urllib.parse.urlsplit(url)
    headers = {"Content-Type": "application/json", "User-Agent": f"hangdoctor/{__version__}"}
    login, _, host = parts.netloc.rpartition("@")
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()}"
    return urllib.request.Request(parts._replace(netloc=host).geturl(), body, headers)


def _retry_after_s(refusal: urllib.error.HTTPError) -> float | None:
    """Return how long the hook asks us to wait, or None if it does not invite a second try."""
    if refusal.code not in (_TOO_MANY_REQUESTS, _UNAVAILABLE):
        return None
    header = refusal.headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(header))
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, email.utils.parsedate_to_datetime(header).timestamp() - time.time())
    return 1.0 if refusal.code == _TOO_MANY_REQUESTS else None


def _send(url: str, body: bytes) -> _Failure | None:
    try:
        urllib.request.build_opener(_NoRedirects).open(_request(url, body), timeout=LIMIT_S).close()
    except urllib.error.HTTPError as error:
        with contextlib.closing(error):
            return _Failure(f"it answered with status {error.code}", _retry_after_s(error))
    except Exception as error:  # an error's text may quote the URL
        cause = getattr(error, "reason", error)
        why = cause.strerror if isinstance(cause, ConnectionError) else None
        return _Failure(why or type(cause).__name__)
    return None


def _send_in_time(url: str, body: bytes) -> _Failure | None:
    """Return the failure, if any. A socket's timeout bounds neither a name's look-up nor an answer that trickles in."""
    failures: list[_Failure | None] = []
    sender = threading.Thread(target=lambda: failures.append(_send(url, body)), daemon=True)
    sender.start()
    sender.join(LIMIT_S)
    return failures[0] if failures else _Failure(f"no answer within {LIMIT_S:g} s")


def post(url: str, message: Message, on_failure: Callable[[str], None]) -> threading.Thread | None:
    """Post the message. If the hook is busy, return the thread that tries once more, after the wait it asks for."""
    body = json.dumps(body_for(url, message)).encode()

    def retry(wait_s: float) -> None:
        time.sleep(wait_s + random.uniform(0, _SPREAD_S))
        if again := _send_in_time(url, body):
            on_failure(again.why)

    if (failure := _send_in_time(url, body)) is None:
        return None
    if failure.retry_after_s is None:
        on_failure(failure.why)
        return None
    if failure.retry_after_s > _LONGEST_WAIT_S:
        on_failure(f"{failure.why}, and asked for a wait of over {_LONGEST_WAIT_S:g} s")
        return None
    thread = threading.Thread(target=retry, args=(failure.retry_after_s,), daemon=True)
    thread.start()
    return thread
