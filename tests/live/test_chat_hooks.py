"""`--webhook` with a chat service's URL. The network has only loopback, where a mock stands in as the proxy."""

import json
import sys

import pytest

from tests.support import needs, scenarios
from tests.support.harness import ROOT, wait_for
from tests.support.watching import verdicts

pytestmark = [needs.root, needs.programs("ip", "nsenter")]

SLACK = "http://hooks.slack.com/services/T0/B0/made-up"


def posts_of_one_hang(lab, url, *refusals):
    lab.start(*lab.own_network(), sys.executable, ROOT / "tests/support/chat_hook.py", 3128, *refusals, log="posts")
    wait_for((lab.folder / "listening").exists, lambda: lab.text("posts"))
    job = scenarios.start(lab, "threads.sleeps_for_days")
    watch = "watch", job.pid, "--timeout", 1, "--once", "--json", "--webhook", url
    done = lab.run(*watch, before=lab.own_network(), env={"http_proxy": "http://127.0.0.1:3128", "no_proxy": ""})
    assert done.returncode == 3
    (lab.folder / "verdicts").write_text(done.stdout)
    return [json.loads(line) for line in lab.text("posts").splitlines()], done.stderr


@pytest.mark.parametrize(
    ("url", "keys"),
    [
        (SLACK, {"text", "mrkdwn"}),
        ("http://discord.com/api/webhooks/1/made-up", {"content", "allowed_mentions"}),
        ("http://chat.googleapis.com/v1/spaces/A/messages?key=made-up", {"text"}),
        ("http://example.webhook.office.com/webhookb2/made-up", {"type", "attachments"}),
    ],
)
def test_each_service_gets_the_summary_in_its_own_shape(lab, url, keys):
    (post,), _ = posts_of_one_hang(lab, url)
    assert (post["url"], post["body"].keys()) == (url, keys)
    assert verdicts(lab)[0]["summary"] in str(post["body"])


@pytest.mark.parametrize(
    ("refusals", "count", "least_wait_s", "failure"),
    [
        (["429:4"], 2, 4, ""),
        (["429"], 2, 1, ""),
        (["503:Thu, 01 Jan 2026 00:00:00 GMT"], 2, 0, ""),
        (["429:0.5", "429:0.5"], 2, 0.5, "it answered with status 429"),
        (["429:3600"], 1, 0, "it answered with status 429, and asked for a wait of over 30 s"),
        (["500:1"], 1, 0, "it answered with status 500"),
    ],
)
def test_a_busy_hook_gets_one_more_try(lab, refusals, count, least_wait_s, failure):
    posts, said = posts_of_one_hang(lab, SLACK, *refusals)
    assert len(posts) == count and posts[-1]["at"] - posts[0]["at"] >= least_wait_s
    assert said.partition("--webhook failed: ")[2].partition("\n")[0] == failure
