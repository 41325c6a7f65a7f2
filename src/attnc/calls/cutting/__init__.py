"""Fit a call to a Vulkan adapter: pieces for its bindings, and dispatches for its watchdog."""
