"""Private torch interfaces and allocator tricks. Each has to earn its place in `benchmarks/speedups.py`."""
