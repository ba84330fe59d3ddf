"""Which body a URL gets, and that the job's text is never markup in it."""

import pytest

from hangdoctor.model import Culprit, Verdict
from hangdoctor.watch.actions import webhook
from hangdoctor.watch.actions.webhook_bodies import body_for

DISCORD, GOOGLE = "https://discord.com/api/webhooks/1/x", "https://chat.googleapis.com/v1/spaces/A/messages?key=x"
LOUD = "``` @everyone <users/all> <!channel> [here](https://example.test) \x1b" * 500
VERDICT = Verdict(state="hung", cause="sleeping", summary=LOUD, culprit=Culprit(file=LOUD, line=1), bundle=LOUD)
MESSAGE = webhook.payload(VERDICT, "train.py")


@pytest.mark.parametrize(
    "url",
    [
        "https://alerts.example.test/discord.com/api/webhooks/1/x",
        "https://hooks.slack.com.example.test/services/x",
        "https://hooks.slack.com/triggers/T0/1/x",
        f"{DISCORD}/slack",
    ],
)
def test_any_other_hook_gets_the_whole_verdict(url):
    body = body_for(url, MESSAGE)
    assert body == body_for("https://example.test", MESSAGE)
    assert (body["summary"], body["mrkdwn"]) == (LOUD, False) and "<" not in body["text"]


@pytest.mark.parametrize("url", [DISCORD, "https://ptb.discordapp.com/api/v10/webhooks/1/x?thread_id=2"])
def test_discords_message_fits_and_calls_nobody(url):
    body = body_for(url, MESSAGE)
    assert len(body["content"]) <= 2000 and body["content"].count("`") == 6
    assert body["allowed_mentions"] == {"parse": []} and "\nBundle: " in body["content"]


def test_google_chats_message_calls_nobody():
    assert "<users/" not in body_for(GOOGLE, MESSAGE)["text"]


@pytest.mark.parametrize("host", ["prod-1.westus.logic.azure.com:443", "a.01.environment.api.powerplatform.com"])
def test_a_workflow_gets_a_card_of_plain_text_beside_the_verdict(host):
    body = body_for(f"https://{host}/workflows/x", MESSAGE)
    (attachment,) = body["attachments"]
    assert (body["type"], body["cause"], attachment["content"]["type"]) == ("message", "sleeping", "AdaptiveCard")
    assert [block["inlines"][0]["type"] for block in attachment["content"]["body"]] == ["TextRun"] * 3
