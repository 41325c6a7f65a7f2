"""A suite has `add_flags(parser)` and `run(flags)`. Its docstring is its help."""
