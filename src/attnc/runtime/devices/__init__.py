"""Where compiled code runs. Each kind of device is imported only when needed, as is its driver."""
