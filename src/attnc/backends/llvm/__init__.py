"""What all targets that go through LLVM share."""
