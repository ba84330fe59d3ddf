"""Speed and memory. Each module runs by itself, as `python -m tests.benchmarks.speed`; docs/figures.md has results."""
