"""Users' text on its way to a terminal."""


def printable(text: object) -> str:
    """Return one line in which control characters are spelled out instead of acting."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
