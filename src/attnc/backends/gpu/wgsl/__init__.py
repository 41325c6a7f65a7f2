"""Lane IR as WGSL."""
