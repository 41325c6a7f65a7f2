"""Run kernels on a Vulkan, Metal or DirectX 12 adapter, through wgpu."""
