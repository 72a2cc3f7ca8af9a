"""A forked child inherits its parent's objects and open files, but not its threads."""

import os
import sys
from typing import Protocol

from offmap.errors import OffmapError


class _File(Protocol):
    def fileno(self) -> int: ...


parent_only: set[_File] = set()
"""Open sockets and locked files that a child must not keep, or a killed parent would still seem to be there."""


def refuse_if_forked(process: int, what: str) -> None:
    if process != os.getpid():
        raise OffmapError(f"this {what} belongs to process {process} and cannot be used after a fork: make a new one")


def _let_go_in_child() -> None:
    while parent_only:
        # The child's copy of the object still has this number, so it must not pass to another file.
        if (descriptor := parent_only.pop().fileno()) >= 0:
            nothing = os.open(os.devnull, os.O_RDWR)
            os.dup2(nothing, descriptor, inheritable=False)
            os.close(nothing)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_go_in_child)
