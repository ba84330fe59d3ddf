"""Reading the GPUs, their driver and NCCL."""
