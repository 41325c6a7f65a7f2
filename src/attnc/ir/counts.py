"""Arithmetic on counts that are known while compiling."""


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def log2(count: int) -> int:
    """Rounded up."""
    return (count - 1).bit_length()
