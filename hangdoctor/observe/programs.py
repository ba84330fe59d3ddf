"""The observing child processes."""

from hangdoctor.system.spawn import Program

READER = Program("hangdoctor-read", "hangdoctor.observe.probe.sampling")
NVML = Program("hangdoctor-nvml", "hangdoctor.observe.gpu.watcher")
STEPS = Program("hangdoctor-step", "hangdoctor.observe.probe.steps")
