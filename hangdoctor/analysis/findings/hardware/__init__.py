"""What the GPUs, their driver and the network say: faults, Xids, stuck kernels and broken links."""
