"""What the kernel says of a process: threads, system calls, descriptors, sockets and environment."""
