"""A wait for the GPU or a collective is no hang while that may be computation, GPU work or a transfer."""

from hangdoctor.analysis import gpu_load, ports
from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS
from hangdoctor.analysis.job import Group, ProcessNode


def _processes(chain: Chain) -> list[ProcessNode]:
    """A collective involves all of its group."""
    members = [proc for node, _ in chain.path if isinstance(node, Group) for proc in node.members]
    members += [rank.proc for group in chain.recorded_groups for rank in group.waiting if rank.proc]
    return list(dict.fromkeys([*(thread.proc for thread in chain.threads), *members]))


def _may_compute(proc: ProcessNode) -> bool:
    """Unless its own code is seen to wait for the GPU or for its peers, a spin may be what that code waits for."""
    return proc.main.has("guessed") or not (proc.main.has("cuda") or proc.main.has("collective"))


def find_gpu_doubt(chain: Chain) -> Fact | None:
    stall, procs = chain.end.reason, _processes(chain)
    waiting = [proc for proc in procs if proc.main.has("communicates") or proc is chain.threads[0].proc]
    guessed = (each for proc in waiting if _may_compute(proc) for each in proc.threads if each.has("guessed"))
    if thread := next(guessed, None):
        return fact("end.spin_may_compute", stall=stall, other=thread)
    # What follows is only a doubt, which a stall that is known outranks.
    if chain.end.cause not in GPU_SYMPTOMS or not any(thread.has("communicates") for thread in chain.threads):
        return None
    if gpu := next((proc.gpu for proc in waiting if gpu_load.load(proc.gpu) == "unclear"), None):
        return fact("end.gpu_may_work", stall=stall, index=gpu.index, gpu=gpu)
    for host in dict.fromkeys(proc.host for proc in waiting):
        if port := next(filter(ports.transferred_bytes, host.snapshot.ports), None):
            moved, name = ports.transferred_bytes(port), ports.name_of(port)
            return fact("end.port_moves_data", stall=stall, bytes=moved, port=name, host=host.snapshot.host)
    return None
