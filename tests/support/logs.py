"""Small logs, made up in the words that libraries use."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import hangdoctor
from tests.support.posting import check_verdict_survives
from tests.support.thorough import IS_THOROUGH

STEPS = "".join(f"step {n} loss 0.{n}\n" for n in range(5))


def loaded(folder, files):
    """From one text, or from texts by their paths."""
    inner = Path(tempfile.mkdtemp(dir=folder))
    for name, text in ({"job.log": files} if isinstance(files, str) else files).items():
        (inner / name).parent.mkdir(parents=True, exist_ok=True)
        (inner / name).write_text(text, encoding="utf-8")
    capture = hangdoctor.load(inner)
    if IS_THOROUGH:
        check_verdict_survives(capture)
    return capture


def said(verdict):
    return "\n".join([verdict.summary, *(each.text for each in verdict.evidence)])


class Known(NamedTuple):
    rule: str
    text: str
    cause: str = "unknown"
    stalled_s: float | None = None
    rank: int | None = None


_AMD = "[  81.5] amdgpu 0000:03:00.0: amdgpu: "
_SLOTS = "\n".join(
    f"DeepEP timeout check failed: rank = {rank}, thread = {slot}, value = {1024 * (slot == 3)})"
    for rank in (0, 1)
    for slot in range(4)
)
_WORK = "WorkNCCL(SeqNum=9, OpType=ALLREDUCE,{0}Timeout(ms)=600000){0}ran for 600012 milliseconds before timing out."

KNOWN_LINES = [
    Known("rocm.hang", _AMD + "ring comp_1.1.0 timeout, signaled seq=4, emitted seq=6", "gpu_fault"),
    Known("rocm.hang", "HW Exception by GPU node-2 (Agent handle: 0x5) reason :GPU Hang", "gpu_fault"),
    Known("amdgpu.ras", _AMD + "2 uncorrectable hardware errors detected in umc block", "gpu_fault"),
    Known("amdgpu.page_fault", _AMD + "[gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:3)", "gpu_fault"),
    Known("amdgpu.scheduler", _AMD + "MES failed to respond to msg=REMOVE_QUEUE", "gpu_fault"),
    Known("amdgpu.scheduler", "amdgpu: qcm fence wait loop timeout expired", "gpu_fault"),
    Known("amdgpu.reset", _AMD + "GPU reset begin!", "gpu_fault"),
    Known("amdgpu.queues", "amdgpu: Failed to quiesce KFD", "gpu_fault"),
    Known("amdgpu.firmware", _AMD + "SMU: I'm not done with your previous command", "driver_stall"),
    Known("amdgpu.iommu", "amdgpu 0000:03:00.0: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x1]", "gpu_fault"),
    Known("rocm.memory_fault", "Memory access fault by GPU node-4 (Agent handle: 0x5) on address 0x7", "gpu_fault"),
    Known("rccl.iommu", 'NCCL WARN Missing "iommu=pt" from kernel command line'),
    Known("miopen.lock", "MIOpen Error: db.cpp:9: Db lock has failed to lock.", "file_lock"),
    Known("aiter.lock", "[aiter] waiting for baton release at /cache/lock_norm", "file_lock"),
    Known("lock.waiting", "Still waiting to acquire lock on /hub/a.lock (elapsed: 120.0 seconds)", "file_lock", 120),
    Known("lock.last", "DEBUG Attempting to acquire lock 14 on /cache/triton/a.lock", "file_lock"),
    Known("jit.last", "INFO - flashinfer.jit: Loading JIT ops: sampling"),
    Known("deepep.barrier", _SLOTS, rank=3),
    Known("deepep.peer", "Warning: DeepEP timeout for combine receive, rank 1, local_expert_idx 0, src_rank 6", rank=6),
    Known("deepep.timeout", "DeepEP dispatch NVL receiver timeout, channel: 1, RDMA: 0, nvl: 2"),
    Known("deepep.timeout", "RuntimeError: DeepEP error: CPU recv timeout"),
    Known("deepep.timeout", "DeepEP NVLink barrier timeout, tag: 7, nvl: 0, thread: 0"),
    Known("nccl.socket", "NCCL WARN socketStartConnect: Connect to 10.0.0.2<4> failed : Software caused", "transport"),
    Known("nccl.refused", "NCCL INFO Call to connect returned Connection refused, retrying", "transport"),
    Known("python.fork", "RuntimeWarning: os.fork() was called.\n  self.pid = os.fork()"),
    Known("nvshmem.link", "ibrc.cpp:9: non-zero status: 5 ibv_poll_cq failed, status: 5", "transport"),
    Known("nvshmem.transport", "init.cu:9: non-zero status: 7 nvshmem detect topo failed", "transport"),
    Known("nvshmem.start", "init.cu:9: nvshmem initialization failed, exiting", "rendezvous"),
    Known("nvshmem.timeout", "received timeout signal from GPU thread(s) in nvshmem_barrier"),
    Known("nccl.timeout", "Watchdog caught collective operation timeout: " + _WORK.format(" "), stalled_s=600),
    Known("nccl.timeout", "Watchdog caught collective operation timeout:\n" + _WORK.format("\n  "), stalled_s=600),
    Known("nccl.watchdog", "failure detected by watchdog at work sequence id: 4"),
    Known("nccl.init_last", "a:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/IPC"),
    Known("gloo.monitored", "Ranks 1 failed to pass monitoredBarrier in 5000 ms", stalled_s=5, rank=1),
    Known("gloo.mesh", "Gloo connectFullMesh failed with no error", "transport"),
    Known("c10d.connect", "The client socket has timed out after 900s while trying to connect", "rendezvous", 900),
    Known("c10d.clients", "Timed out after 601 seconds waiting for clients. 1/2 clients joined.", "rendezvous", 601),
    Known("c10d.store_wait", "wait timeout after 60000ms, keys: /default_pg/0", "rendezvous", 60),
    Known("c10d.store_barrier", "Waiting in store based barrier (world_size=2, timeout=0:30:00)", "rendezvous"),
    Known(
        "c10d.store_barrier",
        "Timed out initializing process group in store based barrier on rank: 0 (world_size=2, timeout=0:30:00)",
        "rendezvous",
        1800,
    ),
    Known("vllm.ring", "No available shared memory broadcast block found in 60 seconds."),
    Known("vllm.queued", "Avg generation throughput: 0.0 tokens/s, Running: 0 reqs, Waiting: 4 reqs"),
    Known("vllm.rpc", "Engine iteration timed out. This should never happen!"),
    Known("vllm.engines", "Did not receive response from front-end process within 5 minutes", "rendezvous", 300),
    Known("vllm.starting", "Waiting for 1 local, 0 remote core engine proc(s) to start."),
    Known("sglang.health", "Health check failed. Server couldn't get a response from detokenizer for last 20 seconds."),
    Known("sglang.transfer", "Request 4 timed out after 300.0s in KVPoll.Bootstrapping", "socket_wait"),
    Known("sglang.joining", "[2025-01-01 10:00:00 TP0] Init torch distributed begin.", "rendezvous"),
    Known("ray.infeasible", "Waiting for creating a placement group of specs for 70 seconds.", "unschedulable", 70),
    Known("ray.pending", "The following resource request cannot be scheduled right now: {'GPU': 1}", "unschedulable"),
    Known("ray.pending", "Demands:\n {'GPU': 1.0}: 2+ pending tasks/actors", "unschedulable"),
    Known("jax.barrier", "DEADLINE_EXCEEDED: Barrier timed out. Barrier_id: save"),
    Known(
        "jax.heartbeat",
        "The following tasks are unhealthy (stopped sending heartbeats):\n/job:jax_worker/replica:0/task:3",
        "rank_exited",
        rank=3,
    ),
    Known("xla.clique", "waiting for `initialize clique for rank 0` for 10 seconds and may be stuck", "rendezvous", 10),
    Known("lightning.joining", "Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/4", "rendezvous"),
    Known("megatron.kernels", "> compiling and loading fused kernels ..."),
    Known("mpi.unreachable", "WARNING: Open MPI failed to TCP connect to a peer MPI process.", "transport"),
    Known("nccl.sizes", "NCCL WARN NET/IB : collective mismatch error local size 8 remote 16", "rank_mismatch"),
    Known("nccl.sizes", "NCCL WARN NET/Socket : message truncated : receiving 64 bytes instead of 8", "rank_mismatch"),
    Known("nccl.verbs", "ibrc.cpp:418: non-zero status: 110 ibv_modify_qp failed", "transport"),
    Known("nccl.shm", "NCCL WARN Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000", "rendezvous"),
    Known("tensorflow.session", "CreateSession still waiting for response from worker: /job:ps/task:0", "rendezvous"),
    Known("horovod.missing", "head -- [1,0]<stderr>:2: [HorovodAllreduce]", rank=2),
    Known("python.atexit", "Exception ignored in atexit callback: f\nTimeoutExpired: after 9 seconds", "exit_blocked"),
    Known("slurm.step", "srun: Job 7 step creation temporarily disabled, retrying", "unschedulable"),
    Known("kernel.lockup", "watchdog: BUG: soft lockup - CPU#3 stuck for 23s! [python:7]", stalled_s=23),
    Known("download.retries", "Retrying (Retry(total=3)) after connection broken by 'ReadTimeoutError'", "socket_wait"),
]
