"""Takes one sample of one process, from all the sources. This package runs in a worker's child process."""
