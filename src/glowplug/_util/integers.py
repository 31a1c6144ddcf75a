"""Integer division and rounding."""


def ceil_div(a: int, b: int) -> int:
    """Return `a / b`, rounded up. `b` is positive."""
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    """Return the least multiple of `multiple` that is not below `a`."""
    return ceil_div(a, multiple) * multiple
