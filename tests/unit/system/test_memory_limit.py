"""hangdoctor does not start its workers where running out of memory would kill the job too."""

import contextlib
import os

import pytest

from hangdoctor.api.observing import Options, within_memory
from hangdoctor.errors import TargetError
from hangdoctor.model import Gap
from hangdoctor.phrases import GIB, MIB
from hangdoctor.postable.messages import kept_sentence
from hangdoctor.system import memory_limit

NEARLY_ALL = 8 * GIB - 40 * MIB


def group(limit=8 * GIB, anon=NEARLY_ALL, shmem=0, cached=0, together=1):
    stat = f"anon {anon}\nfile {cached + shmem}\nshmem {shmem}\nanon_thp {anon}\n"
    return {"memory.max": f"{limit}\n", "memory.stat": stat, "memory.oom.group": f"{together}\n"}


def outcome(monkeypatch, membership, groups):
    """Return the limit on workers or why it refuses, and whether it has offered to be killed first."""
    offers = []
    monkeypatch.setattr(memory_limit, "_be_killed_first", lambda: offers.append(True))
    files = {f"/sys/fs/cgroup{path}/{name}": text for path in groups for name, text in groups[path].items()}
    files["/proc/self/cgroup"] = membership
    monkeypatch.setattr(memory_limit.procfs, "read", lambda path: files.get(path, ""))
    memory_limit.offer_to_be_killed_first()
    try:
        return memory_limit.workers_that_fit(), bool(offers)
    except TargetError as error:
        return error.problem, bool(offers)


@pytest.mark.parametrize(
    ("membership", "groups"),
    [
        ("0::/\n", {"": group()}),
        ("0::/\n", {"": group(anon=GIB, shmem=NEARLY_ALL - GIB)}),
        ("0::/pod/trainer\n", {"/pod/trainer": group(limit="max"), "/pod": group(together=0)}),
    ],
    ids=["a container", "shared memory", "the pod's limit"],
)
def test_a_job_near_its_limit_is_left_alone(monkeypatch, membership, groups):
    why, _ = outcome(monkeypatch, membership, groups)
    assert why.startswith("only 40 MiB of its memory limit is free")
    assert kept_sentence(why, Gap("failed", "pod trainer-0", why), set()) == why


@pytest.mark.parametrize(
    ("membership", "groups", "dies_alone"),
    [
        ("0::/\n", {"": group(anon=GIB, cached=7 * GIB)}, False),
        ("0::/\n", {"": group(limit="max")}, False),
        ("0::/job/step\n", {"/job/step": group(together=0), "/job": group(together=0)}, True),
        ("4:memory:/job\n", {"/job": group()}, True),
        ("0::/\n", {}, True),
    ],
    ids=["full of cached files", "no limit", "only the collector would be killed", "cgroup v1", "nothing mounted"],
)
def test_any_other_job_is_read(monkeypatch, membership, groups, dies_alone):
    assert outcome(monkeypatch, membership, groups) == (None, dies_alone)


def test_with_little_room_there_are_few_workers(monkeypatch):
    assert outcome(monkeypatch, "0::/\n", {"": group(anon=8 * GIB - 200 * MIB)}) == (2, False)


@pytest.mark.parametrize(("theirs", "is_read"), [("0::/\n", False), ("0::/../trainer\n", True)])
def test_attach_spares_only_a_job_in_its_own_container(monkeypatch, theirs, is_read):
    files = {f"/sys/fs/cgroup/{name}": text for name, text in group().items()}
    files |= {"/proc/self/cgroup": "0::/\n", "/proc/7/cgroup": theirs}
    monkeypatch.setattr(memory_limit.procfs, "read", lambda path: files.get(path, ""))
    with contextlib.nullcontext() if is_read else pytest.raises(TargetError, match="not read: only 40 MiB"):
        assert within_memory(Options(), [7]).workers is None


@pytest.mark.parametrize(("asked", "given"), [(None, 2), (1, 1), (8, 2)])
def test_a_shortage_never_adds_workers(monkeypatch, asked, given):
    monkeypatch.setattr(memory_limit, "workers_that_fit", lambda: 2)
    assert within_memory(Options(workers=asked), [os.getpid()]).workers == given
