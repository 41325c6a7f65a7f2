"""What is to be computed: the attention op, its mods, its schedule, and the plain formula."""
