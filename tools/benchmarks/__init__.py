"""The parts of tools/benchmark.py. docs/benchmarks.md gives the method."""
