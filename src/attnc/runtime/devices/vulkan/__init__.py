"""Run kernels on a Vulkan adapter, through wgpu."""
