"""Runs `hangdoctor watch` beside a job, and reads what it has printed and written."""

import json
import os

from prometheus_client.parser import text_string_to_metric_families

from tests.support.harness import HANGDOCTOR, wait_for

# Once the file `now` exists, one rank skips its collectives and goes on stepping.
SKIPS = """
import datetime, os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds=40))
ready()
for step in range(10**9):
    time.sleep(0.05 + 0.1 * dist.get_rank())
    if dist.get_rank() != {rank} or not os.path.exists("now"):
        dist.all_reduce(torch.ones(1), group=group)
"""


def watch(lab, *arguments, **options):
    with open(lab.folder / "verdicts", "ab") as verdicts:
        command = HANGDOCTOR, "watch", *arguments, "--json", "--output-dir", "out"
        return lab.start(*command, log="watch.log", stdout=verdicts, **options)


def boxed(lab, script, **options):
    """Starts a shell script with PIDs and a network of its own, so that a kill that goes too far stays inside."""
    path = f"{os.path.dirname(HANGDOCTOR)}:{lab.env['PATH']}:/usr/sbin"
    alone = "unshare", "-npf", "--mount-proc", "--kill-child"
    return lab.start(*alone, "bash", "-c", f"ip link set lo up\n{script}\nexit $?", env={"PATH": path}, **options)


def verdicts(lab):
    return [json.loads(line) for line in lab.text("verdicts").splitlines()]


def outlast(lab, seconds):
    """Nothing marks a watchdog's not firing, so a job of the test's own counts the time out."""
    lab.start("sleep", seconds).wait()


def metrics(lab, name="job.prom"):
    """As Prometheus's own parser reads them: each value by its name and its labels' values."""
    samples = (each for family in text_string_to_metric_families(lab.text(name)) for each in family.samples)
    return {
        (each.name, *sorted(value for label, value in each.labels.items() if label != "file")): each.value
        for each in samples
    }


def once_its_step_is_known(lab):
    wait_for(
        lambda: any(key[0] == "hangdoctor_step" for key in metrics(lab)), lambda: lab.text() + lab.text("watch.log")
    )
    (lab.folder / "now").touch()
