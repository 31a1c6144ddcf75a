"""Integer division and rounding."""


def ceil_div(a: int, b: int) -> int:
    """Return `a / b`, rounded up. `b` is positive."""
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    """Return the least multiple of `multiple` that is not below `a`."""
    return ceil_div(a, multiple) * multiple


def next_power_of_two(a: int) -> int:
    """Return the least power of two that is not below `a`, which is positive."""
    return 1 << (a - 1).bit_length()
