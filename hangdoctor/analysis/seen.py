"""What the samples showed of a job that is called hung: of the threads in its chain, and of what moved beside them."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.case import Case
from hangdoctor.analysis.scene import Task
from hangdoctor.model.phrases import counted, duration, listed

_MOST_BYSTANDERS = 2


def _of_thread(task: Task) -> str:
    if task.has("halted") or progress.has_not_run(task):
        return f"{task.label} did not run"
    if task.motion in ("repeating", "spinning"):
        return f"{task.label} ran, but {task.moved}"
    if task.moved:
        return f"{task.label} ran, and {task.moved}"
    alike = sum(wait.mechanism == task.mechanism for wait in task.waits)
    return f"{task.label} was in that wait in {'every sample' if alike == len(task.waits) else f'{alike} of them'}"


def samples_showed(case: Case) -> str:
    scene, ends = case.scene, list(dict.fromkeys(case.tasks[:1] + case.tasks[-1:]))
    still = [task for task in ends if task.has("halted") or progress.has_not_run(task)]
    facts = [f"{' and '.join(task.label for task in still)} did not run"] if still else []
    facts += [_of_thread(task) for task in ends if task not in still]
    moving = [
        task.label
        for proc in scene.job
        for task in proc.python_tasks
        if task.motion in ("advancing", "ticking") and task not in case.tasks
    ]
    if moving:
        facts.append(f"{listed(moving, _MOST_BYSTANDERS)} moved, outside this chain")
    if lines := sum(log.new_lines or 0 for host in scene.hosts for log in host.snapshot.logs):
        facts.append(f"its logs got {counted(lines, 'new line')}")
    return f"{counted(scene.samples, 'sample')} in {duration(scene.window_s or 0)}" + (
        f": {'; '.join(facts)}" if facts else ""
    )
