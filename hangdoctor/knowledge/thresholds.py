"""Every number that a judgement rests on, with its source. None of the GPU figures has been calibrated on hardware."""

from hangdoctor.phrases import MIB

# A GPU that waits in a kernel reads about 100% at 14-29% of its power limit: NVIDIA-NeMo/Speech#9291 (100 of 700 W),
# nccl#1550 (152 of 700), GLM-130B#32 (66 of 300), and forum reports of an A100 (76-103 of 400) and a V100S (73 of 250).
# Healthy load in the same reports is above 70%.
GPU_BUSY_PERCENT = 90
GPU_WAITING_POWER_SHARE = 0.35
# Thinner evidence: comments in public code on NCCL barriers and stuck kernels report 0% memory traffic.
GPU_WAITING_MEMORY_PERCENT = 2
# With no memory traffic, a warmer card still waits: an RTX 3090 is reported at 110 of 350 W while it only holds memory.
# Under a power cap the share can be anything, so a share between these two says nothing.
GPU_QUIET_POWER_SHARE = 0.5
GPU_FULL_POWER_SHARE = 0.85
# Cards such as the T4 (70 W) and L4 (72 W) spend much of their limit on being awake.
GPU_SMALL_LIMIT_W = 100
GPU_SMALL_QUIET_POWER_SHARE = 0.7
# The GB10 has no power limit, and reports no memory traffic even under load (mostlygeek/llama-swap#782). A hung GB10
# is reported at 18 W.
GPU_WAITING_W = 20
# Judgement: the highest of a waiting GPU's power readings, over the lowest.
GPU_STEADY_POWER_RATIO = 1.3
GPU_IDLE_PERCENT = 5
# NVML's utilisation covers the past sixth of a second to one second, by product (torch 2.8, torch.cuda.utilization).
GPU_READING_LAG_S = 1
# A bare CUDA context takes from about 300 MB with lazy loading to over 1000 MB without (pytorch#107667).
GPU_CONTEXT_BYTES = 1200 * MIB
# Well below any context reported, and above what the MPS server or a compositor holds (25 MiB for kwin, driver 595).
GPU_LEAST_CONTEXT_BYTES = 50 * MIB
# torch 2.13's idle DataLoader workers notice their parent's death within 5 s.
ORPHAN_GRACE_S = 10

# The rest is judgement. A healthy fetch or checkpoint can look dead for tens of seconds.
LONG_STALL_S = 60
# However long attach has watched, it sees a timer fire that has only this long to go.
LAST_MOMENT_S = 5
# What follows a timer takes a moment to show.
TIMER_LAG_S = 1
# A loop that sleeps in every iteration may be a daily job.
LONGEST_PACE_S = 24 * 3600
# The share of samples in one wait from which a thread is said to be mostly waiting.
MOSTLY = 0.6
# The share of the window, on a CPU or queued for one, from which a thread is busy.
BUSY_SHARE = 0.5
# The share of one CPU from which a library's threads, taken together, do more than keep their timers.
POOL_BUSY_SHARE = 0.05
# The share on a CPU below which a thread only wakes to sleep again.
ASLEEP_SHARE = 0.02
# A sched_yield spin spends about three quarters of its time in the kernel; computation next to none.
YIELD_SYSTEM_SHARE = 0.3
# Heartbeats between ranks move a few hundred bytes a second; a collective under way moves far more.
TRANSFER_BYTES_PER_S = 16 * 1024
# In a stall every rank's monitor asks the store once a second whether to dump, in 32 bytes (torch 2.13,
# ProcessGroupNCCL.cpp). These limits allow for twice that on one connection, and for 65,536 such connections.
HEARTBEAT_BYTES_PER_S = 64
STORE_HEARTBEATS_BYTES_PER_S = 4 * MIB
SHM_FULL_BYTES = 4 * MIB
NVLINK_BYTES_PER_S = 8 * MIB
# Keep-alives and management datagrams on an RDMA port are far below this, and a collective under way far above.
PORT_BYTES_PER_S = 8 * MIB
# A health probe is answered within a millisecond, so it is seldom caught open, and hardly ever twice in one check.
LEAST_ANSWERS = 2
# The share of a CPU from which an event loop serves more than probes. With one a second uvicorn 0.58 takes under 1%.
SERVING_SHARE = 0.05
# So many steps in a log show work. After one rank has stalled or died, the others may finish one and begin the next.
STEPS_OF_WORK = 3

# How long after `--kill-grace` a job that is still writing is waited for.
MOST_SAVING_S = 300.0

POLL_TIMEOUT_S = 5
"""A shorter timeout is most likely one iteration of a poll, and no limit to the wait."""
REQUEST_BYTES = 4096
"""The size of an ordinary request or reply, with its headers."""

# A late rank. The calls of these last spans are judged in turn, the shortest first.
LATE_SPANS_S = (3.0, 10.0, 30.0, 120.0)
# The share of the job's time from which a rank is named. Rank 0 also logs and saves for the others.
LATE_SHARE, LATE_SHARE_OF_RANK_0 = 0.15, 0.35
# The chance, at most, that the same rank is last so often where all are alike.
LATE_BY_CHANCE = 0.02
# From this many sightings a share of a thread's time is known to within about 0.08.
ENOUGH_SIGHTINGS = 40
