"""The parts of tools/benchmark.py. docs/performance.md gives the method."""
