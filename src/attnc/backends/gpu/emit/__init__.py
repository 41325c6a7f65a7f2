"""Lane IR as LLVM text for AMD and NVIDIA, and from there to what their drivers load."""
