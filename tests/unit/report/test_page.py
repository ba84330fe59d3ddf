"""The HTML page's tree of stacks."""

import re

from msgspec.structs import replace

from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.model import Frame, StackGroup
from hangdoctor.report.render.page import page
from tests.unit.jobs import FUTEX, job, process, waiter


def test_a_branch_counts_its_threads_and_its_tasks_apart():
    diagnosis = Diagnosis(job(process(1, waiter(call=FUTEX))))
    outer, inner = Frame("serve", "app.py", 3), Frame("fetch", "app.py", 9)
    threads = StackGroup("main", 2, "thread", "a lock", "still", (outer,), (None,), (), ())
    tasks = replace(threads, count=40, kind="task", python=(inner, outer), sources=(None, None))
    other_task = replace(threads, count=1, kind="task", python=(inner,))
    html = page(diagnosis.verdict, diagnosis.capture, [threads, tasks, other_task])
    assert re.findall("<summary><em>(.*?)</em>", html) == ["2 threads and 40 tasks", "2 threads", "40 tasks", "1 task"]
