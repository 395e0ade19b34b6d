"""A bilby prior file before it is parsed, which needs no import of bilby."""

from typing import NamedTuple


class PriorText(NamedTuple):
    """The contents of a bilby prior file."""

    text: str
    origin: str  # its name in error messages
    trusted: bool  # true only if the user passed the file's path: bilby then evaluates the text
