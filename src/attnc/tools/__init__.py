"""Around the compiler: the command line, tuning, sweeps and checking."""
