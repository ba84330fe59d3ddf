"""The body that each chat service takes. The job's text is never markup there, and never calls anyone."""

import html
import re
import urllib.parse
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from hangdoctor.model import Verdict
from hangdoctor.phrases import shortened

Body = dict[str, object]

# Slack cuts a message at 40,000 characters.
_LONGEST_TITLE = 3000
# Discord has the lowest limit: it refuses a message of over 2,000 characters.
_LONGEST_SHORT_TITLE, _LONGEST_SHORT_DETAIL = 1100, 400


class Message(NamedTuple):
    verdict: Verdict
    title: str
    details: tuple[str, ...]
    """At most two lines."""


def _short_lines(message: Message) -> list[str]:
    details = (shortened(detail, _LONGEST_SHORT_DETAIL) for detail in message.details)
    return [shortened(message.title, _LONGEST_SHORT_TITLE), *details]


def _code_block(message: Message) -> str:
    """Return the lines in a fence, where `__init__.py` stays as it is. No backtick of the job's can close the fence."""
    text = "\n".join(_short_lines(message)).replace("`", "'")
    return f"```\n{text}\n```"


def _slack(message: Message) -> Body:
    lines = shortened(message.title, _LONGEST_TITLE), *message.details
    # Unescaped, a job's "<!channel>" would call everyone.
    return {"text": html.escape("\n".join(lines), quote=False), "mrkdwn": False}


def _whole_verdict(message: Message) -> Body:
    keys: Body = msgspec.to_builtins(message.verdict)
    return keys | _slack(message)


def _discord(message: Message) -> Body:
    return {"content": _code_block(message), "allowed_mentions": {"parse": []}}


def _google_chat(message: Message) -> Body:
    """Return only `text`, since any unknown key is refused. "<users/all>" would call everyone, so it gets a space."""
    return {"text": _code_block(message).replace("<users/", "< users/")}


def _teams(message: Message) -> Body:
    """Return an Adaptive Card. A TextRun is plain text, where a TextBlock would be read as Markdown."""
    runs = ({"type": "TextRun", "text": line} for line in _short_lines(message))
    blocks = [{"type": "RichTextBlock", "inlines": [run]} for run in runs]
    card = {"type": "AdaptiveCard", "version": "1.2", "body": blocks}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}


def _workflow(message: Message) -> Body:
    """Return the card beside the verdict. Teams' workflows share their hosts with flows that read the verdict."""
    return _whole_verdict(message) | _teams(message)


# Each pattern matches a URL's whole host and path. Slack's workflows, and Discord's paths that end in /slack, take the
# whole verdict.
_SERVICES: dict[str, Callable[[Message], Body]] = {
    r"hooks\.slack(-gov)?\.com/services/.*": _slack,
    r"(\w+\.)?discord(app)?\.com/api/(v\d+/)?webhooks/[^/]+/[^/]+/?": _discord,
    r"chat\.googleapis\.com/.*": _google_chat,
    r"[^/]+\.webhook\.office\.com/.*": _teams,
    r"[^/]+\.(logic\.azure|api\.powerplatform|powerautomate|flow\.microsoft)\.com/.*": _workflow,
}


def body_for(url: str, message: Message) -> Body:
    """Return the body for the service at that URL. Any other hook gets the verdict's keys, and a `text`."""
    parts = urllib.parse.urlsplit(url)
    for pattern, shape in _SERVICES.items():
        if re.fullmatch(pattern, f"{parts.hostname}{parts.path}"):
            return shape(message)
    return _whole_verdict(message)
