"""Keep users' text as text on its way to a terminal."""

import re

# Control characters, line breaks, the marks that turn text round, and halves of a character.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return one line in which each character that could steer a terminal is spelled out."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
