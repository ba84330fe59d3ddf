"""What the libraries' files list of log lines, apart from the rows that make findings."""

import re

from hangdoctor.knowledge.libraries import AnyOf

ENDED = AnyOf(lambda library: library.logs.ended)
LAUNCHER_EXITS = AnyOf(lambda library: library.logs.launcher_exits)
STARTED = AnyOf(lambda library: library.logs.started)
ECHO = AnyOf(lambda library: library.logs.echoes)
CHATTER = AnyOf(lambda library: library.logs.chatter)
FOLDED = AnyOf(lambda library: library.logs.folded)
OF_RANKS = AnyOf(lambda library: library.logs.of_ranks, flags=re.I)
OF_GPUS = AnyOf(lambda library: library.logs.of_gpus, flags=re.I)
AMD = AnyOf(lambda library: library.logs.amd)
KEPT = AnyOf(lambda library: library.logs.kept)
COLLECTIVE_KERNEL = AnyOf(lambda library: library.collective_kernels, flags=re.I)

MACHINERY = re.compile(r" NCCL INFO |elastic/|^srun: |^slurmstepd\S*: ")
"""Any line that NCCL, torchrun or Slurm writes. Unlike chatter, such a line may tell of a restart."""
MAY_RESTART = re.compile(r"failed \(exitcode: ")
"""Of the `ENDED` lines, the one that torchrun also writes before it starts the workers again."""
