"""Takes one sample of one process, from all the sources. It runs in a worker's child."""
