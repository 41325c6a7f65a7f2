"""From an op to an artifact: search for a schedule, build, lower, and keep the result."""
