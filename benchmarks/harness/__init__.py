"""What the suites share: flags, workloads, measuring and tables."""
