"""Why a rule fired."""

from typing import NamedTuple


class Blame(NamedTuple):
    """The score at fault, and its figures. One that was too *low* is no error, and has no place."""

    channel: str
    detail: str
    is_error: bool = True
