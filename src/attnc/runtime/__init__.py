"""Running programs: loaded machine code, threads, the disk cache, and a NumPy interpreter."""
