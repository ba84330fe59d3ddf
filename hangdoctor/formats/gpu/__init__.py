"""The output of the GPU makers' tools: nvidia-smi, rocm-smi, amd-smi and their debuggers."""
