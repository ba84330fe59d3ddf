"""What the libraries' files list of log lines, apart from the rows that make findings."""

import re

from hangdoctor.knowledge.libraries import AnyOf

ENDED = AnyOf(lambda each: each.logs.ended)
ECHO = AnyOf(lambda each: each.logs.echoes)
CHATTER = AnyOf(lambda each: each.logs.chatter)
FOLDED = AnyOf(lambda each: each.logs.folded)
OF_RANKS = AnyOf(lambda each: each.logs.of_ranks, flags=re.I)
OF_GPUS = AnyOf(lambda each: each.logs.of_gpus, flags=re.I)
AMD = AnyOf(lambda each: each.logs.amd)
KEPT = AnyOf(lambda each: each.logs.kept)
COLLECTIVE_KERNEL = AnyOf(lambda each: each.collective_kernels, flags=re.I)

MACHINERY = re.compile(r" NCCL INFO |elastic/|^srun: |^slurmstepd\S*: ")
"""Any line of NCCL's, torchrun's or Slurm's. It is not the job's own, and unlike chatter it may tell of a new start."""
MAY_RESTART = re.compile(r"failed \(exitcode: ")
"""Of the `ENDED` lines, the one that torchrun also writes before it starts the workers again."""
