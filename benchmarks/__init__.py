"""attnc's benchmarks. `python -m benchmarks` lists the suites."""
