"""Other libraries' arrays, as addresses, shapes and strides."""
