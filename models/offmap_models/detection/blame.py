"""Why a rule fired."""

from typing import NamedTuple


class Blame(NamedTuple):
    """The score at fault, and what was wrong with it. One that was too *low* is no error, and has no place."""

    channel: str
    finding: str
    is_error: bool = True
