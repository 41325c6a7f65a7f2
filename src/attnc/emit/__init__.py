"""From lane IR to LLVM text, and from there to machine code."""
