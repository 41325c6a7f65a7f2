"""The back end for AMD, NVIDIA and Vulkan."""
