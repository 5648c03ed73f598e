"""Benchmarks of fastsess. See `python -m bench.report --help`."""
