"""The communicators of NVIDIA's own libnccl, on the stand-in driver. tests/nccl_releases does this for each release."""

import os
import signal

import hangdoctor
from tests.nccl_releases import comparing, running
from tests.support import needs
from tests.support.harness import wait_for

pytestmark = needs.root


def test_what_is_read_agrees_with_the_job_and_with_ras(libnccl_lab):
    pids = running.start(libnccl_lab)
    comparing.compare(libnccl_lab, pids, running.read(pids[0]).process.nccl)


def test_an_attach_reads_a_stopped_rank_and_gets_a_reply_from_another(libnccl_lab):
    lab, pids = libnccl_lab, running.start(libnccl_lab)
    os.kill(pids[2], signal.SIGSTOP)
    launcher = running.read(pids[0]).process.parent
    verdict = lab.attach(launcher, "--ask-nccl", "--anonymize", "-o", "bundle.zip")
    (snapshot,) = hangdoctor.load(lab.folder / verdict["bundle"]).snapshots

    processes = {process.pid: process for process in snapshot.processes}
    for rank, pid in enumerate(pids):
        samples = processes[pid].samples
        for world in (samples[0].communicators[0], samples[-1].communicators[0]):
            assert (world.rank, world.launches) == (rank, running.launches_of(rank))
    assert {address.address for address in snapshot.member_addresses} == {"127.0.0.1"}
    assert {sample.communicators for sample in processes[launcher].samples} == {None}
    assert {rank.pid for reply in snapshot.ras for rank in reply.ranks if rank.missing} == {pids[2]}, verdict["gaps"]


def test_ras_is_not_asked_while_a_communicator_forms(libnccl_lab):
    lab, pids = libnccl_lab, running.start(libnccl_lab)
    (lab.folder / "form").touch()
    wait_for(lambda: running.read(pids[0]).sample.communicators[-1].forming, "a communicator to form")
    verdict = lab.attach(running.read(pids[0]).process.parent, "--ask-nccl", window=0)
    assert [gap["kind"] for gap in verdict["gaps"] if "starting up" in gap["why"]] == ["skipped"]
